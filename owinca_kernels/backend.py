"""Which backend runs a call, and why."""

import importlib.util
import os
import shutil
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.private import constant_under_compile, transforming

BACKENDS = ("auto", "reference", "torch", "triton", "cpu")
KERNEL_BACKENDS = ("triton", "cpu")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)

# Process-wide, like torch.backends: checkpointed blocks are recomputed on autograd's own threads.
_requested = "auto"
_open_blocks: dict[object, str] = {}  # the latest wins, in whatever order threads leave them
_blocks_lock = threading.Lock()
_warned: set[str] = set()

# An op's Triton backend is imported at its first call, so that nothing else needs Triton.
load = cache(importlib.import_module)


class BackendError(RuntimeError):
    """The backend that `use_backend` forced cannot take a call."""


class Choice(NamedTuple):
    backend: str
    reason: str  # empty only if "auto" selected the device's kernels


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every op in the process on one backend, while the block lasts.

    Args:
        name: "cpu", "triton", "torch", "reference", or "auto", which picks for each call.

    Raises:
        BackendError: From a call inside the block that this backend cannot take. It gives the reason.

    Example:
        >>> with use_backend("reference"):
        ...     out = fft_attention(torch.randn(1, 8, 5, 7), torch.ones(2))
    """
    global _requested
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    with _blocks_lock:
        _requested = _open_blocks[block := object()] = name
    try:
        yield
    finally:
        with _blocks_lock:
            del _open_blocks[block]
            _requested = next(reversed(_open_blocks.values()), "auto")


@constant_under_compile
def exporting() -> bool:
    """Evaluated outside the trace, where torch 2.11 answers True for torch.compile too."""
    return torch.compiler.is_exporting()


@constant_under_compile
def _missing(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """What this installation or card lacks for a kernel backend; empty if nothing."""
    if backend == "cpu":
        return native.UNAVAILABLE if device.type == "cpu" else f"the tensors are on {device}, not the CPU"
    if device.type == "cuda":
        return _missing_on_gpu(device, dtype)
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return "" if interpreted else f"the tensors are on {device}, not a GPU"


@cache
def _missing_on_gpu(device: torch.device, dtype: torch.dtype) -> str:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # Triton builds a small C module before its first launch.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is installed"
    headers = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    if not any(Path(folder, "Python.h").exists() for folder in headers):
        return "Triton needs Python's headers, and Python.h is not installed"
    if torch.version.hip is None:
        capability = torch.cuda.get_device_capability(device)
        if capability < (7, 5):
            return f"the card is sm_{capability[0]}{capability[1]}, and the kernels need sm_75 or later"
        if dtype == torch.bfloat16 and capability < (8, 0):
            return "the card has no bfloat16"
    return ""


@constant_under_compile
def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def select_backend(x: Tensor, limit: Callable[[str], str] | None = None) -> Choice:
    """The backend for a call on `x`. `limit(backend)` is the op's own reason to reject it, or empty."""
    requested, device = _requested, x.device
    if requested == "reference":
        return Choice(requested, "requested")
    if transforming():
        if requested == "auto":
            return Choice("reference", "only it serves torch.func and forward-mode derivatives")
        raise BackendError(
            f"the {requested} backend cannot run under torch.func or forward-mode differentiation; "
            'use the backend "auto" or "reference"'
        )
    if requested == "torch":
        return Choice(requested, "requested")
    forced, backend = requested != "auto", requested
    if not forced:
        backend = "cpu" if x.is_cpu else "triton" if x.is_cuda else ""
        if not backend or exporting():
            return Choice("torch", "the kernels serve neither this device nor export")
    if x.dtype not in KERNEL_DTYPES:
        refusal = f"the kernels take float32, bfloat16 and float16, not {x.dtype}"
    else:
        refusal = _missing(backend, device, x.dtype) or (limit(backend) if limit is not None else "")
        if refusal and not forced:
            warn_once(f"owinca_kernels is using its slower torch backend: {refusal}")
    if not refusal:
        return Choice(backend, "requested" if forced else "")
    if forced:
        raise BackendError(f"the {backend} backend cannot run this call: {refusal}")
    return Choice("torch", refusal)


def choose(x: Tensor) -> str:
    """The backend for layout and fusion decisions, which belong to no single op."""
    return select_backend(x).backend
