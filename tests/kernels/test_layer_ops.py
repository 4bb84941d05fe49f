"""The decoders' thin convs and norms, and the paths through torch's own products, against float64."""

import random

import pytest
import torch
from tester import CPU, HALVES, TRITON, FusedCalls, assert_close, check, on, over
from torch import nn

from owinca_kernels import cases, native
from owinca_kernels.cases import LAYERS, Case, batch_norm, layer_norm, layer_ops
from owinca_kernels.conv import dense
from owinca_kernels.conv.op import grouped_conv, paired_conv
from owinca_kernels.conv.pointwise import pointwise_conv
from owinca_kernels.gpu import table
from owinca_kernels.layout import memory_format, relayout
from owinca_kernels.nn import ChannelNorm, ConvNormAct, apply_chain, apply_norm

KERNELS = [*CPU, *TRITON]
draw = random.Random(0)
SIZES = [(1, 2), (1, 37), (33, 1), (64, 16), *((draw.randint(2, 70), draw.randint(2, 70)) for _ in range(4))]
EDGES = [
    *LAYERS,
    *layer_ops(2, 2, 1, 7),
    *cases.thin_convs(1, 2, 23, 25),  # several blocks
    layer_norm(1, 130, 3, 8),
    batch_norm(3, 40, 12, 24, last=(True, False)),  # two blocks of channels, wide loads, several tiles
    batch_norm(2, 3, 9, 9, last=(False,), relu=False),
    batch_norm(2, 5, 3, 4, last=(False, False), training=False),
    batch_norm(1, 5, 1, 1, last=(True,), training=False),
    *(
        cases._layer(f"grouped_{outputs}_{inputs}_5", (1, 2, 6, 7), grouped_conv, (outputs, inputs, 5, 5))
        for outputs, inputs in ((1, 2), (4, 1))
    ),
]


@over(EDGES)
def test_edges(backend, case):
    check(backend, case)


@on(*CPU)
@over([case for size in SIZES for case in layer_ops(3, 18, *size)])
def test_many_shapes(backend, case):
    check(backend, case)


