"""Inputs that break kernels in the field: odd layouts, extreme values, repeats, and forked workers."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from tester import BACKENDS, CPU, check, compare, on, over, proof

from owinca_kernels import cases
from owinca_kernels.cases import SMALL, channel, channel_ops, fft, window

ONE_HEAD = [window(2, 3, 4, 8, scale=2, heads=1, window=4), *channel_ops(2, 1, 4, 4, 6, hidden=2)]


def sliced(x):
    """Every second element along each axis, with NaN between."""
    return x.new_full([2 * size for size in x.shape], torch.nan)[::2, 1::2, ::2, 1::2].copy_(x)


def cropped(x):
    """Rows keep their unit stride."""
    return x.new_full([size + 1 for size in x.shape], torch.nan)[1:, 1:, 1:, :-1].copy_(x)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def transposed(x):
    return x.mT.contiguous().mT


def expanded(x):
    return x[:1].expand_as(x)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


def lazy(x):
    """A view whose conjugate or negative bit is set."""
    return x.conj().resolve_conj().conj() if x.is_complex() else torch.complex(x, -x).conj().imag


@over(ONE_HEAD)
@pytest.mark.parametrize("arrange", [sliced, cropped, channels_last, transposed, misaligned, lazy])
def test_layouts_of_inputs_and_gradients(backend, case, arrange):
    found = check(backend, case, arrange=arrange)
    assert backend.name == "torch" or found["output"].is_contiguous()


@over(ONE_HEAD)
def test_expanded_inputs_and_gradients(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    inputs = [expanded(x) for x in inputs]
    compare(backend, module, inputs)
    # What sum().backward() passes: one number, with every stride 0.
    one = cases.differentiate(module, inputs, lambda out: out.new_ones(()).expand_as(out))
    full = cases.differentiate(module, inputs, torch.ones_like)
    for name in filter(lambda name: name.startswith("gradient"), full):
        torch.testing.assert_close(one[name], full[name], rtol=1e-4, atol=1e-4)


@over([channel(1, 3, 4, 9), fft(1, 6, 3, 4, heads=3, inverse="spatial")])
def test_a_strided_temperature(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    module.arguments[0].data = module.arguments[0].data.repeat_interleave(2)[::2]
    compare(backend, module, inputs)


@on("reference", *BACKENDS)
@over(SMALL)
def test_an_empty_batch(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    found = cases.differentiate(module, [x[:0] for x in inputs], torch.ones_like)
    assert found["output"].shape == found["gradient of input 0"].shape == (0, *inputs[0].shape[1:])
    assert not any(x.any() for name, x in found.items() if name.startswith("gradient"))
    assert all(x.isfinite().all() for x in found.values())


@over(
    [*ONE_HEAD, window(1, 5, 3, 16, scale=4, heads=1, window=4), *channel_ops(1, 1, 16, 16, 20, hidden=8)[1:]]
)
def test_the_same_bits_twice(backend, case):
    runs = []
    for _ in range(2):
        with proof(backend):
            runs.append(cases.differentiate(*case.make(backend.device, torch.float32), torch.sin))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


def assert_absolutely_close(backend, module, inputs, score_error=0.0):
    """A saturated softmax has gradients near 0, which only an absolute bound can judge."""
    expected, grad = cases.reference(module, inputs)
    with proof(backend):
        found = cases.differentiate(module, inputs, grad.to)
    for name, x in expected.items():
        allowed = 1e-3 + score_error * float(x.abs().max())
        torch.testing.assert_close(found[name].to(x), x, rtol=1e-4, atol=allowed, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("side", [4, 16])
def test_window_scores_of_ten_thousand(backend, side):
    module, (q, k, v) = window(1, side // 2 + 1, side + 1, 16, scale=1, heads=1, window=side).make(
        backend.device, torch.float32
    )
    q, k = (80 * q).round(), (80 * k).round()  # whole numbers keep the scores exact in float32
    assert ((q * k).sum(3) / 4).abs().max() > 1e4
    assert_absolutely_close(backend, module, [q, k, v / 16])


def test_a_window_far_below_its_neighbour(backend):
    """The middle cell's queries see scores near 0 in one window, and up to 400 in the next."""
    module, (q, k, v) = window(1, 2, 6, 16, scale=2, heads=1, window=4).make(backend.device, torch.float32)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 4:, 0] = 200
    assert_absolutely_close(backend, module, [q, k, v])


@over(ONE_HEAD[1:5])
@pytest.mark.parametrize("temperature", [-1e4, 1e4])
def test_channel_scores_of_ten_thousand(backend, case, temperature):
    module, inputs = case.make(backend.device, torch.float32)
    module.arguments[0].data.fill_(temperature)
    # Cosines cannot be made exact, and float32 rounds a score this large by 1e-3.
    assert_absolutely_close(backend, module, inputs, abs(temperature) * torch.finfo(torch.float32).eps)


@over(ONE_HEAD)
@pytest.mark.parametrize("zeros", ["channel", "everything"])
def test_zeros(backend, case, zeros):
    module, inputs = case.make(backend.device, torch.float32)
    channels = 3 if case.name.startswith("window") else 2 if "channel" in case.name else 1
    for x in inputs:
        (x.select(channels, 1) if zeros == "channel" else x).zero_()
    compare(backend, module, inputs)
    assert all(x.isfinite().all() for x in cases.differentiate(module, inputs, torch.ones_like).values())


def test_a_zero_row_leaves_the_others_finite_in_float16(backend):
    """The zero row's inverse length is 1e12, which no float16 tile could hold."""
    module, inputs = ONE_HEAD[1].make(backend.device, torch.float16)
    inputs[0][:, :, 1] = 0
    found = cases.differentiate(module, inputs, torch.ones_like)
    del found["gradient of input 0"]
    assert all(x.isfinite().all() for x in found.values())


@on("torch", CPU[0])
def test_a_forked_loader_worker(backend):
    """In a process of its own: the parent must have started its thread pool, and a hang must not be ours."""
    script = f"""
        import torch
        from owinca_kernels import use_backend
        from owinca_kernels import cases

        def run(case):
            with use_backend({backend.name!r}):
                return cases.differentiate(*case.make("cpu", torch.float32), torch.ones_like)["output"]

        torch.set_num_threads(2)
        work = [cases.window(1, 16, 16, 32, scale=4, heads=2, window=4)]
        work += cases.channel_ops(1, 2, 16, 64, 64, hidden=8)
        expected = [run(case) for case in work]
        loader = torch.utils.data.DataLoader(
            work, batch_size=None, collate_fn=run, num_workers=1, multiprocessing_context="fork", timeout=900
        )
        torch.testing.assert_close(list(loader), expected, rtol=1e-3, atol=1e-3)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, cwd=Path(__file__).parents[2])
