"""Compiles every Triton kernel for every supported card, and checks what each needs. It needs no GPU."""

import argparse
import importlib
import itertools
import os
import pkgutil
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

os.environ.pop("TRITON_INTERPRET", None)

import checkout  # noqa: F401
import torch
import triton
from offline_compiler import SHARED_MEMORY, Resources, compiling_for, resources

import owinca_kernels
from owinca_kernels import BackendError, cases
from owinca_kernels.cases import Case, channel_ops, pyramid, window
from owinca_kernels.gpu.launch import Kernel

PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,  # with torch's matmul precision lowered
}
# FSEL's smaller maps have rows that wide loads do not fit, and so kernels of their own.
ODD_ROWS = [*channel_ops(10, 8, 16, 13, 13, hidden=8), *cases.layer_ops(10, 128, 13, 13)]
# Half-precision transforms are compiled for the map's size, and FSEL has two more.
OTHER_LEVELS = [case for side in (26, 52) for case in cases.transforms(10, 128, side, side, hidden=8)]
# A side of 128 takes several steps, 127 the narrowest loads, and 129 the FFTs.
TRANSFORM_LIMITS = [
    case
    for size in ((128, 128), (127, 127), (128, 3), (129, 129))
    for case in cases.transforms(1, 16, *size, hidden=8)
]
# The papers' levels on maps that are no multiples of each other, without and with a mask.
PYRAMID = [
    pyramid(2, 25, 42, 128, fine=fine, masked=masked, heads=8, window=side)
    for masked in (False, True)
    for fine, side in (((200, 334), 8), ((100, 167), 4), ((50, 83), 2))
]
# With the papers' shapes, these reach every entry of the launch table at its largest.
LARGEST = [
    window(1, 32, 32, 128, scale=4, heads=1, window=16),
    window(1, 32, 32, 128, scale=8, heads=1, window=4),
    pyramid(1, 32, 32, 128, fine=(131, 125), masked=True, heads=1, window=16),
    *channel_ops(1, 1, 64, 64, 64, hidden=64),
    cases.layer_norm(1, 512, 64, 64),
    cases.batch_norm(1, 512, 64, 64, last=(True, False), training=False),
    cases.loss(10, 416, 416, outputs=5, void=True),
]
MIDDLE = [
    cases.block(1, 64, 16, 16, scale=4, heads=4, window=4),
    cases.block(1, 32, 16, 16, scale=4, heads=2, window=4),
    *(window(1, 32, 32, size, scale=4, heads=1, window=16) for size in (32, 64)),
    *(window(1, 32, 32, size, scale=8, heads=1, window=4) for size in (32, 64)),
    *channel_ops(1, 1, 32, 64, 64, hidden=16)[:4],
]
EDGES = [
    window(1, 1, 1, 1, scale=1, heads=1, window=2),
    window(1, 7, 5, 72, scale=3, heads=6, window=6, partition="shifted", reduce="sum"),
    pyramid(1, 1, 1, 1, fine=(1, 1), masked=True, heads=1, window=2),
    pyramid(1, 7, 5, 72, fine=(23, 13), masked=True, heads=6, window=6, partition="shifted", reduce="sum"),
    *channel_ops(2, 1, 1, 1, 1, hidden=1),
    *cases.layer_ops(2, 2, 1, 1),
    cases.reverse(1, 1, 1, 1, priors=1),
    cases.batch_norm(64, 2, 7, 7, last=(False, True)),
    cases.block(1, 1, 1, 1, scale=1, heads=1, window=2),
    cases.upsample(1, 1, 1, 1, sizes=((1, 1),)),
    cases.loss(1, 1, 1, outputs=1),
]
# Lengths and program counts past 2³¹ make some scalars 64-bit.
HUGE = [
    cases.block(2**21, 16, 32, 32, scale=2, heads=1, window=2),
    cases.upsample(2**26, 8, 64, 64, sizes=((32, 32),)),
    cases.loss(2, 2**16, 2**16 + 1, outputs=2),
    window(2**21, 32, 32, 1, scale=2, heads=1, window=2),
    pyramid(2**21, 32, 32, 1, fine=(65, 63), masked=True, heads=1, window=2),
    *channel_ops(1, 1, 2, 2**16, 2**16, hidden=1),
]


class Job(NamedTuple):
    architecture: str
    precision: str
    case: Case


class Row(NamedTuple):
    kernel: str
    key: str  # equal for two launches that share one compiled kernel
    resources: Resources | None
    faults: list[str]


def _jobs(cards: Iterable[str], precisions: Iterable[str], found: Iterable[Case]) -> list[Job]:
    return [
        Job(card, precision, case)
        for card, precision, case in itertools.product(cards, precisions, found)
        if (card, precision) != ("sm_75", "bfloat16")
        and (PRECISIONS[precision] == torch.float32 or not case.is_complex)
    ]


