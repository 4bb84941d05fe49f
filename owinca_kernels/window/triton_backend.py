"""Launches window attention's Triton kernels: one forward, and three backward."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.launch import ceil_div, dense, empty, padded, planned, precision, split_count
from owinca_kernels.window import triton_kernels as kernels
from owinca_kernels.window.coverage import own_windows
from owinca_kernels.window.geometry import Options, axes

MAX_KEY_BLOCK = 64
KEY_BLOCK_BYTES = 8192  # leaves room for the other tiles in 64 KB of shared memory
SMALL_BLOCK = 32  # heads are grouped until a cell's queries or a window's keys fill this
RAGGED_REGISTERS = 255  # ragged and masked kernels spill under the table's limits, and under ptxas's own


class Problem(NamedTuple):
    """All that a plan depends on, besides the launch table."""

    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    precision: str
    masked: bool
    options: Options


class Launch(NamedTuple):
    programs: int
    tile: table.Tile
    arguments: tuple[Any, ...]  # those after the tensors


class BackwardPlan(NamedTuple):
    queries: Launch
    keys: Launch
    fold: Launch
    statistics_shape: tuple[int, ...]
    parts_shape: tuple[int, ...]


def _plan(kernel: str, problem: Problem) -> Launch:
    batch, height, width, channels = problem.k_shape
    fine = problem.q_shape[1:3]
    heads, window, partition, mean, stride, scale = problem.options
    rows, columns = axes(height, width, window, partition)
    head_size = channels // heads
    cell_height, cell_width = min(rows.cell, height), min(columns.cell, width)
    keys, queries = 4 * cell_height * cell_width, stride * stride * cell_height * cell_width
    size = padded(head_size) * problem.dtype.itemsize
    most_keys = min(MAX_KEY_BLOCK, KEY_BLOCK_BYTES // size)
    group = math.gcd(heads, 16)
    while group > 1 and (group * keys > most_keys or group * max(keys, queries) > SMALL_BLOCK):
        group //= 2
    key_block = min(padded(keys * group), most_keys)
    key_tiles = ceil_div(keys * group, key_block)
    inside = rows.first == 0 and (rows.end(), columns.end()) == (height, width)
    ragged = problem.masked or fine != (stride * height, stride * width)

    by_window = kernel == "window_key_backward"
    queries *= 4 * group if by_window else group
    tile = table.tile(kernel if keys > SMALL_BLOCK else f"{kernel}_few_keys", size, problem.device)
    query_block = min(padded(queries), tile.block)
    query_tiles = ceil_div(queries, query_block)
    warps = min(tile.warps, max(query_block, key_block) // 16 * max(size // 128, 1))
    registers = RAGGED_REGISTERS if ragged else tile.registers
    layout = kernels.Layout(
        heads=heads,
        head_size=head_size,
        padded=padded(head_size),
        group=group,
        stride=stride,
        cell_height=cell_height,
        cell_width=cell_width,
        first=rows.first,
        step=rows.step,
        grids=2 // rows.step,
        whole=inside and keys * group % key_block == 0 and not problem.masked,
        ragged=ragged,
        fine_unit=1 if ragged else stride,
        masked=problem.masked,
        mean=mean,
        softmax_scale=scale or head_size**-0.5,
        query_block=query_block,
        key_block=key_block,
        query_tiles=query_tiles,
        key_tiles=key_tiles,
        precision=problem.precision,
    )
    if by_window:
        tiles = rows.windows * columns.windows * key_tiles
    else:
        tiles = ceil_div(fine[0], stride * cell_height) * ceil_div(fine[1], stride * cell_width) * query_tiles
    arguments = (height, width, rows.windows, columns.windows, *fine, layout)
    return Launch(batch * heads // group * tiles, tile._replace(warps=warps, registers=registers), arguments)


@planned
def plan_forward(q: Tensor, k: Tensor, masked: bool, options: Options) -> Launch:
    return _plan("window_forward", _problem(q, k, masked, options))


@planned
def plan_backward(q: Tensor, k: Tensor, masked: bool, options: Options) -> BackwardPlan:
    problem = _problem(q, k, masked, options)
    batch, height, width, channels = problem.k_shape
    programs, tile, (*sizes, layout) = _plan("window_key_backward", problem)
    splits, grids = split_count(programs, tile, layout.query_tiles), layout.grids**2
    fold_tile = table.tile("window_fold", 4, problem.device)
    fold_programs = batch * height * ceil_div(width * channels, fold_tile.block)
    return BackwardPlan(
        queries=_plan("window_query_backward", problem),
        keys=Launch(programs * splits, tile, (*sizes, splits, layout)),
        fold=Launch(fold_programs, fold_tile, (*sizes[:4], splits, fold_tile.block, layout)),
        statistics_shape=(3 * grids, *problem.q_shape[:3], layout.heads),
        parts_shape=(grids * splits, *problem.k_shape),
    )


def _problem(q: Tensor, k: Tensor, masked: bool, options: Options) -> Problem:
    dtype, device = q.dtype, q.device
    return Problem(q.shape, k.shape, dtype, device, precision(device, dtype), masked, options)


def _padding(mask: Tensor | None, options: Options) -> tuple[Tensor | None, Tensor | None]:
    """The mask and each image's window counts, as the kernels read them."""
    if mask is None:
        return None, None
    down, across = axes(mask.shape[1], mask.shape[2], options.window, options.partition)
    return dense(mask).view(torch.int8), own_windows(mask, down, across).int()


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    programs, tile, arguments = plan_forward(q, k, mask is not None, options)
    out = empty(q) if mask is None else q.new_zeros(q.shape)
    inputs = dense(q), dense(k), dense(v), *_padding(mask, options)
    kernels.window_forward(programs, tile, *inputs, out, *arguments)
    return out


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, fold, statistics_shape, parts_shape = plan_backward(q, k, mask is not None, options)
    inputs = dense(grad), dense(q), dense(k), dense(v), *_padding(mask, options)
    q_grad = empty(q) if mask is None else q.new_zeros(q.shape)
    k_grad, v_grad = empty(k), empty(v)
    statistics = q.new_empty(statistics_shape, dtype=torch.float32)
    parts = k.new_empty(parts_shape, dtype=torch.float32), v.new_empty(parts_shape, dtype=torch.float32)
    kernels.window_query_backward(
        queries.programs, queries.tile, *inputs, q_grad, statistics, *queries.arguments
    )
    kernels.window_key_backward(keys.programs, keys.tile, *inputs, statistics, *parts, *keys.arguments)
    kernels.window_fold(fold.programs, fold.tile, *parts, k_grad, v_grad, *fold.arguments)
    return q_grad, k_grad, v_grad
