"""Unfold, attend and fold, as in the paper."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.window.coverage import own_windows
from owinca_kernels.window.geometry import Axis, Options, axes

Attend = Callable[..., Tensor]


def attention_weights(
    q: Tensor, k: Tensor, heads: int, present: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """[windows, queries, C] and [windows, keys, C] -> [windows, heads, queries, keys]."""
    q, k = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if present is not None:
        scores = scores.masked_fill(~present[:, None, None], -torch.inf)
    return scores.softmax(-1)


def attend(q: Tensor, k: Tensor, v: Tensor, present: Tensor | None, options: Options) -> Tensor:
    values = v.unflatten(2, (options.heads, -1)).transpose(1, 2)
    weights = attention_weights(q, k, options.heads, present, options.scale)
    return (weights @ values).transpose(1, 2).flatten(2)


def _held(down: Axis, across: Axis, stride: int, mask: Tensor) -> Tensor:
    """[B·windows, queries, 1]: which queries of its square, grown by stride − 1, each window holds."""
    side = 2 * down.cell * stride
    inside = torch.arange(side + stride - 1, device=mask.device) < side

    def along(a: Axis, own: Tensor) -> Tensor:
        index, last = torch.arange(a.windows, device=mask.device)[:, None], own[:, None, None] - 1
        return (index == last) | ((index < last) & inside)

    own = own_windows(mask, down, across)
    rows, columns = along(down, own[:, 0]), along(across, own[:, 1])
    return (rows[:, :, None, :, None] & columns[:, None, :, None, :]).flatten(3).flatten(0, 2)[..., None]


def over_windows(
    function: Attend, fine: Tensor, coarse: list[Tensor], mask: Tensor | None, options: Options
) -> Tensor:
    """Folds function(fine windows, *coarse windows, present). Maps are [B, C, H, W].

    Windows are [B·windows, pixels, C]. `present` marks the keys to attend to, or is None if that is all.
    """
    batch, _, height, width = coarse[0].shape
    window, stride = options.window, options.stride
    down, across = axes(height, width, window, options.partition)
    rows, columns = fine.shape[2:]
    if mask is None and (rows > down.end() * stride or columns > across.end() * stride):
        mask = fine.new_zeros(batch, height, width, dtype=torch.bool)
    # Any window may then be an image's last, so all are unfolded with room for the queries left over.
    extra = 0 if mask is None else stride - 1
    before, step = -down.start(0), down.step * down.cell

    def unfold(x: Tensor, unit: int = 1, extra: int = 0) -> Tensor:
        bottom, right = down.end() * unit + extra - x.shape[2], across.end() * unit + extra - x.shape[3]
        padding = (before * unit, right, before * unit, bottom)
        pixels = F.unfold(F.pad(x, padding) if any(padding) else x, window * unit + extra, stride=step * unit)
        return pixels.unflatten(1, (x.shape[1], -1)).permute(0, 3, 2, 1).flatten(0, 1)

    def fold(windows: Tensor, batch: int) -> Tensor:
        pixels = windows.unflatten(0, (batch, down.windows * across.windows)).permute(0, 3, 2, 1)
        size = ((before + down.end()) * stride + extra, (before + across.end()) * stride + extra)
        folded = F.fold(pixels.flatten(1, 2), size, window * stride + extra, stride=step * stride)
        return folded[..., before * stride :, before * stride :][..., :rows, :columns]

    queries = unfold(fine, stride, extra)
    if mask is None:
        overhangs = before > 0 or down.end() > height or across.end() > width
        present = unfold(fine.new_ones(batch, 1, height, width))[..., 0] > 0 if overhangs else None
        out = fold(function(queries, *(unfold(x) for x in coarse), present), batch)
        return out / fold(unfold(fine.new_ones(1, 1, rows, columns), stride), 1) if options.mean else out
    present = unfold((~mask[:, None]).to(fine.dtype))[..., 0] > 0
    empty = ~present.any(1, keepdim=True)
    held = _held(down, across, stride, mask) & ~empty[..., None]
    keys = [unfold(x.masked_fill(mask[:, None], 0)) for x in coarse]
    # An empty window attends to its zeroed keys, which keeps it finite, and is then dropped.
    out = fold(function(queries.masked_fill(~held, 0), *keys, present | empty).masked_fill(~held, 0), batch)
    return out / fold(held.to(out.dtype), batch).clamp(min=1) if options.mean else out


def window_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    q, k, v = (x.permute(0, 3, 1, 2) for x in (q, k, v))
    out = over_windows(lambda q, k, v, present: attend(q, k, v, present, options), q, [k, v], mask, options)
    return out.permute(0, 2, 3, 1)
