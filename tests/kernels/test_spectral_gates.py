"""The spectral gates: each kind of transform, the batch norm inside, and layers that are not plain."""

import copy
from functools import partial

import pytest
import torch
from tester import BACKENDS, CPU, GPU, TRITON, FusedCalls, assert_close, check, compare, on, over
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from owinca_kernels import cases, use_backend
from owinca_kernels.cases import spectral, transforms
from owinca_kernels.flops import FORMULAS
from owinca_kernels.gpu import table

ONE_OF_EACH = ["torch", CPU[0], *TRITON]
GATES = transforms(2, 6, 5, 6, hidden=3)[1:]
PRODUCT_KERNELS, FFT_KERNELS = (
    {"spectral_plane", "fft_shift_rows"},
    {"spectral_spectrum_backward", "fft_turn_rows"},
)


def varied(case, training=True):
    return case._replace(build=lambda: cases._varied(case.build()).train(training))


def forbid_ffts(monkeypatch):
    """The reference calls only fft2 and ifft2."""
    for name in ("rfft", "irfft", "rfft2", "irfft2"):
        monkeypatch.setattr(torch.fft, name, lambda *_, **__: pytest.fail("an FFT was called"))


def takes_products(backend, monkeypatch):
    if table.architecture(torch.device(backend.device)) == "sm_75" or torch.version.hip:
        pytest.skip("this card keeps the FFTs")
    forbid_ffts(monkeypatch)


def finest_for_products(case):
    return torch.bfloat16 if case.name.startswith("fft") else torch.float16


# Each radix with a kernel of its own, two other primes, and sides around the vectors' widths.
@on(*CPU)
@pytest.mark.parametrize(
    "size", [(2, 3), (4, 5), (7, 8), (11, 13), (17, 31), (16, 32), (33, 30), (128, 98), (289, 2)]
)
def test_the_cpus_own_ffts(backend, size, monkeypatch):
    forbid_ffts(monkeypatch)
    for case in transforms(2, 3, *size, hidden=2):
        check(backend, case)


@on(*TRITON)
@over(
    [
        *transforms(1, 17, 13, 13, hidden=3),  # several blocks of channels, and the narrowest loads
        *transforms(2, 2, 1, 16, hidden=17),  # a row that fills its tile
        *transforms(1, 6, 26, 1, hidden=4)[1:],
        *transforms(1, 3, 104, 26, hidden=4)[1:],
        *transforms(1, 3, 3, 128, hidden=2),  # several steps across
        *transforms(1, 3, 128, 3, hidden=2)[1:],  # and down
    ]
)
def test_half_precision_takes_products(backend, case, monkeypatch):
    takes_products(backend, monkeypatch)
    check(backend, varied(case) if "spectral" in case.name else case, finest_for_products(case))
    assert PRODUCT_KERNELS & set(backend.launches)


@pytest.mark.slow
@on(*TRITON)
@over([case for side in (26, 52, 64, 104, 127, 128) for case in transforms(1, 8, side, side, hidden=4)])
def test_products_on_whole_planes(backend, case, monkeypatch):
    takes_products(backend, monkeypatch)
    backend.require(dtype := finest_for_products(case))
    module, (x,) = case.make(backend.device, dtype)
    compare(backend, module, [x / 8], dtype)  # or the magnitude's true gradient would not fit float16


@on(*TRITON)
@over(transforms(2, 2, 3, 4, hidden=1))
@pytest.mark.parametrize("reason", ["float32", "wide", "sm_75", "gfx942"])
def test_what_keeps_the_ffts(backend, case, reason, monkeypatch):
    if reason == "wide":
        case = case._replace(shapes=((1, 2, 2, 129),))
    elif reason != "float32":
        if GPU:
            pytest.skip("a real card has no stand-in")
        monkeypatch.setattr(table, "stand_in", reason)
    check(backend, case, torch.float32 if reason == "float32" else torch.bfloat16)
    assert FFT_KERNELS & set(backend.launches)
    assert not PRODUCT_KERNELS & set(backend.launches)


