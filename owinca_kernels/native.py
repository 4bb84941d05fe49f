"""Calls into the C++ kernels, in the build for the best instruction set that this CPU has."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch  # before the extension, so that both use torch's OpenMP runtime
from torch import Tensor

try:
    _extension: Any = importlib.import_module("owinca_kernels._cpu")
except ImportError as error:
    UNAVAILABLE = (
        f"the C++ kernels are not built ({error}); install GCC or Clang and reinstall owinca-kernels"
    )
    _builds: dict[str, Any] = {}
else:
    UNAVAILABLE = ""
    _builds = _extension.builds()

_active = next(iter(_builds), "")


def instruction_sets() -> list[str]:
    """The builds that this CPU runs, fastest first."""
    return list(_builds)


def get_instruction_set() -> str:
    return _active


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    global _active
    if name not in _builds:
        raise ValueError(f"the instruction set must be one of {instruction_sets()} on this CPU, got {name!r}")
    previous, _active = _active, name
    try:
        yield
    finally:
        _active = previous


def tiles(length: int) -> int:
    """How many tiles the kernels cut a long axis into."""
    return -(-length // _extension.TILE)


def readable(x: Tensor) -> Tensor:
    """x, or a copy, with the unit stride along its last axis that kernels need."""
    x = x.resolve_conj().resolve_neg()
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def call(kernel: str, *arguments: Any) -> None:
    """Runs a kernel from csrc/, from inside a registered op.

    A complex last axis counts as twice as many floats. An input that is not `readable` is copied, and such an
    output is refused.
    """
    getattr(_builds[_active], kernel)(torch.get_num_threads(), *arguments)


def transposed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x.mT as a contiguous tensor of `dtype`."""
    out = x.new_empty(x.mT.shape, dtype=dtype)
    call("transpose", x.flatten(0, -3), out.flatten(0, -3))
    return out
