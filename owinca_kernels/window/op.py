"""Overlapped-window cross-level attention."""

import operator

import torch
from torch import Tensor

from owinca_kernels.backend import KERNEL_BACKENDS
from owinca_kernels.checks import check_maps
from owinca_kernels.dispatch import Op
from owinca_kernels.fused import fuse
from owinca_kernels.precision import autocast, no_autocast
from owinca_kernels.window import cpu_backend, reference, torch_backend
from owinca_kernels.window.checks import check_mask, check_options, checked_stride
from owinca_kernels.window.geometry import Options, axes, smallest_equal_window

MAX_TRITON_HEAD_SIZE = 128
MIN_KERNEL_SCALE = 1e-30


def window_cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads: int,
    window: int,
    partition: str = "overlap",
    reduce: str = "mean",
    stride: int | None = None,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
) -> Tensor:
    """Each query of a fine map attends to the keys of the coarse windows that hold it.

    The maps are two levels of a pyramid: H and W are Hq and Wq divided by a stride S, rounded up or down.
    Query (y, x) lies over key (y // S, x // S), and queries past the coarse map belong to its last cells.

    Args:
        q: Queries, `[B, Hq, Wq, C]`.
        k: Keys, `[B, H, W, C]`.
        v: Values, `[B, H, W, C]`.
        heads: The number of heads, which divides C.
        window: A window's side, an even number of keys.
        partition: "overlap" (windows every half side), "tile" (side by side) or "shifted" (tiles moved by
            half a side).
        reduce: "mean" or "sum", over the windows that hold a query.
        stride: S. By default it is the maps' exact ratio, or else the least power of two that fits both
            axes, or else the nearest whole number that does. State it if the coarse map can be tiny.
        scale: The factor on the scores before the softmax. The default is 1/√(C / heads).
        key_padding_mask: Bool `[B, H, W]`, True at the keys to ignore. A window with no other key is left
            out, and a query with no window gives zeros. An image that is padded at the bottom and right
            gives, on its own area, what it gives alone with the same S.

    Returns:
        `[B, Hq, Wq, C]`, in q's dtype or autocast's.

    Example:
        >>> q = torch.randn(2, 47, 63, 64)  # strides 8 and 32 of a 375 × 500 image
        >>> k, v = torch.randn(2, 2, 12, 16, 64)
        >>> window_cross_attention(q, k, v, heads=4, window=4).shape
        torch.Size([2, 47, 63, 64])
    """
    q, k, v = autocast(q, k, v)
    check_maps("[B, H, W, C]", q=q, k=k, v=v)
    _, height, width, channels = k.shape
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape, {list(k.shape)}; got {list(v.shape)}")
    if q.shape[3] != channels:
        raise ValueError(f"q and k must have one C in [B, H, W, C], got {list(q.shape)} and {list(k.shape)}")
    check_options(channels, heads, window, partition, reduce, stride, scale)
    stride = checked_stride(("q", "k"), q, k, 1, stride)
    if key_padding_mask is not None:
        check_mask(key_padding_mask, "k", k, (height, width))
    selection = OP.select(q, lambda backend: head_limit(backend, channels // heads))
    options = Options(heads, window, partition, reduce == "mean", stride, scale)
    return OP.run(selection, q, k, v, key_padding_mask, options)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, backend: str) -> Tensor:
    if backend in KERNEL_BACKENDS:
        k, options = for_kernels(k, options)
        return _fused(q, k, v, mask, *options, backend)
    # Compiling their slices and pads with symbolic sizes takes minutes; this pins all but the batch.
    heads, window, partition, mean, stride, scale = options
    sizes = (heads, window, stride, *k.shape[1:3], *q.shape[1:])
    heads, window, stride, height, width, *_ = [operator.index(size) for size in sizes]
    window = smallest_equal_window(window, height, width, partition)
    options = Options(heads, window, partition, mean, stride, scale)
    if backend == "torch":
        k, options = for_kernels(k, options)
    with no_autocast(q):
        return OP.get_module(backend).window_attention(q, k, v, mask, options)


def head_limit(backend: str, head_size: int) -> str:
    too_wide = backend == "triton" and head_size > MAX_TRITON_HEAD_SIZE
    return f"a head has more than {MAX_TRITON_HEAD_SIZE} channels" if too_wide else ""


def for_kernels(k: Tensor, options: Options) -> tuple[Tensor, Options]:
    """The same call, with a positive scale and no larger a window than the map needs."""
    heads, window, partition, mean, stride, scale = options
    if scale is not None:
        k, scale = _with_positive_scale(k, float(scale))
    window = smallest_equal_window(window, k.shape[1], k.shape[2], partition)
    return k, Options(heads, window, partition, mean, stride, scale)


def _with_positive_scale(k: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores. Kernels find the largest score, and mask with −∞, before they apply the scale."""
    if scale < 0:
        k, scale = -k, -scale
    return (k * scale, 1.0) if scale < MIN_KERNEL_SCALE else (k, scale)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    heads: int,
    window: int,
    partition: str,
    mean: bool,
    stride: int,
    scale: float | None,
    backend: str,
) -> Tensor:
    return OP.get_module(backend).forward(
        q, k, v, mask, Options(heads, window, partition, mean, stride, scale)
    )


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    heads: int,
    window: int,
    partition: str,
    mean: bool,
    stride: int,
    scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    options = Options(heads, window, partition, mean, stride, scale)
    return OP.get_module(backend).backward(grad, q, k, v, mask, options)


def flops(k: torch.Size, window: int, partition: str, stride: int, **_: object) -> int:
    """Every query against every key of each window that holds it, as in the paper."""
    pairs = [
        sum((stop - start) ** 2 * stride for start, stop in map(along.span, range(along.windows)))
        for along in axes(k[1], k[2], window, partition)
    ]
    return 4 * k[0] * k[3] * pairs[0] * pairs[1]


_fused = fuse("window_cross_attention", _forward, _backward, lambda q, *_: q.new_empty(q.shape), flops=flops)
OP = Op(
    "window_cross_attention",
    _run,
    reference=reference,
    torch=torch_backend,
    cpu=cpu_backend,
    triton="owinca_kernels.window.triton_backend",
)
