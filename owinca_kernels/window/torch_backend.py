"""Overlapped windows as up to four grids of disjoint windows, with one SDPA call for each grid.

An image's last window holds a few queries past its square. The grids serve those in the next window's place,
which borrows the last one's keys.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.backend import exporting
from owinca_kernels.window.coverage import own_windows, window_counts
from owinca_kernels.window.geometry import Axis, Options, axes


class Run(NamedTuple):
    """Places for windows that lie end to end along an axis. The outer ones can overhang the map."""

    axis: Axis
    first: int
    windows: int

    def extent(self, unit: int) -> tuple[int, int]:
        """Its first position and the one after its last, on a map with `unit` of them for each key."""
        start = self.axis.start(self.first)
        return start * unit, (start + self.windows * 2 * self.axis.cell) * unit


class Lender(NamedTuple):
    """What places borrow keys from."""

    maps: list[Tensor]  # k, v and their presence: zeros where masked, and out to the ends of the windows
    own: Tensor  # as in coverage.own_windows


def _runs(a: Axis, spare_place: bool) -> list[Run]:
    every, places = 2 // a.step, a.windows + (1 if spare_place else 0)
    return [Run(a, first, (places - first + every - 1) // every) for first in range(min(every, places))]


def _overhang(x: Tensor, rows: Run, columns: Run, unit: int) -> list[int]:
    """How far a grid passes x's left, right, top and bottom."""
    (top, bottom), (left, right) = rows.extent(unit), columns.extent(unit)
    return [max(gap, 0) for gap in (-left, right - x.shape[2], -top, bottom - x.shape[1])]


def _pad(x: Tensor, sides: list[int]) -> Tensor:
    return F.pad(x, [0, 0, *sides]) if any(sides) else x


def _cut(x: Tensor, rows: Run, columns: Run, unit: int = 1) -> Tensor:
    """The part of x under a grid, with zeros where the grid overhangs it."""
    (top, bottom), (left, right) = rows.extent(unit), columns.extent(unit)
    return _pad(x[:, max(top, 0) : bottom, max(left, 0) : right], _overhang(x, rows, columns, unit))


def _attend_grid(
    q: Tensor, k: Tensor, v: Tensor, present: Tensor | None, down: int, across: int, options: Options
) -> Tensor:
    """Attention on maps that are cut to the grid. Keys that are not `present` must be zeros."""
    batch, height, width, channels = q.shape

    def split(x: Tensor, heads: int) -> Tensor:
        side, head_size = x.shape[1] // down, x.shape[3] // heads
        x = x.reshape(batch, down, side, across, side, heads, head_size).transpose(2, 3)
        return x.reshape(batch * down * across, side * side, heads, head_size).transpose(1, 2)

    if present is not None:
        present = split(present, 1).mT > 0
        # An empty window attends to its zeros: not every SDPA or ONNX runtime survives a row with no key.
        present = present | ~present.any(3, keepdim=True)
    heads, side = options.heads, height // down
    out = F.scaled_dot_product_attention(
        split(q, heads), split(k, heads), split(v, heads), present, scale=options.scale
    )
    out = out.transpose(1, 2).reshape(batch, down, across, side, side, channels).transpose(2, 3)
    return out.reshape(batch, height, width, channels)


def _lender(k: Tensor, v: Tensor, mask: Tensor | None, down: Axis, across: Axis) -> Lender:
    if mask is None:
        mask = k.new_zeros(k.shape[:3], dtype=torch.bool)
    sides = [-across.start(0), across.end() - across.size, -down.start(0), down.end() - down.size]
    maps = [_pad(x.masked_fill(mask[..., None], 0), sides) for x in (k, v, k.new_ones(*k.shape[:3], 1))]
    return Lender(maps, own_windows(mask, down, across))


def _borrow(run: Run, own: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """For each image, the run's keys as counted from the first window's start, and the queries it serves."""
    a, last = run.axis, own[:, None, None] - 1
    window, step = 2 * a.cell, a.step * a.cell
    place = run.first + 2 // a.step * torch.arange(run.windows, device=own.device)[:, None]
    keys = torch.minimum(place, last) * step + torch.arange(window, device=own.device)
    past_last = ((place - last) * step - window) * stride + torch.arange(window * stride, device=own.device)
    left_over = (place == last + 1) & (past_last >= 0) & (past_last < stride - 1)
    return keys.flatten(1), ((place <= last) | left_over).flatten(1)


def _attend_borrowing(q: Tensor, lender: Lender, rows: Run, columns: Run, options: Options) -> Tensor:
    key_rows, served_rows = _borrow(rows, lender.own[:, 0], options.stride)
    key_columns, served_columns = _borrow(columns, lender.own[:, 1], options.stride)

    def gather(x: Tensor) -> Tensor:
        # One axis at a time: a key's gradient then has two terms at most, whose order cannot matter.
        x = x.gather(1, key_rows[:, :, None, None].expand(-1, -1, x.shape[2], x.shape[3]))
        return x.gather(2, key_columns[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3]))

    k, v, present = (gather(x) for x in lender.maps)
    idle = ~(served_rows[:, :, None, None] & served_columns[:, None, :, None])
    out = _attend_grid(q.masked_fill(idle, 0), k, v, present, rows.windows, columns.windows, options)
    return out.masked_fill(idle, 0)


def window_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    batch, height, width, _ = k.shape
    fine, stride = (q.shape[1], q.shape[2]), options.stride
    down, across = axes(height, width, options.window, options.partition)
    taller, wider = fine[0] > down.end() * stride, fine[1] > across.end() * stride
    lender = _lender(k, v, mask, down, across) if mask is not None or taller or wider else None

    def attend(rows: Run, columns: Run) -> Tensor:
        queries = _cut(q, rows, columns, stride)
        if lender is not None:
            part = _attend_borrowing(queries, lender, rows, columns, options)
        else:
            overhangs = any(_overhang(k, rows, columns, 1))
            present = _cut(k.new_ones(batch, height, width, 1), rows, columns) if overhangs else None
            keys, values = _cut(k, rows, columns), _cut(v, rows, columns)
            part = _attend_grid(queries, keys, values, present, rows.windows, columns.windows, options)
        return _pad(part, [-side for side in _overhang(q, rows, columns, stride)])

    grids = [(rows, columns) for rows in _runs(down, taller) for columns in _runs(across, wider)]
    if len(grids) == 1:
        return attend(*grids[0])
    out = q.new_zeros(q.shape)
    for rows, columns in grids:
        part = attend(rows, columns)
        top, left = max(rows.extent(stride)[0], 0), max(columns.extent(stride)[0], 0)
        bottom, right = top + part.shape[1], left + part.shape[2]
        if exporting():  # adding into a slice would become transposes and scatters
            out = out + _pad(part, [left, fine[1] - right, top, fine[0] - bottom])
        else:
            out[:, top:bottom, left:right].add_(part)
    if options.mean:
        out /= window_counts(down, across, fine, stride, mask, q).clamp(min=1)
    return out
