"""Upsample-and-add in Triton, on [B, H, W, C] maps. A program makes a few neighbouring pixels of one row."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, planned

MAX_CHANNEL_BLOCK = 128
MAX_TAPS = 16


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    channels: int
    channel_block: int
    channel_blocks: int
    block: int
    taps: int  # fine columns that the backward pass reads at once for each coarse one


@triton.jit
def _own(start: tensor, height: tensor, width: tensor, L: constexpr) -> tl.tuple:
    """The program's image, row, columns and channels."""
    program = start + tl.program_id(0)
    channels = program % L.channel_blocks * L.channel_block + tl.arange(0, L.channel_block)
    program, across = program // L.channel_blocks, count_blocks(width, L.block)
    row = program // across
    return (
        (row // height).to(tl.int64),
        row % height,
        program % across * L.block + tl.arange(0, L.block),
        channels,
    )


@triton.jit
def _place(at: tensor, coarse: tensor, fine: tensor) -> tensor:
    """Where a fine position lies on the coarse axis."""
    exact = (at.to(tl.float32) + 0.5) * (coarse.to(tl.float32) / fine.to(tl.float32)) - 0.5
    return tl.minimum(tl.maximum(exact, 0.0), coarse.to(tl.float32) - 1)


@triton.jit
def _between(at: tensor, coarse: tensor, fine: tensor) -> tl.tuple:
    """The two coarse positions around a fine one, and the second one's share."""
    place = _place(at, coarse, fine)
    before = tl.minimum(place.to(tl.int32), coarse - 1)
    return before, tl.minimum(before + 1, coarse - 1), place - before.to(tl.float32)


@triton.jit
def _along(row: tensor, columns: tl.tuple, channels: tensor, L: constexpr) -> tensor:
    left, right, share = columns
    first = tl.load(row + left.to(tl.int64)[:, None] * L.channels + channels, channels < L.channels, 0.0)
    second = tl.load(row + right.to(tl.int64)[:, None] * L.channels + channels, channels < L.channels, 0.0)
    return first.to(tl.float32) * (1 - share[:, None]) + second.to(tl.float32) * share[:, None]


@triton.jit
def _resized(x: tensor, rows: tensor, columns: tensor, own: tl.tuple, fine: tl.tuple, L: constexpr) -> tensor:
    image, row, column, channels = own
    above, below, share = _between(row, rows, fine[0])
    sides = _between(column, columns, fine[1])
    upper = _along(x + (image * rows + above) * columns * L.channels, sides, channels, L)
    lower = _along(x + (image * rows + below) * columns * L.channels, sides, channels, L)
    return upper * (1 - share) + lower * share


@triton.jit
def _address(own: tl.tuple, height: tensor, width: tensor, L: constexpr) -> tl.tuple:
    image, row, column, channels = own
    offsets = ((image * height + row) * width + column)[:, None] * L.channels + channels
    return offsets, (column < width)[:, None] & (channels < L.channels)


@Kernel
def upsample_add(
    start: tensor,
    first: pointer_type,
    second: pointer_type,
    third: pointer_type,
    x: pointer_type,
    out: pointer_type,
    first_height: tensor,
    first_width: tensor,
    second_height: tensor,
    second_width: tensor,
    third_height: tensor,
    third_width: tensor,
    height: tensor,
    width: tensor,
    L: constexpr,
) -> None:
    own = _own(start, height, width, L)
    offsets, mask = _address(own, height, width, L)
    total = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    total += _resized(first, first_height, first_width, own, (height, width), L)
    if second is not None:
        total += _resized(second, second_height, second_width, own, (height, width), L)
    if third is not None:
        total += _resized(third, third_height, third_width, own, (height, width), L)
    tl.store(out + offsets, total, mask)


@triton.jit
def _first_reader(at: tensor, coarse: tensor, fine: tensor) -> tensor:
    """The first fine position that may draw on a coarse one."""
    edge = (at.to(tl.float32) - 0.5) * (fine.to(tl.float32) / coarse.to(tl.float32)) - 0.5
    return tl.maximum(tl.floor(edge).to(tl.int32) + 1, 0)


@triton.jit
def _share(reader: tensor, at: tensor, coarse: tensor, fine: tensor) -> tensor:
    share = 1 - tl.abs(_place(reader, coarse, fine) - at.to(tl.float32))
    return tl.where(reader < fine, tl.maximum(share, 0.0), 0.0)


@Kernel
def upsample_backward(
    start: tensor,
    grad: pointer_type,
    out: pointer_type,
    height: tensor,
    width: tensor,
    rows: tensor,
    columns: tensor,
    row_taps: tensor,
    column_taps: tensor,
    L: constexpr,
) -> None:
    """Each coarse pixel gathers from the fine ones that drew on it, so nothing is written twice."""
    own = _own(start, rows, columns, L)
    image, row, column, channels = own
    top, left = _first_reader(row, rows, height), _first_reader(column, columns, width)
    total = tl.zeros((L.block, L.taps, L.channel_block), tl.float32)
    for tap in range(0, column_taps, L.taps):
        readers = left[:, None] + tap + tl.arange(0, L.taps)
        across = _share(readers, column[:, None], columns, width)[:, :, None]
        pointers = grad + readers.to(tl.int64)[:, :, None] * L.channels + channels
        for step in range(row_taps):
            share = across * _share(top + step, row, rows, height)
            line = (image * height + top + step) * width * L.channels
            total += share * tl.load(pointers + line, (share > 0) & (channels < L.channels), 0.0).to(
                tl.float32
            )
    offsets, mask = _address(own, rows, columns, L)
    tl.store(out + offsets, tl.sum(total, 1), mask)


def _power_of_two(size: int, most: int) -> int:
    return min(1 << (size - 1).bit_length(), most)


@planned
def _plan(kernel: str, out: Tensor, taps: int) -> tuple[int, table.Tile, Layout]:
    """The table's block counts all the elements that a program holds."""
    batch, height, width, channels = out.shape
    tile = table.tile(kernel, 4, out.device)
    channel_block, taps = _power_of_two(channels, MAX_CHANNEL_BLOCK), _power_of_two(taps, MAX_TAPS)
    block = max(tile.block // (channel_block * taps), 1)
    layout = Layout(channels, channel_block, ceil_div(channels, channel_block), block, taps)
    return batch * height * ceil_div(width, block) * layout.channel_blocks, tile, layout


def forward(maps: list[Tensor | None], x: Tensor, out: Tensor) -> None:
    programs, tile, layout = _plan("upsample_add", out, 1)
    sizes = [side for other in (*maps, x) for side in ((0, 0) if other is None else other.shape[1:3])]
    inputs = [None if other is None else dense(other) for other in (*maps, x)]
    upsample_add(programs, tile, *inputs, out, *sizes, layout)


def backward(grad: Tensor, out: Tensor) -> None:
    fine, coarse = grad.shape[1:3], out.shape[1:3]
    taps = ceil_div(2 * fine[0], coarse[0]), ceil_div(2 * fine[1], coarse[1])
    programs, tile, layout = _plan("upsample_backward", out, taps[1])
    upsample_backward(programs, tile, dense(grad), out, *fine, *coarse, *taps, layout)
