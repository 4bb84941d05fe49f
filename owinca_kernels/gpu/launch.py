"""The one way in which Triton kernels are launched."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.table import Tile, architecture
from owinca_kernels.private import current_gpu, matmul_precision

# Grids have one axis. ROCm counts its threads in 32 bits, which is a tighter limit than CUDA's.
MAX_PROGRAMS = 2**22
# Warps to aim for when a long axis is split: about 32 for each multiprocessor of an H100.
FULL_DEVICE = 4096
# One program adds the partial sums in order, so they stay few.
MAX_SPLITS = 64
MAX_PLANS = 4096

_plans: dict[tuple[Any, ...], Any] = {}
_queued_kernels: ContextVar["set[Kernel] | None"] = ContextVar("queued_kernels", default=None)


def planned[Plan](function: Callable[..., Plan]) -> Callable[..., Plan]:
    """Remembers a plan that depends only on its tensors' shapes, dtypes and devices, and on plain values."""

    @wraps(function)
    def plan(*arguments: Any) -> Plan:
        described = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]
        key = (function, table.stand_in, matmul_precision(), *described)
        if (found := _plans.get(key)) is None:
            if len(_plans) >= MAX_PLANS:
                forget_plans()
            found = _plans[key] = function(*arguments)
        return found

    return plan


def forget_plans() -> None:
    """Needed after a change to the launch table."""
    _plans.clear()


@cache
class _Constants:
    """A layout with each field as a constexpr, which is what the compiler expects of an attribute."""

    def __init__(self, layout: object) -> None:
        self._text = repr(layout)
        vars(self).update({name: tl.constexpr(value) for name, value in vars(layout).items()})

    def __repr__(self) -> str:
        return self._text  # Triton's cache key


class Kernel:
    """Decorates a kernel whose first parameters are `start`, the index of program 0, and a pointer.

    Parameters annotated `tensor` are run-time scalars. Triton does not specialise on their values, so a new
    batch size or resolution reuses the compiled kernel. The last argument may be a layout: a frozen
    dataclass of compile-time constants.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        scalars = [name for name, kind in inspect.get_annotations(function).items() if kind is tl.tensor]
        self.function = triton.jit(function, do_not_specialize=scalars)
        self._compiled = isinstance(self.function, triton.JITFunction)

    def __call__(self, programs: int, tile: Tile, *arguments: Any) -> None:
        index = arguments[0].get_device()
        if index >= 0 and index != current_gpu():
            with torch.cuda.device(index):  # Triton launches on the current device's current stream
                return self(programs, tile, *arguments)
        if self._compiled and hasattr(arguments[-1], "__dataclass_fields__"):
            arguments = (*arguments[:-1], _Constants(arguments[-1]))
        options = _options(tile, index, table.stand_in)
        if (queued_kernels := _queued_kernels.get()) is not None:
            if self._compiled:
                queued_kernels.add(self)
                self.function.run(0, *arguments, grid=(1,), warmup=True, **options)
            return None
        for start in range(0, programs, MAX_PROGRAMS):
            grid = (min(programs - start, MAX_PROGRAMS),)
            self.function.run(start, *arguments, grid=grid, warmup=False, **options)


@contextmanager
def compile_only(executor: Executor) -> Iterator[None]:
    """Inside, this thread's kernels are compiled on `executor` and not launched. Outputs are undefined."""
    kernels: set[Kernel] = set()
    token = _queued_kernels.set(kernels)
    try:
        with triton.AsyncCompileMode(executor, ignore_errors=True):
            yield
    finally:
        _queued_kernels.reset(token)
        # Triton 3.6 keeps the future of a failed or cancelled compilation, and would never compile it again.
        for kernel in kernels:
            for variants, *_ in kernel.function.device_caches.values():
                for key in [
                    key for key, variant in variants.items() if isinstance(variant, triton.FutureKernel)
                ]:
                    del variants[key]


@cache
def _options(tile: Tile, gpu: int, stand_in: str) -> dict[str, int]:
    card = architecture(torch.device("cuda", gpu)) if gpu >= 0 else stand_in
    capped = {"maxnreg": tile.registers} if tile.registers and card.startswith("sm_") else {}
    # Triton 3.9 warns unless it is told whether to fuse products with additions.
    # Its overflow checks only run in debug mode, but take 5% of the compile time in any mode.
    return {
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,
        **capped,
    }


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(size: int) -> int:
    """The tile side for `size`: a power of two, and at least the 16 that a matrix unit needs."""
    return max(16, 1 << (size - 1).bit_length())


def split_count(programs: int, tile: Tile, blocks: int) -> int:
    """How many ways each of `programs` shares out its blocks."""
    most = min(ceil_div(FULL_DEVICE, max(programs, 1) * tile.warps), MAX_SPLITS)
    return ceil_div(blocks, ceil_div(blocks, most))


def dense(x: Tensor) -> Tensor:
    """x as kernels address it: contiguous, 16-byte aligned, and complex numbers as pairs of floats."""
    if x.data_ptr() % 16 or not x.is_contiguous() or x.is_neg():
        x = x.new_empty(x.shape).copy_(x)
    return torch.view_as_real(x.resolve_conj()) if x.dtype is torch.complex64 else x


def is_pixel_rows(x: Tensor) -> bool:
    """Whether a map is an aligned slice of a channels-last one's channels, as a cat's gradient is."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    wide = channels <= pitch <= 2 * channels and channels % 8 == pitch % 8 == x.data_ptr() % 16 == 0
    return wide and x.stride()[:3] == (height * width * pitch, 1, width * pitch) and not x.is_neg()


def pixel_rows(x: Tensor) -> Tensor:
    """[B, C, H, W] as [B·H·W, C], with a copy only if it must. The rows may have gaps between them."""
    rows = x.permute(0, 2, 3, 1)
    return (rows if is_pixel_rows(x) else dense(rows)).view(-1, x.shape[1])


def empty(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of x's shape, by the call that takes the host the least time."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def fresh(x: Tensor) -> Tensor:
    """`dense`, for a tensor that a launcher has allocated, and so needs no checks."""
    return torch.view_as_real(x) if x.dtype is torch.complex64 else x


def alignment(length: int, itemsize: int) -> int:
    """The elements in a 16-byte load if rows of this length allow one, or else 1."""
    return 16 // itemsize if length * itemsize % 16 == 0 else 1


def precision(device: torch.device, dtype: torch.dtype) -> str:
    """How to multiply float32 tiles that stem from `dtype`. TF32 holds either half type exactly."""
    card = architecture(device)
    if card == "sm_75" or not card.startswith("sm_"):
        return "ieee"
    return "tf32" if dtype.itemsize == 2 or matmul_precision() == "tf32" else "tf32x3"
