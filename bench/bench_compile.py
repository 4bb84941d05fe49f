"""Measures the Triton compilation in each model's first run on a GPU. It needs no GPU.

A first run is a bfloat16 training step and a float32 validation batch, with ResNet-50 at the paper's size and
an empty Triton cache. CPU seconds include the ptxas child processes.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import checkout  # noqa: F401
import triton
from count_traffic import BATCHES, Traffic, run_model
from offline_compiler import SHARED_MEMORY, compiling_for

from owinca_kernels.tuning.compilation import compile_in_parallel
from owinca_kernels.tuning.progress import hide_progress

VALIDATION_BATCH_SIZE = 8


class Variant(NamedTuple):
    kernel: str
    training: bool  # whether the training step, and not validation, launches it first
    cpu_seconds: float
    specialization: str


def get_cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def describe_specialization(source: Any) -> str:
    """The pointers' dtypes, and the compile-time constants."""
    dtypes = [dtype[1:] for dtype in source.signature.values() if dtype.startswith("*")]
    constants = [f"{source.fn.arg_names[path[0]]}={value!r}" for path, value in source.constants.items()]
    return " ".join([",".join(dtypes), *constants])


@contextmanager
def use_empty_cache(architecture: str) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache_directory),
        compiling_for(architecture),
    ):
        yield


def run_pass(name: str, training: bool) -> None:
    work, batch_size = ("whole step", BATCHES[name]) if training else ("inference", VALIDATION_BATCH_SIZE)
    run_model(name, work, batch_size, half=training, literal=False, traffic=Traffic())


def time_parallel_compilation(name: str, architecture: str) -> float:
    """The elapsed seconds on all cores, as `autotune` compiles. It includes tracing the model."""
    start = time.perf_counter()
    with use_empty_cache(architecture), compile_in_parallel(hide_progress):
        for training in (True, False):
            run_pass(name, training)
    return time.perf_counter() - start


def measure_first_run(name: str, architecture: str, count_only: bool) -> list[Variant]:
    """Needs a process of its own, because Triton also caches kernels in memory."""
    variants, compile_kernel = [], triton.compiler.compile

    def record_variant(source: Any, **options: Any) -> Any:
        start = get_cpu_seconds()
        kernel = source if count_only else compile_kernel(source, **options)
        variants.append(
            Variant(source.name, training, get_cpu_seconds() - start, describe_specialization(source))
        )
        return kernel

    with use_empty_cache(architecture), mock.patch.object(triton.compiler, "compile", record_variant):
        for training in (True, False):
            run_pass(name, training)
    return variants


def sum_cpu_seconds(variants: list[Variant]) -> float:
    return sum(variant.cpu_seconds for variant in variants)


def format_row(label: str, variants: list[Variant]) -> str:
    training_count = sum(variant.training for variant in variants)
    return f"{label:30}{training_count:9}{len(variants) - training_count:12}{sum_cpu_seconds(variants):13.1f}"


def print_report(name: str, variants: list[Variant], list_variants: bool) -> None:
    by_kernel: dict[str, list[Variant]] = {}
    for variant in variants:
        by_kernel.setdefault(variant.kernel, []).append(variant)
    print(format_row(name, variants))
    for group in sorted(by_kernel.values(), key=sum_cpu_seconds, reverse=True):
        print(format_row(f"  {group[0].kernel}", group))
        for variant in group if list_variants else ():
            print(f"    {variant.cpu_seconds:5.2f} {variant.specialization}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--arch", choices=list(SHARED_MEMORY), default="sm_90")
    parser.add_argument("--count-only", action="store_true", help="count the variants without compiling them")
    parser.add_argument("--by-variant", action="store_true", help="list each variant's dtypes and constants")
    parser.add_argument("--parallel", action="store_true", help="only time the compilation on all cores")
    options = parser.parse_args()
    if options.parallel:
        for name in options.models:
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                seconds = pool.submit(time_parallel_compilation, name, options.arch).result()
            print(f"{name}: {seconds:.1f} s on {len(os.sched_getaffinity(0))} cores")
        return
    print(f"{'Variants for ' + options.arch:30}{'training':>9}{'validation':>12}{'CPU seconds':>13}")
    for name in options.models:
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            variants = pool.submit(measure_first_run, name, options.arch, options.count_only).result()
        print_report(name, variants, options.by_variant)


if __name__ == "__main__":
    main()
