"""Window attention in other people's networks: maps of any size, padded batches, channels and scales."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tester import BACKENDS, CPU, HALVES, TRITON, assert_close, check, on, over, proof
from torch import nn
from window_oracle import by_loops

from owinca_kernels import window_cross_attention
from owinca_kernels.cases import Call, Case, differentiate, noise, pyramid
from owinca_kernels.nn import OWinCA
from owinca_kernels.window.geometry import PARTITIONS

EVERY_BACKEND = on("reference", *BACKENDS)
ONE_OF_EACH = on("reference", "torch", CPU[0], *TRITON)

EDGES = [
    pyramid(1, 3, 3, 128, fine=(7, 5), heads=8, window=2),  # all heads in one tile
    pyramid(1, 3, 3, 128, fine=(7, 5), masked=True, heads=8, window=2),
    pyramid(1, 4, 4, 16, fine=(39, 25), heads=1, window=4),  # several query blocks and splits
    pyramid(1, 13, 9, 8, fine=(13, 9), masked=True, heads=1, window=16),  # several key blocks
    pyramid(2, 1, 1, 4, fine=(7, 3), masked=True, heads=1, window=8),
    pyramid(1, 1, 9, 4, fine=(3, 19), heads=1, window=4, partition="shifted"),  # a map thinner than a cell
]


def maps(backend, *shapes):
    return [noise(shape, backend.device, torch.float32, seed) for seed, shape in enumerate(shapes, 1)]


def run(backend, function, inputs, grad=torch.sin):
    with proof(backend):
        return differentiate(function if isinstance(function, nn.Module) else Call(function), inputs, grad)


def assert_same(found, expected):
    assert_close(found, {name: x.double() for name, x in expected.items()}, torch.float32)


@over(EDGES)
def test_edges(backend, case):
    check(backend, case)


@ONE_OF_EACH
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(backend, dtype):
    case = pyramid(1, 4, 6, 16, fine=(9, 11), masked=True, heads=1, window=4)
    assert check(backend, case, dtype)["output"].dtype == dtype


@on("torch", CPU[0])
@pytest.mark.parametrize(
    ("fine", "coarse", "window"),
    [
        ((200, 334), (25, 42), 8),
        ((125, 93), (15, 11), 8),
        ((90, 160), (22, 40), 4),
        ((135, 240), (68, 120), 2),
    ],
)
def test_levels_of_real_images(backend, fine, coarse, window):
    check(backend, pyramid(1, *coarse, 4, fine=fine, heads=1, window=window))


@ONE_OF_EACH
@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_short_map_equals_padding_and_cropping(backend, partition):
    attention = partial(window_cross_attention, heads=1, window=4, partition=partition)
    inputs = maps(backend, (1, 17, 10, 4), (1, 5, 3, 4), (1, 5, 3, 4))
    padded = run(backend, lambda q, k, v: attention(F.pad(q, (0, 0, 0, 2, 0, 3)), k, v)[:, :17, :10], inputs)
    assert_same(run(backend, attention, inputs), padded)


@ONE_OF_EACH
def test_rows_and_columns_left_over_belong_to_the_last_cells(backend):
    q, k, v = maps(backend, (1, 16, 8, 4), (1, 4, 2, 4), (1, 4, 2, 4))

    def longer(x):
        return x[:, [*range(16), 13, 14, 15]][:, :, [*range(8), 7]]

    attention = partial(window_cross_attention, heads=1, window=2)
    found = run(backend, attention, [longer(q), k, v])["output"]
    torch.testing.assert_close(found, longer(attention(q, k, v)))


@ONE_OF_EACH
@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_padded_image_gives_what_it_gives_alone(backend, partition):
    """One image ends with a whole window and rounds down; the other ends inside a cell and rounds up."""
    sizes = [((9, 5), (4, 2)), ((5, 9), (3, 5))]
    attention = partial(window_cross_attention, heads=1, window=4, partition=partition, stride=2)
    q, k, v, grad = maps(backend, (2, 13, 10, 4), (2, 7, 5, 4), (2, 7, 5, 4), (2, 13, 10, 4))
    mask, outside = (torch.ones(x.shape[:3], dtype=torch.bool, device=x.device) for x in (k, q))
    for image, (fine, coarse) in enumerate(sizes):
        outside[image, : fine[0], : fine[1]] = mask[image, : coarse[0], : coarse[1]] = False
    grad[outside] = 0
    together = run(backend, partial(attention, key_padding_mask=mask), [q, k, v], grad.to)

    for image, (fine, coarse) in enumerate(sizes):

        def own(x, image=image, fine=fine, coarse=coarse):
            height, width = fine if x.shape == q.shape else coarse
            return x[image : image + 1, :height, :width]

        alone = run(backend, attention, [own(q), own(k), own(v)], own(grad).to)
        assert_same({name: own(x) for name, x in together.items()}, alone)


@EVERY_BACKEND
def test_masked_keys_leak_nothing_and_get_no_gradient(backend):
    q, k, v = maps(backend, (2, 7, 10, 4), (2, 4, 5, 4), (2, 4, 5, 4))
    mask = torch.zeros(2, 5, 4, dtype=torch.bool, device=backend.device).mT
    mask[0, :2, :2] = mask[0, 3, 2] = mask[0, :, 4] = mask[1] = True
    attention = partial(window_cross_attention, heads=1, window=2, key_padding_mask=mask)
    clean = run(backend, attention, [q, k, v], torch.cos)
    k[mask], v[mask] = torch.nan, torch.inf
    found = run(backend, attention, [q, k, v], torch.cos)
    assert all(torch.equal(found[name], x) and x.isfinite().all() for name, x in clean.items())
    assert not found["gradient of input 1"][mask].any()
    assert not found["gradient of input 2"][mask].any()
    for x in (found["output"], found["gradient of input 0"]):
        assert not x[1].any()
        assert not x[0, :2, :2].any()  # their only window is wholly masked
        assert x[0, 2:4, 2:4].all()


@ONE_OF_EACH
@pytest.mark.parametrize("scale", [None, 2, 0.0, -0.7])
def test_one_window_is_torchs_attention(backend, scale):
    inputs = maps(backend, (1, 7, 9, 8), (1, 3, 4, 8), (1, 3, 4, 8))
    mask = torch.tensor([[[0, 1, 0, 1], [0, 0, 0, 1], [1, 1, 1, 1]]], device=backend.device).bool()

    def plain(q, k, v):
        split = [x.flatten(1, 2).unflatten(2, (2, 4)).transpose(1, 2) for x in (q, k, v)]
        split[0] = split[0] * (0.5 if scale is None else scale)
        out = F.scaled_dot_product_attention(*split, ~mask.view(1, 1, 1, -1), scale=1)
        return out.transpose(1, 2).reshape(q.shape)

    attention = partial(window_cross_attention, heads=2, window=8, scale=scale, key_padding_mask=mask)
    expected = differentiate(Call(plain), [x.double() for x in inputs], torch.sin)
    assert_close(run(backend, attention, inputs), expected, torch.float32)


class Masked(nn.Module):
    """Padding that holds NaN, and a wholly masked window."""

    def __init__(self, **options):
        super().__init__()
        self.block = OWinCA(8, 2, 2, high_dim=5, scale=0.8, **options)

    def forward(self, low, high):
        mask = torch.zeros_like(high[:, 0], dtype=torch.bool)
        mask[:, :2, :2] = True
        mask[:, :, 3:] = True
        return self.block(low, high + torch.where(mask, torch.nan, 0)[:, None], key_padding_mask=mask)


MODULES = [
    Case("longer", partial(OWinCA, 8, 1, 2, reduce="sum", high_dim=12), ((1, 8, 7, 5), (1, 12, 3, 3))),
    Case("masked", Masked, ((1, 8, 7, 9), (1, 5, 3, 5))),
    Case("masked-sum", partial(Masked, reduce="sum"), ((1, 8, 7, 9), (1, 5, 3, 5))),
]


@on("torch", CPU[0], *TRITON)
@over(MODULES)
def test_modules(backend, case):
    check(backend, case)


@on("reference", CPU[0])
def test_the_module_passes_on_its_stride_and_scale(backend):
    """Unless told, it would take these maps' exact ratio, 3."""
    options = {"heads": 2, "window": 2, "partition": "shifted", "stride": 4, "scale": 3.0}
    module, (low, high) = Case("", partial(OWinCA, 8, **options), ((1, 8, 6, 6), (1, 8, 2, 2))).make(
        "cpu", torch.float32
    )
    attended = by_loops(*module.project(low.movedim(1, 3), high.movedim(1, 3)), **options)
    expected = (module.out(attended).movedim(3, 1) + low) / 2
    torch.testing.assert_close(run(backend, module, [low, high])["output"], expected)


