"""Compiles the Triton kernels of several calls on all cores, before any is launched."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import Any

from owinca_kernels.backend import load
from owinca_kernels.tuning.progress import Progress
from owinca_kernels.tuning.recording import Call
from owinca_kernels.tuning.samples import Sample


class _TrackingExecutor(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(len(os.sched_getaffinity(0)))
        self.futures: list[Future[Any]] = []

    def submit(self, *arguments: Any, **options: Any) -> Future[Any]:
        self.futures.append(future := super().submit(*arguments, **options))
        return future


@contextmanager
def compile_in_parallel(progress: Progress) -> Iterator[None]:
    """Inside, this thread's launches only queue their kernels. The block's end waits for all of them."""
    with _TrackingExecutor() as executor, load("owinca_kernels.gpu.launch").compile_only(executor):
        try:
            yield
            with progress(len(executor.futures), "Compiling kernels") as advance:
                for _ in as_completed(executor.futures):
                    advance()
        except BaseException:  # Ctrl-C must not wait for the queue
            for future in executor.futures:
                future.cancel()
            raise


def queue_kernels(samples: Iterable[Sample]) -> None:
    """Run each sample under `compile_in_parallel`. An error recurs, and is reported, at the real launch."""
    for sample in samples:
        with suppress(Exception):
            sample.run("triton")


def compile_calls(calls: Iterable[Call], progress: Progress) -> None:
    if triton_calls := [call for call in calls if call.selection.backend == "triton"]:
        with compile_in_parallel(progress):
            queue_kernels(map(Sample, triton_calls))
