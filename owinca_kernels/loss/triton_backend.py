"""The structure loss in Triton, for all outputs at once. torch_backend.py says what each pass gives.

The forward kernel makes a square's pixel weights and uses them at once. Their box filter is a difference of
running sums along each axis.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks
from owinca_kernels.gpu.launch import Kernel, alignment, ceil_div, dense, empty, planned
from owinca_kernels.loss import reference
from owinca_kernels.loss.op import OUTPUTS

BOX = tl.constexpr(reference.BOX)
SIDE = tl.constexpr(reference.BOX + 1)  # of a square
EDGE_GAIN = tl.constexpr(reference.EDGE_GAIN)


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    outputs: int
    block: int
    unit: int  # elements that divide a row, for wide loads


@triton.jit
def _square(top: tensor, left: tensor, side: constexpr, height: tensor, width: tensor) -> tl.tuple:
    rows, columns = top + tl.arange(0, side)[:, None], left + tl.arange(0, side)
    return rows.to(tl.int64) * width + columns, (rows >= 0) & (rows < height) & (columns >= 0) & (
        columns < width
    )


@triton.jit
def _column_sums(x: tensor) -> tensor:
    """Row i of the result adds the BOX rows between x's rows i and i + SIDE."""
    running = tl.cumsum(x, 0)
    ends = tl.where(tl.arange(0, 2 * SIDE)[:, None] < SIDE, -running, running - x)
    return tl.sum(tl.reshape(ends, (2, SIDE, x.shape[1])), 0)


@triton.jit
def _box_sums(x: tensor) -> tensor:
    """x is a square with a margin of half its side."""
    return tl.trans(_column_sums(tl.trans(_column_sums(x))))