@ONE_OF_EACH
def test_an_empty_batch(backend):
    module, inputs = MODULES[2].make(backend.device, torch.float32)
    found = differentiate(module, [x[:0] for x in inputs], torch.ones_like)
    assert found["output"].shape == (0, 8, 7, 9)
    assert not any(x.any() for x in found.values())


@on(CPU[0])
def test_masked_bits_do_not_depend_on_the_threads(backend):
    case, before, runs = (
        pyramid(2, 12, 9, 8, fine=(51, 35), masked=True, heads=2, window=2),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(check(backend, case))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(runs[0][name], x) for name, x in runs[1].items())


LOW, HIGH, MASK = torch.ones(2, 8, 13, 20), torch.ones(2, 6, 4, 5), torch.zeros(2, 4, 5, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "wrong", "message"),
    [
        ({}, {"low": LOW[..., :9]}, r"high's H and W must be low's .* \[2, 8, 13, 9\] .* as \[B, C, H, W\]"),
        ({"stride": 2}, {}, r"divided by stride=2, .* high \[2, 6, 4, 5\]"),
        ({}, {"low": LOW[:1]}, "low and high must have one batch size"),
        ({}, {"high": LOW}, r"high must have shape \[B, 6, H, W\]"),
        ({}, {"high": HIGH.to("meta")}, "high must be on cpu"),
        ({}, {"key_padding_mask": MASK.mT}, r"key_padding_mask must have high's \[B, H, W\], \[2, 4, 5\]"),
        ({}, {"key_padding_mask": MASK.float()}, "key_padding_mask must be a bool tensor"),
        ({}, {"key_padding_mask": MASK.to("meta")}, "key_padding_mask must be on cpu"),
        ({"high_dim": 0}, {}, "high_dim must be a whole number"),
        ({"stride": 4.0}, {}, "stride must be a whole number"),
        ({"scale": float("nan")}, {}, "scale must be a finite"),
        ({"scale": torch.ones(())}, {}, "scale must be a finite Python number"),
    ],
)
def test_the_modules_errors_use_its_own_names(options, wrong, message):
    good = {"low": LOW, "high": HIGH, "key_padding_mask": MASK}
    OWinCA(8, high_dim=6)(**good)
    with pytest.raises((TypeError, ValueError), match=message):
        OWinCA(8, **{"high_dim": 6} | options)(**good | wrong)


def test_the_ops_errors_use_its_own_names():
    q, k = LOW.movedim(1, 3), torch.ones(2, 4, 5, 8)
    attention = partial(window_cross_attention, k=k, v=k, heads=1, window=2)
    with pytest.raises(ValueError, match=r"got q \[2, 13, 9, 8\] and k \[2, 4, 5, 8\], as \[B, H, W, C\]"):
        attention(q[:, :, :9])
    with pytest.raises(ValueError, match="q and k must have one C"):
        attention(q[..., :4])
    with pytest.raises(ValueError, match=r"key_padding_mask must have k's \[B, H, W\]"):
        attention(q, key_padding_mask=MASK.flatten(1))


@pytest.mark.gpu
@on("triton")
@over(
    [
        pyramid(2, 15, 11, 128, fine=fine, masked=masked, heads=8, window=side)
        for masked in (False, True)
        for fine, side in (((125, 93), 8), ((62, 46), 4), ((31, 23), 2))
    ]
)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_the_papers_levels_on_a_real_image(backend, case, dtype):
    check(backend, case, dtype)