@on(*TRITON)
@over(transforms(1, 3, 7, 10, hidden=2))
@pytest.mark.parametrize("size", [1e-6, 1e7])
def test_products_keep_bfloat16s_range(backend, case, size, monkeypatch):
    """The operands are float16, which holds neither size."""
    backend.require(torch.bfloat16)
    takes_products(backend, monkeypatch)
    module, (x,) = case.make(backend.device, torch.bfloat16)
    compare(backend, module, [x * size], torch.bfloat16)


@on(*ONE_OF_EACH)
@over(transforms(2, 4, 12, 22, hidden=2)[1:])
@pytest.mark.parametrize("outlier", ["mean", "corner"])
def test_statistics_of_lopsided_spectra(backend, case, outlier):
    """A large mean makes one huge bin. A spike in the corner, as FSEL's magnitudes have, lifts every bin."""
    module, (x,) = case.make(backend.device, torch.float32)
    if outlier == "mean":
        x += 100
    else:
        x[:, :, 0, 0] = 2e4
    expected, grad = cases.reference(module, [x])
    found = cases.differentiate(module, [x], grad.to)
    for name in ("output", "norm.running_mean", "norm.running_var"):
        assert_close({name: found[name]}, {name: expected[name]}, torch.float32)


@on(*ONE_OF_EACH)
@over(GATES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_batch_norm_inside(backend, case, training, dtype):
    module, inputs = varied(case, training).make(backend.device, dtype)
    module.norm.momentum, module.norm.eps = 0.3, 0.5
    found = compare(backend, module, inputs, dtype)
    assert found["norm.num_batches_tracked"] == training
    assert found["gradient of squeeze.bias"].any() != training
    with torch.no_grad():  # which keeps nothing for a backward pass
        assert torch.equal(module(*inputs), found["output"])


@on(*ONE_OF_EACH)
@over(GATES[:1])
def test_half_precision_weights(backend, case):
    module, inputs = varied(case).make(backend.device, torch.float16)
    found = compare(backend, module.half(), inputs, torch.float16)
    assert found["gradient of expand.weight"].dtype == found["norm.running_var"].dtype == torch.float16


@on(*TRITON)
@over(transforms(2, 3, 5, 6, hidden=2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_stays_in_its_image_in_triton(backend, case, dtype):
    backend.require(dtype)
    module, (x,) = case.make(backend.device, dtype)
    clean = cases.differentiate(module.eval(), [x], torch.ones_like)
    x[0, 1, 2, 3] = torch.nan
    found = cases.differentiate(module, [x], torch.ones_like)
    for name in ("output", "gradient of input 0"):
        assert torch.equal(found[name][1], clean[name][1])
        assert found[name][0].isnan().any()


@on(*TRITON)
@over([GATES[0], pytest.param(GATES[1], marks=pytest.mark.slow)])
def test_opcheck_of_the_products(backend, case, monkeypatch):
    takes_products(backend, monkeypatch)
    module, (x,) = case.make(backend.device, torch.float16)
    with FusedCalls() as fused:
        cases.differentiate(module, [x], torch.ones_like)
    assert len(fused.calls) == 2
    for op, arguments in fused.calls:
        assert "by_products" in op.name()
        plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        results = torch.library.opcheck(op, plain, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


@on(*TRITON)
@over([GATES[0], pytest.param(GATES[1], marks=pytest.mark.slow)])
def test_the_products_compile(backend, case):
    module, (x,) = case.make(backend.device, torch.float16)
    expected, grad = cases.reference(module, [x])
    torch.compiler.reset()
    module.compile(fullgraph=True, backend="aot_eager")
    assert_close(cases.differentiate(module, [x], grad.to), expected, torch.float16)


@on(*ONE_OF_EACH[:2])
@over(GATES)
def test_training_on_fake_tensors(backend, case):
    with FakeTensorMode(), FusedCalls() as fused:
        module, x = case.build(), torch.empty(case.shapes[0], requires_grad=True)
        module(x).sum().backward()
    assert len(fused.calls) == (2 if backend.name == "cpu" else 0)
    assert all(each.grad.shape == each.shape for each in (x, *module.parameters()))


@on(CPU[0])
def test_a_filter_traced_without_gradients_refuses_them(backend):
    module, (x,) = GATES[0].make("cpu", torch.float32)
    with torch.no_grad():
        graph = make_fx(module)(x)
    with pytest.raises(RuntimeError, match="traced with gradients off"):
        graph(x).sum().backward()


@on(CPU[0])
@over(GATES)
def test_the_flop_formulas_count_the_two_convs(backend, case):
    """The counter hooks every module, so the formulas serve traced graphs."""
    module, inputs = case.make("cpu", torch.float32)
    with FusedCalls() as fused:
        cases.differentiate(module, inputs, torch.ones_like)
    with FlopCounterMode(display=False) as counter:
        module(inputs[0].requires_grad_()).sum().backward()
    counts = [FORMULAS[op.overloadpacket](*arguments) for op, arguments in fused.calls]
    assert sum(counts) == 3 * counts[0] == counter.get_total_flops() > 0


class Adapter(nn.Module):
    """Like a LoRA wrapper, but with none of the layer's attributes."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.layer(x) + self.gain * self.layer(x).roll(1, 1)


def _wrap(module, name):
    setattr(module, name, Adapter(getattr(module, name)))


def _hook(module, name):
    getattr(module, name).register_forward_hook(lambda _layer, _inputs, out: out.roll(1, 3))


def _prune(module, name):
    prune.l1_unstructured(getattr(module, name), "weight", 0.5)
    getattr(module, name).weight_orig.data.mul_(-2)  # as an optimiser would, which leaves `weight` stale


def _parametrise(module, name):
    parametrizations.weight_norm(getattr(module, name)).parametrizations.weight.original0.data.mul_(-2)


def _replace(module, name, **options):
    sizes = {"squeeze": (6, 3), "expand": (3, 6)}
    setattr(module, name, nn.GroupNorm(1, 3) if name == "norm" else nn.Conv2d(*sizes[name], **options))


CHANGES = {
    "wrapped": _wrap,
    "hooked": _hook,
    "pruned": _prune,
    "parametrised": _parametrise,
    "larger": partial(_replace, kernel_size=3, padding=1),
    "unbiased": partial(_replace, kernel_size=1, bias=False),
}


@on("reference", *ONE_OF_EACH)
@pytest.mark.parametrize("name", ["squeeze", "norm", "expand"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_not_plain_is_called(backend, name, change):
    for case in GATES:
        module, (x,) = case.make("cpu", torch.float32)
        plain = copy.deepcopy(module).to(backend.device)
        CHANGES[change](module, name)
        module, x = module.to(backend.device), x.to(backend.device)
        found = module(x)
        spectrum = torch.fft.fft2(x)
        gated = spectrum * module.expand(module.norm(module.squeeze(spectrum.real)).relu()).sigmoid()
        t = gated.abs()
        expected = nn.functional.gelu(t) * t if "magnitude" in case.name else torch.fft.ifft2(gated).abs()
        torch.testing.assert_close(found, expected)
        with use_backend("reference"):
            assert not torch.allclose(found, plain(x), rtol=1e-3)
        assert len(torch.autograd.grad(found.sum(), list(module.parameters()))) >= 5


@on("reference", *BACKENDS)
def test_what_the_layers_refuse(backend):
    module, (x,) = spectral(1, 6, 1, 1, hidden=3).make(backend.device, torch.float32)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        module(x)
    module.expand = nn.Conv2d(4, 6, 1, device=backend.device)
    with pytest.raises(RuntimeError, match="4 channels"):
        module.eval()(x)