@over(LAYERS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(backend, case, dtype):
    assert check(backend, case, dtype)["output"].dtype == dtype


@on(*CPU)
@over(layer_ops(2, 34, 19, 37))
def test_bfloat16_in_whole_vectors(backend, case):
    check(backend, case, torch.bfloat16)


@on(CPU[0], *TRITON)
@over(LAYERS)
def test_strided_inputs_and_gradients(backend, case):
    check(backend, case, arrange=lambda x: x.mT.contiguous().mT)


def split_batches(monkeypatch):
    """Small cases then take the two passes of a large batch."""
    monkeypatch.setitem(table.entries["default"], "batch_norm_whole", {"4": [0, 8, 1, 255]})


@on(*TRITON)
@over([case for case in EDGES if case.name.startswith("batch_norm")])
@pytest.mark.parametrize("max_strided_elements", [0, 2**20], ids=["constant_formats", "run_time_formats"])
def test_batch_norm_in_two_passes(backend, case, max_strided_elements, monkeypatch):
    split_batches(monkeypatch)
    monkeypatch.setattr("owinca_kernels.norm.triton_batch.MAX_STRIDED_ELEMENTS", max_strided_elements)
    check(backend, case)
    assert backend.launches.count("batch_backward") == 2


@on(*TRITON)
@over([cases.reverse(2, 8, 3, 4, priors=1), batch_norm(2, 8, 3, 4, last=(True,))])
@pytest.mark.parametrize("split", [False, True])
def test_a_gradient_cut_from_a_cat_is_read_where_it_lies(backend, case, split, monkeypatch):
    def cut(x):
        both = torch.cat([torch.full_like(x, torch.nan), x], 1).contiguous(memory_format=torch.channels_last)
        return both[:, x.shape[1] :]

    from owinca_kernels.gpu.launch import pixel_rows

    if split:
        split_batches(monkeypatch)
    check(backend, case, arrange=cut)
    assert pixel_rows(cut(torch.ones(2, 8, 3, 4))).stride() == (16, 1)


@on(*TRITON)
@over([cases.REVERSE, cases.reverse(1, 1, 1, 1, priors=1)])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_reverse_attention(backend, case, dtype):
    check(backend, case, dtype)


@on(*KERNELS)
@pytest.mark.parametrize("last", [False, True])
def test_batch_norm_keeps_a_small_variance_about_a_large_mean(backend, last, monkeypatch):
    if backend.name == "triton":
        monkeypatch.setattr("owinca_kernels.gpu.launch.MAX_SPLITS", 2)
        split_batches(monkeypatch)
    module, (x,) = batch_norm(5, 3, 9, 11, last=(last,), relu=False).make(backend.device, torch.float32)
    expected, grad = cases.reference(module, [x + 100])
    assert_close(cases.differentiate(module, [x + 100], grad.to), expected, torch.float32)


@on(*KERNELS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convs_bias_goes_through_its_norm(backend, kernel, training):
    """The bias is left out of the conv, yet reaches the running mean and, in eval mode, has its gradient."""
    case = Case("layer", lambda: cases._varied(ConvNormAct(3, 4, kernel)).train(training), ((2, 3, 5, 6),))
    assert check(backend, case)["gradient of conv.bias"].any() != training


@on(CPU[0], *TRITON)
@over([*LAYERS, cases.REVERSE])
def test_opcheck(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    with FusedCalls() as fused:
        cases.differentiate(module, inputs, torch.ones_like)
    for op, arguments in fused.calls:
        backward = op.name().endswith("_backward")
        leaves = [
            x.detach().requires_grad_(x.requires_grad and not backward) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        quick = ("test_schema", "test_faketensor")
        # Tracing does not depend on the backend.
        options = {"test_utils": quick} if backward or backend.name == "triton" else {}
        assert set(torch.library.opcheck(op, leaves, **options).values()) == {"SUCCESS"}


@over(LAYERS + cases.LIBRARY_LAYERS)
def test_an_empty_batch(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    found = cases.differentiate(module, [x[:0] for x in inputs], torch.ones_like)
    assert found["output"].shape == (0, *inputs[0].shape[1:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("extras", ["", "bias", "add", "bias add priors"])
def test_pointwise_conv_takes_any_layouts(extras, channels_last, dtype, device):
    def function(planar, last, strided, priors, add, weight, bias):
        parts = [planar, last.contiguous(memory_format=torch.channels_last), strided[..., ::2]]
        given = {"bias": bias.to(add.dtype), "add": add, "priors": priors}
        options = {name: given[name] for name in extras.split()}
        weight = weight[:, : 18 if "priors" in extras else 8].to(add.dtype)
        out = pointwise_conv(parts, weight, channels_last=channels_last, **options)
        assert out.dtype == torch.float64 or out.is_contiguous(memory_format=memory_format(channels_last))
        return out

    for h, w in [(1, 1), *SIZES[:5]]:
        shapes = ((2, 3, h, w), (2, 4, h, w), (2, 1, h, 2 * w), (2, 2, h, w), (2, 5, h, w))
        case = Case(
            "pointwise", lambda: cases.Call(function, torch.randn(5, 18, 1, 1), torch.randn(5)), shapes
        )
        module, inputs = case.make(device, dtype)
        expected, grad = cases.reference(module, inputs)
        assert_close(cases.differentiate(module, inputs, grad.to), expected, dtype)


def test_no_product_writes_a_transposed_output():
    """In bfloat16 on a CPU, such a product takes seconds."""

    class Outputs(FusedCalls):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            result = op(*arguments, **options or {})
            if "bmm" in op.name():
                self.calls.append(result.is_contiguous())
            return result

    module, inputs = cases.LIBRARY_LAYERS[0].make("cpu", torch.bfloat16)
    with Outputs() as seen:
        cases.differentiate(
            module, [x.contiguous(memory_format=torch.channels_last) for x in inputs], torch.sin
        )
    assert seen.calls == [True] * 6


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = ConvNormAct(3, 8, 1, relu=False), ConvNormAct(8, 5, 3, relu=False)

    def forward(self, x):
        return apply_chain(self.first, self.second, x + 3)


@pytest.mark.parametrize("training", [False, True])
def test_a_chain_is_one_conv_with_the_same_results(training):
    module, inputs = Case("", lambda: cases._varied(Chain()).train(training), ((2, 3, 33, 35),)).make(
        "cpu", torch.float32
    )
    expected, grad = cases.reference(module, inputs)
    module.first.with_weight = None  # the first layer must not run
    assert_close(cases.differentiate(module, inputs, grad.to), expected, torch.float32)


@on(*CPU)
@pytest.mark.parametrize("channels_last", [False, True])
def test_relayout_changes_only_the_layout(backend, channels_last):
    for size in SIZES:
        x = torch.randn(2, 19, *size).contiguous(memory_format=memory_format(not channels_last))
        with FusedCalls() as fused:
            out = relayout(x.requires_grad_(), channels_last=channels_last)
            assert torch.equal(torch.autograd.grad(out, x, out)[0], x)
        assert out.is_contiguous(memory_format=memory_format(channels_last))
        assert torch.equal(out, x)
        assert len(fused.calls) == 2


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="no NNPACK")
@on("torch", CPU[0])
@over([cases.library_convs(*shape)[1] for shape in ((1, 5, 48, 48), (3, 4, 37, 71))])
def test_only_the_cpu_backend_takes_winograd(backend, case, monkeypatch):
    monkeypatch.setattr(dense, "_AVX2", True)
    with FusedCalls() as fused:
        check(backend, case)
    assert sum("winograd" in op.name() for op, _ in fused.calls) == 2 * (backend.name == "cpu")


X = torch.ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped_conv(X, torch.ones(4, 1, 1, 1)), "weight must be 3×3 or 5×5"),
        (lambda: grouped_conv(X, torch.ones(3, 2, 3, 3)), "weight must be 3×3 or 5×5"),
        (lambda: grouped_conv(X[0], torch.ones(4, 1, 3, 3)), "x must have shape"),
        (
            lambda: paired_conv(X, torch.ones(2, 2, 3, 3), torch.ones(2, 2, 3, 3)),
            r"large must have shape \[2, 2, 5",
        ),
        (lambda: pointwise_conv([X, X[:1]], torch.ones(4, 8, 1, 1)), "parts must differ only in C"),
        (lambda: pointwise_conv([X], torch.ones(4, 8, 1, 1)), r"weight must be \[outputs, 4, 1, 1\]"),
        (lambda: ChannelNorm(5)(X), r"weight must have shape \[4\]"),
        (lambda: apply_norm(nn.BatchNorm2d(3), X), r"weight must have shape \[4\]|should contain"),
        (lambda: ConvNormAct(4, 4, 2), "kernel must be an odd number"),
    ],
)
def test_a_wrong_argument(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


@on(CPU[0])
def test_the_boundary_refuses_what_a_kernel_cannot_address(backend):
    x = torch.randn(1, 4, 6)
    for out, message in [
        (torch.empty(1, 6, 8)[..., ::2], "output must have unit stride"),
        (torch.empty(1, 6, 4, dtype=torch.float64), "dtype"),
        (torch.empty(1, 6, 4, device="meta"), "memory on the CPU"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.call("transpose", x, out)


@on(*CPU)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_conversions_equal_torch(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 256, 256)
    ties = (every.float() + every.float().roll(1, 2)) / 2
    for x, to in ((every, torch.float32), (ties, dtype), (ties * 1.0001, dtype), (ties * 3, dtype)):
        torch.testing.assert_close(native.transposed(x, to), x.mT.to(to), rtol=0, atol=0, equal_nan=True)
