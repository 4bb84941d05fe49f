"""What launches promise by construction, checked with or without a GPU."""

import pytest
import torch
from tester import GPU, TRITON, assert_close, check, on, over

from owinca_kernels import cases
from owinca_kernels.gpu import table

triton = pytest.importorskip("triton")
tl = triton.language

from owinca_kernels.gpu import launch  # noqa: E402

pytestmark = on(*TRITON)
interpreted = pytest.mark.skipif(GPU, reason="tests the interpreter")


@over(cases.SMALL)
def test_a_grid_past_the_limit_is_launched_in_parts(backend, case, monkeypatch):
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 3)
    check(backend, case)


@over(
    [*cases.channel_ops(1, 1, 4, 20, 21, hidden=2)[:4], cases.window(1, 4, 4, 16, scale=8, heads=1, window=4)]
)
def test_programs_that_take_several_blocks(backend, case, monkeypatch):
    monkeypatch.setattr(launch, "MAX_SPLITS", 2)
    check(backend, case)


@over(cases.SMALL)
def test_tf32_follows_torchs_setting(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    exact = cases.differentiate(module, inputs, torch.ones_like)["output"]
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        rounded = cases.differentiate(module, inputs, torch.ones_like)["output"]
        has_tf32 = launch.precision(inputs[0].device, torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision(before)
    assert has_tf32 == (table.architecture(inputs[0].device) != "sm_75" and not torch.version.hip)
    assert not has_tf32 or not torch.equal(exact, rounded)
    assert_close({"output": rounded}, {"output": exact}, torch.float16)


@pytest.mark.parametrize("card", ["sm_75", "sm_90"])
def test_a_tuned_entry_serves_only_its_card(backend, card, monkeypatch):
    monkeypatch.setitem(table.entries, "sm_90", {"channel_mix": {"64": [16, 1, 1, 0]}})
    monkeypatch.setattr(table, "stand_in", card)
    found = [list(table.tile("channel_mix", size, torch.device("cpu"))) for size in (64, 128)]
    default = table.entries["default"]["channel_mix"]
    assert found == [[16, 1, 1, 0] if card == "sm_90" else default["64"], default["128"]]


def _last_programs_only(monkeypatch, count):
    """Untouched pages cost no memory, so the interpreter can visit the far end of a huge tensor."""

    def run(kernel, programs, tile, *arguments):
        first = programs - count(programs)
        kernel.function[(programs - first,)](first, *arguments)

    monkeypatch.setattr(launch.Kernel, "__call__", run)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)


@interpreted
@over([cases.window(1, 3, 3, 128, scale=1, heads=1, window=4), cases.channel(1, 1, 8, 256)])
def test_offsets_past_two_to_the_31(backend, case, monkeypatch):
    """Only the last image is computed. An offset that wrapped would leave its tensor and be caught."""
    module, inputs = case.make("cpu", torch.float16)
    expected, grad = cases.reference(module, inputs)
    batch = 2**31 // inputs[-1].numel() + 2
    _last_programs_only(monkeypatch, lambda programs: programs // batch)

    def at_the_end(x):
        huge = torch.empty((batch, *x.shape[1:]), dtype=torch.float16)
        huge[-1:] = x
        return huge

    try:
        found = cases.differentiate(module, [at_the_end(x) for x in inputs], lambda out: at_the_end(grad))
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        pytest.skip("this machine refuses the address space")
    maps = [name for name, x in expected.items() if x.ndim == 4]
    assert_close(
        {name: found[name][-1:] for name in maps}, {name: expected[name] for name in maps}, torch.float16
    )


@interpreted
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [(1, 0, "out of bounds"), (0, 1, "out of bounds"), (0, 0, "writes an address twice")],
)
def test_the_guards_catch_faults(backend, source, target, message):
    @triton.jit
    def copy(x, out, source, target):
        index = tl.arange(0, 4)
        tl.store(out + index + target, tl.load(x + index + source))

    x, out = torch.ones(64)[:4], torch.ones(64)[:4]
    with pytest.raises(Exception, match=message):
        copy[(2,)](x, out, source, target)
    with pytest.raises(AssertionError, match="reads a tensor that it writes"):
        copy[(1,)](x, x, 0, 0)
