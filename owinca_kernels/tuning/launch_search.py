"""Searches the Triton kernels' launch configurations by hill climbing, and saves the fastest in the cache."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from owinca_kernels.backend import load
from owinca_kernels.gpu import table
from owinca_kernels.gpu.table import Tile
from owinca_kernels.tuning.accuracy import check_kernel
from owinca_kernels.tuning.autotune import apply_launch_configs, use_device
from owinca_kernels.tuning.cache import DeviceCache
from owinca_kernels.tuning.compilation import compile_in_parallel, queue_kernels
from owinca_kernels.tuning.progress import Progress, hide_progress
from owinca_kernels.tuning.recording import Call
from owinca_kernels.tuning.samples import Sample
from owinca_kernels.tuning.timing import time_alternately

MIN_SPEEDUP = 1.015  # of the calls that read an entry; less is noise
MIN_BLOCK_SIZE = 16  # a tensor core's
MAX_WARP_COUNT = 8
MAX_REGISTER_COUNT = 255

Entry = tuple[str, str]  # of the launch table: a kernel's name and a size class


class Improvement(NamedTuple):
    entry: Entry
    old_config: Tile
    new_config: Tile
    old_seconds: float  # of all the calls that read the entry
    new_seconds: float

    def __str__(self) -> str:
        return (
            f"{' '.join(self.entry)}: {list(self.old_config)} -> {list(self.new_config)}, "
            f"{self.old_seconds * 1e3:.3f} -> {self.new_seconds * 1e3:.3f} ms"
        )


def list_neighbors(config: Tile) -> list[Tile]:
    """The configurations one step from `config`. A block size of 0 means that the kernel has none."""
    neighbors = [config._replace(stages=config.stages + step) for step in (-1, 1)]
    neighbors.append(config._replace(registers=0 if config.registers else MAX_REGISTER_COUNT))
    for block_factor, warp_factor in itertools.product((0.5, 1, 2), repeat=2):
        if block_factor * warp_factor != 1 or block_factor == 1:  # opposite steps change a thread's work by 4
            neighbors.append(
                config._replace(block=int(config.block * block_factor), warps=int(config.warps * warp_factor))
            )
    return [
        neighbor
        for neighbor in dict.fromkeys(neighbors)
        if neighbor != config
        and neighbor.stages >= 1
        and 1 <= neighbor.warps <= MAX_WARP_COUNT
        and (neighbor.block >= MIN_BLOCK_SIZE or not config.block)
    ]


def search_launch_configs(
    call_counts: dict[Call, int], timeout_seconds: float, progress: Progress = hide_progress
) -> Iterator[Improvement]:
    """Improve the entries that the triton calls of one device read, and yield each change once it is saved.

    The entries of the slowest calls come first. Each change clears the cache's measurements.
    """
    call_counts = {call: count for call, count in call_counts.items() if call.selection.backend == "triton"}
    if not call_counts:
        return
    deadline, search = time.monotonic() + timeout_seconds, _Search(call_counts)
    entries = search.list_entries()
    for round_number in itertools.count(1):
        improved = []
        with progress(len(entries), f"Launch configurations, round {round_number}") as advance:
            for entry in entries:
                if time.monotonic() >= deadline:
                    return
                if improvement := search.improve(entry):
                    improved.append(entry)
                    yield improvement
                advance()
        if not (entries := improved):
            return


class _Search:
    def __init__(self, call_counts: dict[Call, int]) -> None:
        self.call_counts, self.device = call_counts, next(iter(call_counts)).device
        self.cache = DeviceCache(self.device)
        self.forget_plans = load("owinca_kernels.gpu.launch").forget_plans
        self.calls_by_entry: dict[Entry, list[Call]] = defaultdict(list)
        self.tried_configs: dict[Entry, set[Tile]] = defaultdict(set)
        self.total_seconds: dict[Call, float] = {}
        apply_launch_configs(self.device, self.cache)

    def list_entries(self) -> list[Entry]:
        for call, count in self.call_counts.items():
            self.forget_plans()
            with use_device(self.device), table.record_lookups() as entries:
                (seconds,) = time_alternately([partial(Sample(call).run, "triton")], self.device)
            self.total_seconds[call] = count * seconds
            for entry in sorted(entries):
                self.calls_by_entry[entry].append(call)
        return sorted(
            self.calls_by_entry,
            key=lambda entry: -sum(map(self.total_seconds.__getitem__, self.calls_by_entry[entry])),
        )

    def improve(self, entry: Entry) -> Improvement | None:
        """Screen the neighbors on the slowest call. The fastest must then be faster and correct on all."""
        current, calls = table.tile(entry[0], int(entry[1]), self.device), self.calls_by_entry[entry]
        candidates = [config for config in list_neighbors(current) if config not in self.tried_configs[entry]]
        self.tried_configs[entry] |= {current, *candidates}
        selected = current
        try:
            with use_device(self.device):
                slowest = max(calls, key=self.total_seconds.__getitem__)
                seconds = self._time_configs(entry, [current, *candidates], [slowest])
                best = min(seconds, key=seconds.__getitem__)
                if seconds[best] * MIN_SPEEDUP >= seconds[current]:
                    return None
                seconds = self._time_configs(entry, [current, best], calls)
                if seconds[best] * MIN_SPEEDUP >= seconds[current]:
                    return None
                self._set_config(entry, best)
                if not all(check_kernel(call).is_acceptable for call in calls):
                    return None
            selected = best
        finally:
            self._set_config(entry, selected)
        with self.cache.update():
            self.cache.launch_configs.setdefault(entry[0], {})[entry[1]] = list(best)
            self.cache.measurements.clear()
        return Improvement(entry, current, best, seconds[current], seconds[best])

    def _set_config(self, entry: Entry, config: Tile) -> None:
        table.update_entries(table.architecture(self.device), {entry[0]: {entry[1]: list(config)}})
        self.forget_plans()

    def _time_configs(self, entry: Entry, configs: list[Tile], calls: list[Call]) -> dict[Tile, float]:
        """The seconds of all `calls` with each config; infinite if it does not compile or fit the device."""

        def run_sample(sample: Sample, config: Tile) -> None:
            self._set_config(entry, config)
            sample.run("triton")

        with compile_in_parallel(hide_progress):
            for config in configs:
                self._set_config(entry, config)
                queue_kernels(map(Sample, calls))
        totals = dict.fromkeys(configs, 0.0)
        for call in calls:
            sample, functions = Sample(call), {}
            for config in configs:
                try:
                    run_sample(sample, config)
                    functions[config] = partial(run_sample, sample, config)
                except Exception:
                    torch.get_device_module(self.device).synchronize()  # raises if the device is unusable
                    totals[config] = math.inf
            for config, seconds in zip(
                functions, time_alternately(list(functions.values()), self.device), strict=True
            ):
                totals[config] += self.call_counts[call] * seconds
        return totals
