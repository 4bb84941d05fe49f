"""Times calls: by the clock on a CPU, and by the device's own time on a GPU."""

import time
from collections.abc import Callable, Sequence

import torch

from owinca_kernels.private import spin_gpu

ROUND_COUNT = 7
MIN_ROUND_COUNT = 3
TIME_BUDGET_SECONDS = 0.5
SPIN_CYCLES_PER_SECOND = 4e9  # about twice a GPU's clock, so that the spin outlasts the host's launches


def time_alternately(functions: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The minimum seconds of each function in alternating runs, since interference only adds time."""
    for function in functions:
        function()
    host_seconds = [_time_on_host(function) for function in functions]
    if device.type == "cuda":
        rounds = [list(map(_time_on_gpu, functions, host_seconds)) for _ in range(ROUND_COUNT)]
    else:
        rounds = [host_seconds]
        round_count = min(max(int(TIME_BUDGET_SECONDS / sum(host_seconds)), MIN_ROUND_COUNT), ROUND_COUNT)
        rounds += [list(map(_time_on_host, functions)) for _ in range(round_count - 1)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def _time_on_host(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _time_on_gpu(function: Callable[[], object], host_seconds: float) -> float:
    """The launches queue up behind a spin, and so run back to back as in a CUDA graph.

    A real capture would fail on any host synchronization, and leave the allocator unusable.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin_gpu(int(host_seconds * SPIN_CYCLES_PER_SECOND))
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