def all_jobs() -> list[Job]:
    """The two half types take the same room, so past the papers' shapes float16 stands for both."""
    return [
        *_jobs(SHARED_MEMORY, ["float32", "bfloat16", "float16"], cases.PAPERS),
        *_jobs(SHARED_MEMORY, ["float32", "float16"], PYRAMID + LARGEST),
        *_jobs(["sm_80", "sm_90", "sm_120"], ["tf32"], cases.PAPERS),
        *_jobs(["sm_86"], ["tf32"], LARGEST),
        *_jobs(["sm_80", "sm_86", "sm_90", "sm_120"], ["float32", "bfloat16"], ODD_ROWS),
        *_jobs(["sm_80", "sm_86", "sm_90", "sm_120"], ["bfloat16"], OTHER_LEVELS),
        *_jobs(["sm_86", "sm_90"], ["bfloat16"], TRANSFORM_LIMITS),
        *_jobs(["sm_75", "sm_86", "gfx942"], ["float32", "float16"], MIDDLE),
        *_jobs(["sm_75", "sm_90", "gfx942"], ["float32"], EDGES),
        *_jobs(["sm_90"], ["bfloat16"], EDGES + HUGE),
    ]


def quick_jobs() -> list[Job]:
    """Every kernel for sm_90, and the window kernels for the two cards that differ most from it."""
    jobs = [Job("sm_90", "float32" if case.is_complex else "bfloat16", case) for case in cases.PAPERS]
    # In half precision, maps of the papers' size take no FFT.
    jobs += [Job("sm_90", "float32", case) for case in cases.transforms(10, 128, 104, 104, hidden=8)[:2]]
    return [*jobs, Job("sm_75", "float16", EDGES[0]), Job("gfx942", "bfloat16", cases.LEVELS[1])]


def all_kernels() -> set[str]:
    """Every kernel in the package. One that no case launches fails the report."""
    found = pkgutil.walk_packages(owinca_kernels.__path__, "owinca_kernels.")
    modules = [importlib.import_module(module.name) for module in found]
    return {x.function.__name__ for module in modules for x in vars(module).values() if isinstance(x, Kernel)}


def faults(job: Job, kernel: str, used: Resources) -> list[str]:
    modern = job.architecture.startswith("sm_") and job.architecture != "sm_75"
    half = PRECISIONS[job.precision] != torch.float32
    multiplies = job.case in cases.LEVELS[:2] and kernel != "window_fold"
    multiplies |= kernel in ("spectral_plane", "fft_shift_rows")
    checks = {
        "too much shared memory": used.shared > SHARED_MEMORY[job.architecture],
        "atomics": used.atomics > 0,
        "spills": modern
        and job.case in cases.PAPERS + ODD_ROWS + OTHER_LEVELS + PYRAMID
        and used.spilled > 0,
        "no tensor cores": modern and half and multiplies and not used.matrix_instructions,
    }
    return [fault for fault, found in checks.items() if found]


def compile_job(job: Job) -> list[Row]:
    torch.set_float32_matmul_precision("high" if job.precision == "tf32" else "highest")
    try:
        with compiling_for(job.architecture) as kernels:
            cases.differentiate(*job.case.make("meta", PRECISIONS[job.precision]), torch.empty_like)
    except Exception as error:  # report every failure, not only the first
        if (
            isinstance(error, BackendError) and job.architecture == "sm_75"
        ):  # its shared memory is the smallest
            return [Row(f"takes the torch backend:{str(error).partition(':')[2]}", "", None, [])]
        cause: BaseException = error
        while isinstance(cause.__cause__, triton.CompilationError):
            cause = cause.__cause__
        return [Row("", "", None, [f"{type(cause).__name__}: {cause}"])]
    used = [resources(kernel) for kernel in kernels]
    return [Row(k.name, k.hash, r, faults(job, k.name, r)) for k, r in zip(kernels, used, strict=True)]


JOBS: list[Job] = []  # cases hold closures, so forked workers get them by index


def _compile_index(index: int) -> list[Row]:
    return compile_job(JOBS[index])


def _print(row: Row) -> None:
    numbers = ""
    if row.resources:
        registers, spilled, shared, matrix, bits, _ = row.resources
        numbers = f"{registers:9} {spilled:7} {shared:7} {matrix:12} {bits:9}"
    print(f"  {row.kernel:26}{numbers}{''.join(f'  FAILED: {fault}' for fault in row.faults)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the subset that CI runs")
    parser.add_argument("--arch", nargs="+", choices=list(SHARED_MEMORY), default=list(SHARED_MEMORY))
    parser.add_argument("--precision", nargs="+", choices=list(PRECISIONS), default=list(PRECISIONS))
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose name has one of these"
    )
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes")
    options = parser.parse_args()
    JOBS[:] = [
        job
        for job in (quick_jobs() if options.quick else all_jobs())
        if job.architecture in options.arch
        and job.precision in options.precision
        and any(text in job.case.name for text in options.only)
    ]
    if not JOBS:
        parser.error("no case matches")

    unlaunched, compiled, failures = all_kernels(), set(), 0
    print(f"  {'kernel':26}registers spilled  shared tensor-cores load-bits")
    with ProcessPoolExecutor(options.jobs, get_context("fork")) as pool:
        for job, rows in zip(JOBS, pool.map(_compile_index, range(len(JOBS))), strict=True):
            print(f"{job.architecture} {job.precision} {job.case.name}")
            for row in rows:
                _print(row)
                failures += bool(row.faults)
            unlaunched -= {row.kernel for row in rows}
            compiled |= {row.key for row in rows if row.resources}
    if unlaunched and options.only == [""]:
        failures += len(unlaunched)
        print(f"FAILED: no case in owinca_kernels/cases.py launches {', '.join(sorted(unlaunched))}")
    cards = len({job.architecture for job in JOBS})
    print(
        f"Triton {triton.__version__}: {len(compiled)} kernels for {cards} architectures, {failures} failures"
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
