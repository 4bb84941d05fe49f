"""Changes between planar maps, where each channel is one block of memory, and channels-last ones."""

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.backend import choose
from owinca_kernels.fused import fuse


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def is_channels_last(x: Tensor) -> bool:
    """A map with one channel or one pixel has both layouts, and counts as planar."""
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def empty_map(like: Tensor, channels_last: bool, channels: int | None = None) -> Tensor:
    shape = (like.shape[0], channels or like.shape[1], *like.shape[2:])
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last)
    )


def relayout(x: Tensor, *, channels_last: bool) -> Tensor:
    """x.contiguous() in that layout. On a CPU it is vectorised, and the gradient returns in x's layout."""
    if not torch.compiler.is_compiling() and _swaps(x, channels_last) and choose(x) == "cpu":
        return _fused(x, channels_last, "cpu")
    return x.contiguous(memory_format=memory_format(channels_last))


def _swaps(x: Tensor, channels_last: bool) -> bool:
    has_it = x.is_contiguous(memory_format=memory_format(channels_last))
    return not has_it and x.is_contiguous(memory_format=memory_format(not channels_last))


def relayout_on_cpu(x: Tensor, channels_last: bool) -> Tensor:
    """`relayout` for use inside an op of the cpu backend."""
    if not _swaps(x, channels_last):
        return x.contiguous(memory_format=memory_format(channels_last))
    out = empty_map(x, channels_last)
    source, target = x.flatten(2), out.flatten(2)
    native.call("transpose", *((source, target.mT) if channels_last else (source.mT, target)))
    return out


def _forward(x: Tensor, channels_last: bool, backend: str) -> Tensor:
    out = relayout_on_cpu(x, channels_last)
    return x.clone() if out is x else out  # an op may not return its input


def _backward(grad: Tensor, channels_last: bool, backend: str) -> Tensor:
    return _forward(grad, not channels_last, backend)


_fused = fuse(
    "relayout",
    _forward,
    _backward,
    lambda x, channels_last, _: empty_map(x, channels_last),
    gradients=lambda grad, channels_last, _: empty_map(grad, not channels_last),
    unsaved=("x",),
)
