"""Upsample-and-add and the structure loss, and what they share with OWinCA's op."""

import pytest
import torch
from tester import CPU, HALVES, TRITON, FusedCalls, assert_close, check, compare, on, over

from owinca_kernels import cases
from owinca_kernels.cases import block, loss, upsample
from owinca_kernels.gpu import table
from owinca_kernels.loss.op import structure_loss
from owinca_kernels.nn import upsample_add

TINY = [
    block(2, 8, 2, 3, scale=2, heads=1, window=4),
    upsample(2, 3, 4, 6, sizes=((2, 3), (1, 2))),
    loss(2, 5, 6, outputs=2, void=True),
]
OPS = [case.name.split("-")[0] for case in TINY]


def get_expected_backend(backend, case):
    """The loss has no C++ kernel, so the torch backend must run in place of a forced cpu one."""
    return backend._replace(name="torch") if backend.name == "cpu" and "loss" in case.name else backend


@over(
    [
        upsample(1, 1, 1, 1, sizes=((1, 1),)),
        upsample(1, 130, 3, 19, sizes=((2, 10), (1, 1))),  # several blocks of channels, columns and taps
        upsample(2, 5, 8, 7, sizes=((4, 4), (8, 7), (3, 2), (9, 17))),  # two passes, equal and larger maps
        loss(1, 1, 1, outputs=1),
        loss(2, 35, 72, outputs=5),  # several squares, and wide loads
        loss(1, 67, 35, outputs=1, void=True),  # whole boxes of void
        loss(2, 3, 4, outputs=7),
    ]
)
def test_edges(backend, case):
    check(get_expected_backend(backend, case), case)


@on(*CPU)
@pytest.mark.parametrize("seed", range(4))
def test_upsampling_by_any_ratio(backend, seed):
    sides = torch.randint(1, 60, (4, 2), generator=torch.Generator().manual_seed(seed)).tolist()
    check(backend, upsample(2, 19, *sides[0], sizes=tuple(map(tuple, sides[1:]))))


@on("torch", CPU[0], *TRITON)
@over(TINY[1:])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_under_autocast(backend, case, dtype):
    backend.require(dtype)
    with torch.autocast(backend.device, dtype):
        found = check(get_expected_backend(backend, case), case, dtype)
    assert found["output"].dtype == (torch.float32 if found["output"].ndim == 0 else dtype)


@on("torch", *TRITON)
def test_logits_of_mixed_dtypes_and_huge_values(backend):
    module, (first, second) = TINY[2].make(backend.device, torch.float32)
    compare(backend, module, [first * 1e4, second])
    compare(backend, module, [first, second.half()], torch.float16)


@on(CPU[0], *TRITON)
@over(TINY)
def test_any_strides(backend, case):
    check(get_expected_backend(backend, case), case, arrange=lambda x: x.mT.contiguous().mT if x.ndim else x)


@on(CPU[0], *TRITON)
@over(TINY)
def test_an_empty_batch(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    found = cases.differentiate(module, [x[:0] for x in inputs], torch.ones_like)
    assert found["gradient of input 0"].shape == (0, *case.shapes[0][1:])


@on(*CPU, *TRITON)
@over(TINY)
def test_a_nan_stays_in_its_image(backend, case):
    module, inputs = case.make(backend.device, torch.float32)
    clean = cases.differentiate(module, inputs, torch.ones_like)
    for x in inputs:
        x[0] = torch.nan
    found = cases.differentiate(module, inputs, torch.ones_like)
    assert found["output"].isnan().any()
    assert all(torch.equal(found[name][1], x[1]) for name, x in clean.items() if x.ndim == 4)


@on(*TRITON)
def test_the_loss_is_three_launches(backend):
    check(backend, loss(2, 5, 6, outputs=5))
    assert backend.launches == ["loss_sums", "loss_finish", "loss_backward"]


@on(*TRITON)
def test_an_image_has_more_squares_than_one_block_adds(backend, monkeypatch):
    monkeypatch.setitem(table.entries["default"], "loss_finish", {"4": [2, 1, 1, 0]})
    found = check(backend, loss(2, 3, 70, outputs=2))
    assert found["gradient of input 1"].abs().min() > 0


@on(*TRITON)
@over(TINY)
def test_a_grid_past_the_limit_is_launched_in_parts(backend, case, monkeypatch):
    monkeypatch.setattr("owinca_kernels.gpu.launch.MAX_PROGRAMS", 1)
    check(backend, case)


@on(CPU[0], pytest.param("triton", marks=pytest.mark.slow))
@pytest.mark.parametrize(("case", "name"), list(zip(TINY, OPS, strict=True)), ids=OPS)
def test_opcheck(backend, case, name):
    if get_expected_backend(backend, case).name == "torch":
        pytest.skip("the torch backend calls no registered op")
    with FusedCalls() as fused:
        cases.differentiate(*case.make(backend.device, torch.float32), torch.ones_like)
    (forward, arguments), (backward, others) = [call for call in fused.calls if name in call[0].name()]
    leaves = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    plain = [x.detach() if torch.is_tensor(x) else x for x in others]
    results = torch.library.opcheck(backward, plain, test_utils=("test_schema", "test_faketensor"))
    assert set(results.values()) == {"SUCCESS"}


@on("torch", CPU[0])
@over(TINY[1:])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compile_has_no_break(backend, case, dynamic):
    module, inputs = case.make(backend.device, torch.float32)
    expected, grad = cases.reference(module, inputs)
    torch.compiler.reset()
    module.compile(fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_close(cases.differentiate(module, inputs, grad.to), expected, torch.float32)


MAP, LOGITS = torch.ones(2, 3, 4, 4), torch.ones(2, 1, 4, 4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (upsample_add, (MAP,), "at least one map"),
        (upsample_add, (MAP, [MAP]), r"maps\[0\] must be a tensor"),
        (upsample_add, (MAP, MAP, LOGITS), r"maps\[1\] must have x's B and C"),
        (upsample_add, (MAP, MAP.half()), "must have x's dtype"),
        (upsample_add, (MAP, MAP.to("meta")), "must be on cpu"),
        (structure_loss, (LOGITS, LOGITS), "outputs must be a list of logits"),
        (structure_loss, ([], LOGITS), "outputs must be a list of logits"),
        (structure_loss, ([LOGITS[:1]], LOGITS), "with the mask's shape"),
        (structure_loss, ([LOGITS.long()], LOGITS), "outputs must have one of the dtypes"),
        (structure_loss, ([MAP], MAP), r"mask must be a tensor of shape \[B, 1, H, W\]"),
        (structure_loss, ([LOGITS], LOGITS, MAP), "valid must be None or a tensor"),
        (structure_loss, ([LOGITS], LOGITS, LOGITS.to("meta")), "valid must be on cpu"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