@Kernel
def loss_sums(
    start: tensor,
    first: pointer_type,
    second: pointer_type,
    third: pointer_type,
    fourth: pointer_type,
    fifth: pointer_type,
    mask: pointer_type,
    valid: pointer_type,
    weights: pointer_type,
    parts: pointer_type,
    height: tensor,
    units: tensor,
    L: constexpr,
) -> None:
    """`parts` is [B, squares, outputs, 4]: the weighted sums of 1, the entropy, σ·mask and σ + mask."""
    program, width = start + tl.program_id(0), units * L.unit
    down, across = count_blocks(height, SIDE), count_blocks(width, SIDE)
    image = (program // across // down).to(tl.int64) * height * width
    top, left = program // across % down * SIDE, program % across * SIDE
    near, known = _square(top - SIDE // 2, left - SIDE // 2, 2 * SIDE, height, width)
    own, inside = _square(top, left, SIDE, height, width)
    around = tl.load(mask + image + near, known, 0.0)
    if valid is None:
        around = _box_sums(around) * (1 / (BOX * BOX))
        counted = inside.to(tl.float32)
    else:
        shares = tl.load(valid + image + near, known, 1.0)
        around = _box_sums(around * shares) / tl.maximum(_box_sums(shares), 1.0)
        counted = tl.load(valid + image + own, inside, 0.0)
    truth = tl.load(mask + image + own, inside, 0.0)
    weight = counted * (1 + EDGE_GAIN * tl.abs(around - truth))
    tl.store(weights + image + own, weight, inside)
    outputs, total = (first, second, third, fourth, fifth), tl.sum(weight)
    for level in range(L.outputs):  # unrolled, its sums would take most of the compile time
        logits = tl.zeros_like(truth)
        for index in tl.static_range(L.outputs):  # a tuple takes only a constant index
            if level == index:
                logits = tl.load(outputs[index] + image + own, inside, 0.0).to(tl.float32)
        decay = tl.exp(-tl.abs(logits))
        probability = tl.where(logits < 0, decay, 1.0) / (1 + decay)
        entropy = tl.maximum(logits, 0.0) - logits * truth + tl.log(1 + decay)
        sums = parts + (program.to(tl.int64) * L.outputs + level) * 4
        tl.store(sums, total)
        tl.store(sums + 1, tl.sum(weight * entropy))
        tl.store(sums + 2, tl.sum(weight * probability * truth))
        tl.store(sums + 3, tl.sum(weight * (probability + truth)))


@Kernel
def loss_finish(
    start: tensor,
    parts: pointer_type,
    losses: pointer_type,
    totals: pointer_type,
    squares: tensor,
    L: constexpr,
) -> None:
    """One program adds an image's partial sums, in a fixed order."""
    image, levels = (start + tl.program_id(0)).to(tl.int64), tl.arange(0, 8)
    present = levels < L.outputs
    sums = tl.zeros((L.block, 8, 4), tl.float32)
    for first in range(0, squares, L.block):
        square = first + tl.arange(0, L.block)[:, None, None]
        offsets = ((image * squares + square) * L.outputs + levels[:, None]) * 4 + tl.arange(0, 4)
        sums += tl.load(parts + offsets, (square < squares) & present[:, None], 0.0)
    even, odd = tl.split(tl.reshape(tl.sum(sums, 0), (8, 2, 2)))
    total, overlap = tl.split(even)
    entropy, both = tl.split(odd)
    total, overlap, union = tl.maximum(total, 1.0), overlap + 1, both - overlap + 1
    each = (entropy / total + 1 - overlap / union) / (1 << levels).to(tl.float32)
    tl.store(losses + image, tl.sum(tl.where(present, each, 0.0)))
    totals += (image * L.outputs + levels) * 3
    tl.store(totals, total, present)
    tl.store(totals + 1, overlap, present)
    tl.store(totals + 2, union, present)


@Kernel
def loss_backward(
    start: tensor,
    grad: pointer_type,
    first: pointer_type,
    second: pointer_type,
    third: pointer_type,
    fourth: pointer_type,
    fifth: pointer_type,
    mask: pointer_type,
    weights: pointer_type,
    totals: pointer_type,
    first_grad: pointer_type,
    second_grad: pointer_type,
    third_grad: pointer_type,
    fourth_grad: pointer_type,
    fifth_grad: pointer_type,
    units: tensor,
    L: constexpr,
) -> None:
    program, pixels = start + tl.program_id(0), units.to(tl.int64) * L.unit
    blocks = count_blocks(pixels, L.block)
    image, own = program // blocks, program % blocks * L.block + tl.arange(0, L.block)
    offsets, inside = image * pixels + own, own < pixels
    truth, weight = tl.load(mask + offsets, inside, 0.0), tl.load(weights + offsets, inside, 0.0)
    weight *= tl.load(grad + image)
    outputs = (first, second, third, fourth, fifth)
    grads = (first_grad, second_grad, third_grad, fourth_grad, fifth_grad)
    for level in tl.static_range(L.outputs):
        sums = totals + (image * L.outputs + level) * 3
        by_total, overlap, by_union = 1 / tl.load(sums), tl.load(sums + 1), 1 / tl.load(sums + 2)
        probability = tl.sigmoid(tl.load(outputs[level] + offsets, inside, 0.0).to(tl.float32))
        iou = (overlap * by_union * (1 - truth) - truth) * by_union * probability * (1 - probability)
        tl.store(grads[level] + offsets, weight * (iou + (probability - truth) * by_total), inside)
        weight *= 0.5


@planned
def _plan(kernel: str, mask: Tensor, outputs: int) -> tuple[table.Tile, Layout]:
    tile = table.tile(kernel, 4, mask.device)
    return tile, Layout(outputs, tile.block, alignment(mask.shape[3], 2))


def _filled(tensors: list[Tensor]) -> list[Tensor]:
    """The kernels never touch the pointers past their count of outputs."""
    return tensors + tensors[:1] * (OUTPUTS - len(tensors))


def forward(outputs: list[Tensor], mask: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    (batch, _, height, width), count = mask.shape, len(outputs)
    tile, layout = _plan("loss_sums", mask, count)
    squares = ceil_div(height, SIDE.value) * ceil_div(width, SIDE.value)
    weights, parts = empty(mask), mask.new_empty((batch, squares, count, 4))
    inputs = *_filled([dense(x) for x in outputs]), dense(mask), None if valid is None else dense(valid)
    loss_sums(batch * squares, tile, *inputs, weights, parts, height, width // layout.unit, layout)
    losses, totals = mask.new_empty(batch), mask.new_empty((batch, count, 3))
    tile, layout = _plan("loss_finish", mask, count)
    loss_finish(batch, tile, parts, losses, totals, squares, layout)
    return losses, weights, totals


def backward(
    grad: Tensor, outputs: list[Tensor], mask: Tensor, weights: Tensor, totals: Tensor
) -> list[Tensor]:
    tile, layout = _plan("loss_backward", mask, len(outputs))
    grads, pixels = [empty(x) for x in outputs], mask.shape[2] * mask.shape[3]
    inputs = dense(grad), *_filled([dense(x) for x in outputs]), dense(mask), dense(weights), dense(totals)
    programs = len(mask) * ceil_div(pixels, tile.block)
    loss_backward(programs, tile, *inputs, *_filled(grads), pixels // layout.unit, layout)
    return grads
