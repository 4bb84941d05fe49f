"""Compiles Triton kernels for a card that is not there, through the ops' own launchers."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from owinca_kernels import backend, use_backend
from owinca_kernels.gpu import table
from owinca_kernels.gpu.launch import Kernel, forget_plans

# The bytes of shared memory that one program may have.
SHARED_MEMORY = {
    "sm_75": 65536,
    "sm_80": 166912,
    "sm_86": 101376,
    "sm_89": 101376,
    "sm_90": 232448,
    "sm_120": 101376,
    "gfx942": 65536,
}


class Resources(NamedTuple):
    registers: int
    spilled: int  # bytes for each thread
    shared: int
    matrix_instructions: int
    load_bits: int  # the widest load from global memory
    atomics: int


class StandInDriver(NamedTuple):
    architecture: str

    def get_current_target(self) -> GPUTarget:
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture[3:]), 32)
        return GPUTarget("hip", self.architecture, 64)

    def get_current_device(self) -> str:
        return self.architecture  # Triton keeps one kernel cache for each device

    def get_current_stream(self, device: str) -> int:
        return 0


class RealLaunchers(TorchDispatchMode):
    """Gives meta tensors to the project's ops themselves, in place of their shape functions."""

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if op.namespace == "owinca":
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **options or {})
        return op(*arguments, **options or {})


@contextmanager
def launching(launch: Callable[..., None], architecture: str = table.stand_in) -> Iterator[None]:
    """Inside, an op on meta tensors plans for that card, and calls launch(kernel, programs, tile, ...)."""
    forget_plans()
    with (
        mock.patch.object(Kernel, "__call__", launch),
        mock.patch.object(table, "stand_in", architecture),
        mock.patch.object(backend, "_missing", return_value=""),
        use_backend("triton"),
        RealLaunchers(),
    ):
        yield


@contextmanager
def compiling_for(architecture: str) -> Iterator[list[Any]]:
    """Inside, an op on meta tensors compiles its kernels and adds them to the list that this yields."""
    kernels, run = [], JITFunction.run

    def compile_only(function: JITFunction, *arguments: Any, **options: Any) -> None:
        kernels.append(run(function, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(driver, "_active", StandInDriver(architecture)),
        mock.patch.object(JITFunction, "run", compile_only),
        launching(Kernel.__call__, architecture),
    ):
        yield kernels


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def resources(kernel: Any) -> Resources:
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        words = [int(count or 1) for count in re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", code)]
        registers = _number(r"\.vgpr_count:\s+(\d+)", code)
        spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", code)
        bits, matrix, atomics = 32 * max(words, default=0) or 16, code.count("v_mfma"), code.count("_atomic_")
        return Resources(registers, spilled, kernel.metadata.shared, matrix, bits, atomics)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    code = kernel.asm["ptx"]
    loads = [
        int(count or 1) * int(bits) for count, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", code)
    ]
    loads += [
        8 * int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)[,;]", code)
    ]
    matrix = len(re.findall(r"\bmma\.sync|wgmma\.mma_async", code))
    atomics = len(re.findall(r"\b(?:atom|red)\.(?:global|gpu)", code))
    registers, spilled = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
    return Resources(registers, spilled, kernel.metadata.shared, matrix, max(loads, default=0), atomics)
