"""Windows, strides and masks against their definition, on drawn sizes and options."""

import itertools
import random
from functools import partial

import pytest
import torch
from tester import BACKENDS, TRITON, assert_close, on, proof
from window_oracle import by_loops, spans

from owinca_kernels import window_cross_attention
from owinca_kernels.cases import Call, differentiate, noise
from owinca_kernels.window.geometry import PARTITIONS, axis, infer_stride

IMAGES = [(800, 1333), (500, 375), (720, 1280), (1080, 1920)]


@pytest.mark.parametrize("partition", PARTITIONS)
def test_axes_have_the_defined_windows(partition):
    for size, window in itertools.product(range(1, 40), range(2, 24, 2)):
        found = axis(size, window, partition)
        assert [found.span(index) for index in range(found.windows)] == spans(size, window, partition)


def test_every_pair_of_a_pyramid_gets_its_stride():
    pick = random.Random(0)
    for image in IMAGES + [(pick.randint(64, 2000), pick.randint(192, 2000)) for _ in range(60)]:
        for rounds_up in itertools.product((0, 1), repeat=5):
            levels = [image]
            for up in rounds_up:
                levels.append(tuple((side + up) // 2 for side in levels[-1]))
            for fine, coarse in itertools.combinations_with_replacement(range(1, 6), 2):
                found, (height, width) = infer_stride(levels[fine], levels[coarse]), levels[coarse]
                assert found == 2 ** (coarse - fine) or levels[fine] == (found * height, found * width)


def test_a_stride_is_found_exactly_when_one_fits():
    for fine in itertools.product(range(1, 26), repeat=2):
        fitting = {}
        for stride in range(1, 33):
            for coarse in itertools.product(*({side // stride, -(-side // stride)} for side in fine)):
                fitting.setdefault(coarse, []).append(stride)
        for coarse in itertools.product(range(1, 8), repeat=2):
            strides, found = fitting.get(coarse, []), infer_stride(fine, coarse)
            exact = [s for s in strides if fine == (s * coarse[0], s * coarse[1])]
            powers = [s for s in strides if s.bit_count() == 1]
            if exact or powers:
                assert found == (exact + powers)[0]
            elif strides:
                gaps = {s: abs(sum(fine) - s * sum(coarse)) for s in strides}
                assert gaps[found] == min(gaps.values())
            else:
                assert found is None


def drawn_mask(pick, batch, height, width):
    """Padding at the bottom and right, a hole that can swallow windows, and scattered keys."""
    mask = torch.tensor([pick.random() < 0.2 for _ in range(batch * height * width)])
    mask = mask.view(batch, height, width)
    for image in mask:
        image[pick.randint(1, height) :] = image[:, pick.randint(1, width) :] = True
        top, left = pick.randrange(height), pick.randrange(width)
        image[top : top + pick.randint(0, 4), left : left + pick.randint(0, 4)] = True
    mask[0, 0, 0] = False
    return mask


def check_drawn_call(backend, pick, partition, masked, largest):
    batch, heads, stride = pick.randint(1, 2), pick.randint(1, 2), pick.randint(1, 4)
    coarse = [pick.randint(1, largest) for _ in range(2)]
    fine = [
        side * stride + pick.choice([0, pick.randint(1 - stride, stride - 1), stride - 1]) for side in coarse
    ]
    options = {"heads": heads, "window": pick.choice([2, 2, 4, 4, 6, 10]), "partition": partition}
    options |= {"reduce": pick.choice(["mean", "sum"]), "stride": stride, "scale": pick.choice([None, 0.9])}
    if masked:
        options["key_padding_mask"] = drawn_mask(pick, batch, *coarse).to(backend.device)
    shapes = [(batch, *size, 4 * heads) for size in (fine, coarse, coarse, fine)]
    *inputs, grad = (noise(shape, backend.device, torch.float32, seed) for seed, shape in enumerate(shapes))
    expected = differentiate(Call(partial(by_loops, **options)), [x.cpu().double() for x in inputs], grad.to)
    with proof(backend):
        found = differentiate(Call(partial(window_cross_attention, **options)), inputs, grad.to)
    assert_close({name: x.cpu() for name, x in found.items()}, expected, torch.float32)


@on("reference", *BACKENDS)
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_attention_follows_the_definition(backend, partition, masked):
    pick = random.Random(f"{partition} {masked}")
    calls, largest = (2, 5) if backend.name == "triton" else (16, 9)
    for _ in range(calls):
        check_drawn_call(backend, pick, partition, masked, largest)


@pytest.mark.slow
@on(*TRITON)
@pytest.mark.parametrize("seed", range(48))
def test_more_drawn_calls_in_triton(backend, seed):
    check_drawn_call(backend, random.Random(seed), PARTITIONS[seed % 3], seed % 4 > 0, 8)
