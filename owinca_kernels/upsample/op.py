"""A map plus coarser ones, resized to it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from owinca_kernels.backend import KERNEL_BACKENDS
from owinca_kernels.checks import check_maps
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.layout import relayout, relayout_on_cpu
from owinca_kernels.precision import no_autocast
from owinca_kernels.upsample import cpu_backend, reference

MAPS = 3  # that one pass adds


def upsample_add(x: Tensor, *maps: Tensor) -> Tensor:
    """Adds each of `maps` to `x`, after resizing it bilinearly with `align_corners=False`.

    The kernels take three maps in one pass and store no resized copy. Their backward pass is deterministic.

    Args:
        x: `[B, C, H, W]`. Channels-last saves a copy, here and in `maps`.
        maps: One or more `[B, C, h, w]` of x's dtype, each with any size of its own.

    Returns:
        `[B, C, H, W]`, in x's dtype, under autocast too.

    Example:
        >>> fine, middle, coarse = (torch.randn(2, 64, side, side) for side in (47, 24, 12))
        >>> upsample_add(fine, middle, coarse).shape
        torch.Size([2, 64, 47, 47])
    """
    if not maps:
        raise ValueError("upsample_add needs at least one map to add to x")
    named = {f"maps[{index}]": other for index, other in enumerate(maps)}
    check_maps("[B, C, H, W]", x=x, **named)
    for name, other in named.items():
        if other.shape[:2] != x.shape[:2]:
            raise ValueError(f"{name} must have x's B and C, {list(x.shape[:2])}; got {list(other.shape)}")
    return OP.run(OP.select(x), x, maps)


def _run(x: Tensor, maps: tuple[Tensor, ...], backend: str) -> Tensor:
    if backend not in KERNEL_BACKENDS:
        with no_autocast(x):
            return reference.upsample_add(x, maps)
    for first in range(0, len(maps), MAPS):
        group = [relayout(other, channels_last=True) for other in maps[first : first + MAPS]]
        sizes = [side for other in group for side in other.shape[2:]]
        absent = [None] * (MAPS - len(group))
        x = _fused(*group, *absent, relayout(x, channels_last=True), sizes, backend)
    return x


def _empty(like: Tensor, size: Sequence[int]) -> Tensor:
    shape = (*like.shape[:2], *size)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _output(first: Tensor, second: Tensor | None, third: Tensor | None, x: Tensor, *_: object) -> Tensor:
    return _empty(x, x.shape[2:])


def _gradients(grad: Tensor, sizes: list[int], backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """An absent map's is empty."""
    sizes = [*sizes, 0, 0, 0, 0]
    return _empty(grad, sizes[:2]), _empty(grad, sizes[2:4]), _empty(grad, sizes[4:6])


def _forward(
    first: Tensor, second: Tensor | None, third: Tensor | None, x: Tensor, sizes: list[int], backend: str
) -> Tensor:
    out = _output(first, second, third, x)
    maps = [None if other is None else _pixels(other) for other in (first, second, third)]
    OP.get_module(backend).forward(maps, _pixels(x), _pixels(out))
    return out


def _backward(grad: Tensor, sizes: list[int], backend: str) -> tuple[Tensor, Tensor, Tensor]:
    grads = _gradients(grad, sizes, backend)
    source = (
        _pixels(relayout_on_cpu(grad, channels_last=True)) if backend == "cpu" else _pixels(grad).contiguous()
    )
    for out in grads[: len(sizes) // 2]:
        OP.get_module(backend).backward(source, _pixels(out))
    return grads


_fused = fuse(
    "upsample_add",
    _forward,
    _backward,
    _output,
    gradients=_gradients,
    unsaved=("first", "second", "third"),
    added="x",
)
OP = Op(
    "upsample_add",
    _run,
    reference=reference,
    torch=reference,
    cpu=cpu_backend,
    triton="owinca_kernels.upsample.triton_backend",
)
