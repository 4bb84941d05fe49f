"""Outputs and all gradients against the float64 reference."""

import random
from functools import partial

import pytest
import torch
from tester import BACKENDS, CPU, HALVES, TRITON, check, on, over

from owinca_kernels import cases
from owinca_kernels.cases import Case, channel, channel_ops, fft, spectral, window
from owinca_kernels.nn import FrequencySelfAttention, OWinCA
from owinca_kernels.window.geometry import PARTITIONS

# Small enough for the interpreter, and each chosen for an edge.
EDGES = [
    *cases.SMALL,
    window(1, 1, 1, 1, scale=1, heads=1, window=2),
    window(1, 3, 4, 128, scale=2, heads=8, window=2),  # all heads in one tile
    window(1, 3, 3, 48, scale=1, heads=6, window=2, reduce="sum"),  # several groups of heads
    window(1, 9, 5, 16, scale=4, heads=1, window=8),  # several query blocks and splits
    window(1, 7, 8, 9, scale=3, heads=1, window=6, reduce="sum"),  # cells that are no power of two
    window(1, 17, 9, 8, scale=1, heads=1, window=16),  # several key blocks
    window(1, 9, 10, 8, scale=1, heads=1, window=16, partition="shifted"),  # key blocks outside the map
    window(2, 5, 4, 20, scale=2, heads=2, window=4, partition="shifted"),
    window(2, 5, 7, 8, scale=1, heads=1, window=4, partition="tile"),
    window(1, 5, 6, 128, scale=1, heads=1, window=6),  # the largest head
    window(1, 1, 23, 8, scale=2, heads=1, window=64),  # one window, on a thin map
    *channel_ops(1, 1, 1, 1, 2, hidden=1)[:4],
    *channel_ops(1, 1, 16, 16, 24, hidden=8),  # whole tiles, wide loads and several splits
    *channel_ops(1, 1, 64, 3, 11, hidden=64),  # the largest head and gate
    *channel_ops(2, 1, 19, 9, 1, hidden=17)[1:],
    *channel_ops(2, 1, 3, 1, 7, hidden=1)[2:],
    *channel_ops(1, 2, 4, 11, 19, hidden=2)[2:],
]
MODULES = [
    Case("OWinCA", partial(OWinCA, 16, 2, 4), ((2, 16, 6, 10), (2, 16, 3, 5))),
    Case("OWinCA-sum", partial(OWinCA, 8, 1, 4, reduce="sum"), ((1, 8, 10, 14), (1, 8, 5, 7))),
    Case("OWinCA-shifted", partial(OWinCA, 8, 1, 4, partition="shifted"), ((1, 8, 5, 4), (1, 8, 5, 4))),
    Case("FSA-spatial", partial(FrequencySelfAttention, 16, 2), ((2, 16, 5, 6),)),
    Case("FSA-flattened", partial(FrequencySelfAttention, 32, 2, inverse="flattened"), ((2, 32, 6, 5),)),
]
# Long enough to cross the CPU kernels' tiles and their shares for each thread.
LARGE = [
    *(window(1, 16, 16, 32, scale=side, heads=2, window=side) for side in (8, 4, 2)),
    window(3, 21, 34, 72, scale=2, heads=3, window=16),
    *channel_ops(2, 2, 16, 104, 104, hidden=8),
    *channel_ops(1, 1, 37, 67, 131, hidden=19),
    *channel_ops(7, 5, 8, 13, 13, hidden=2),
]


def drawn(seed):
    """A case of each op, with random sizes and options."""
    pick = random.Random(seed)
    size = pick.randint
    heads, head_size = size(1, 4), pick.choice([1, 3, 8, 12, 16, 17, 32, 40, 64, 100, 128])
    options = {"partition": pick.choice(PARTITIONS), "reduce": pick.choice(["mean", "sum"])}
    options |= {"scale": size(1, 4), "heads": heads, "window": 2 * size(1, 9)}
    channels = pick.choice([2, 3, 4, 7, 8, 15, 16, 17, 24, 33, 64])
    return [
        window(size(1, 2), size(1, 14), size(1, 14), heads * head_size, **options),
        *channel_ops(size(1, 3), size(1, 3), channels, size(2, 30), size(2, 30), hidden=size(1, 20)),
    ]


@over(EDGES + MODULES)
def test_edges(backend, case):
    check(backend, case)


@on("torch", *CPU)
@over(LARGE + [case for seed in range(24) for case in drawn(seed)])
def test_many_shapes(backend, case):
    check(backend, case)


@pytest.mark.slow
@on(*TRITON)
@over([case for seed in range(8) for case in drawn(seed)])
def test_many_shapes_in_triton(backend, case):
    check(backend, case)


@pytest.mark.gpu
@on("triton")
@over(cases.PAPERS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_the_papers_shapes(backend, case, dtype):
    check(backend, case, torch.float32 if case.is_complex else dtype)


@on("reference", *BACKENDS)
@over(
    [case for case in cases.SMALL if not case.is_complex] + [window(1, 9, 9, 16, scale=1, heads=1, window=16)]
)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(backend, case, dtype):
    found = check(backend, case, dtype)
    widened = case.name.startswith("spectral_magnitude") and dtype == torch.float16
    assert found["output"].dtype == (torch.float32 if widened else dtype)


@on("torch")
@over(EDGES + MODULES)
def test_float64(backend, case):
    check(backend, case, torch.float64)


@over([spectral(2, 6, 5, 4, hidden=2), spectral(1, 6, 4, 5, hidden=2, magnitude=True)])
def test_gates_in_eval_mode(backend, case):
    check(backend, case._replace(build=lambda: case.build().eval()))


@on(*CPU)
@over([*LARGE[:4], channel(1, 1, 16, 9001), fft(1, 8, 70, 90, heads=1, inverse="flattened"), *LARGE[-6:]])
@pytest.mark.parametrize("threads", [1, 3])
def test_thread_counts(backend, case, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(backend, case)
    finally:
        torch.set_num_threads(before)
