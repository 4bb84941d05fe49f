"""The query map with its norm, and the output map with the blend, in Triton. weights.py has the algebra.

A program holds all the channels of a block of pixels. The weights are read as they are stored, so that
autocast makes no copy of them. Their gradients come from one more kernel, whose programs each sum a run of
pixels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import dot
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, empty, padded, planned, precision
from owinca_kernels.window.block.weights import Weights, packed_rows

CHUNK_BYTES = 64  # of each pixel in one step of a product, which keeps the weights' tile small
RUN_PIXELS = 256  # at least, so that a program reads more than the partial sums that it writes
MAX_RUNS = 256


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    dim: int
    padded: int  # dim, as a tile side
    block: int
    chunk: int
    packed_rows: int
    precision: str


@triton.jit
def _block(first: tensor, pixels: tensor, L: constexpr) -> tl.tuple:
    """The offset of pixel `first`, and how many pixels of a block from there exist."""
    return first * L.dim, tl.minimum(pixels - first, L.block).to(tl.int32)


@triton.jit
def _own_block(start: tensor, pixels: tensor, L: constexpr) -> tl.tuple:
    return _block((start + tl.program_id(0)).to(tl.int64) * L.block, pixels, L)


@triton.jit
def _tile(matrix: tensor, rows: tensor, count: tensor, columns: tensor, L: constexpr) -> tensor:
    return tl.load(matrix + rows[:, None] * L.dim + columns, (rows < count)[:, None] & (columns < L.dim), 0.0)


@triton.jit
def _load(x: tensor, count: tensor, L: constexpr) -> tensor:
    return _tile(x, tl.arange(0, L.block), count, tl.arange(0, L.padded), L)


@triton.jit
def _store(matrix: tensor, values: tensor, count: tensor, L: constexpr) -> None:
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, L.padded)
    tl.store(matrix + rows * L.dim + columns, values, (rows < count) & (columns < L.dim))


@triton.jit
def _vector(vector: tensor, channels: tensor, L: constexpr) -> tensor:
    return tl.load(vector + channels, channels < L.dim, 0.0).to(tl.float32)


@triton.jit
def _statistics(x: tensor, eps: tensor, L: constexpr) -> tl.tuple:
    """Each pixel's mean, and the inverse of its deviation."""
    mean = tl.sum(x, 1) * (1 / L.dim)
    centred = tl.where(tl.arange(0, L.padded) < L.dim, x - mean[:, None], 0.0)
    return mean, tl.rsqrt(tl.sum(centred * centred, 1) * (1 / L.dim) + eps)


@triton.jit
def _times(
    x: tensor, count: tensor, weight: tensor, back: constexpr, dtype: constexpr, L: constexpr
) -> tensor:
    """x·weightᵀ, or x·weight on the way back, with both factors in `dtype`."""
    total = tl.zeros((L.block, L.padded), tl.float32)
    for first in range(0, L.dim, L.chunk):
        inner = first + tl.arange(0, L.chunk)
        if back:
            weights = _tile(weight, inner, L.dim, tl.arange(0, L.padded), L)
        else:
            weights = tl.trans(_tile(weight, tl.arange(0, L.padded), L.dim, inner, L))
        total += dot(
            _tile(x, tl.arange(0, L.block), count, inner, L).to(dtype), weights.to(dtype), L.precision
        )
    return total


@Kernel
def block_query(
    start: tensor,
    low: pointer_type,
    gain: pointer_type,
    shift: pointer_type,
    weight: pointer_type,
    bias: pointer_type,
    q: pointer_type,
    pixels: tensor,
    eps: tensor,
    L: constexpr,
) -> None:
    offset, count = _own_block(start, pixels, L)
    channels = tl.arange(0, L.padded)
    mean, inverse = _statistics(_load(low + offset, count, L).to(tl.float32), eps, L)
    total = tl.zeros((L.block, L.padded), tl.float32)
    for first in range(0, L.dim, L.chunk):
        inner = first + tl.arange(0, L.chunk)
        x = _tile(low + offset, tl.arange(0, L.block), count, inner, L).to(tl.float32)
        x = (x - mean[:, None]) * inverse[:, None] * _vector(gain, inner, L) + _vector(shift, inner, L)
        weights = tl.trans(_tile(weight, channels, L.dim, inner, L))
        total += dot(x.to(q.dtype.element_ty), weights.to(q.dtype.element_ty), L.precision)
    _store(q + offset, total + _vector(bias, channels, L), count, L)


@Kernel
def block_blend(
    start: tensor,
    attended: pointer_type,
    low: pointer_type,
    weight: pointer_type,
    bias: pointer_type,
    alpha: pointer_type,
    out: pointer_type,
    pixels: tensor,
    L: constexpr,
) -> None:
    offset, count = _own_block(start, pixels, L)
    mapped = _times(attended + offset, count, weight, False, attended.dtype.element_ty, L)
    share = tl.load(alpha).to(tl.float32)
    mapped = share * (mapped + _vector(bias, tl.arange(0, L.padded), L))
    _store(out + offset, mapped + (1 - share) * _load(low + offset, count, L).to(tl.float32), count, L)


@Kernel
def block_blend_backward(
    start: tensor,
    grad: pointer_type,
    weight: pointer_type,
    alpha: pointer_type,
    attended_grad: pointer_type,
    pixels: tensor,
    L: constexpr,
) -> None:
    offset, count = _own_block(start, pixels, L)
    mapped = _times(grad + offset, count, weight, True, attended_grad.dtype.element_ty, L)
    _store(attended_grad + offset, mapped * tl.load(alpha).to(tl.float32), count, L)


@Kernel
def block_query_backward(
    start: tensor,
    q_grad: pointer_type,
    grad: pointer_type,
    low: pointer_type,
    gain: pointer_type,
    weight: pointer_type,
    alpha: pointer_type,
    low_grad: pointer_type,
    statistics: pointer_type,
    pixels: tensor,
    eps: tensor,
    L: constexpr,
) -> None:
    """`statistics` is [pixels, 3]: the mean, the inverse deviation and Σ grad∘low."""
    offset, count = _own_block(start, pixels, L)
    slope = _times(q_grad + offset, count, weight, True, q_grad.dtype.element_ty, L)
    slope *= _vector(gain, tl.arange(0, L.padded), L)
    x, passed = _load(low + offset, count, L).to(tl.float32), _load(grad + offset, count, L).to(tl.float32)
    mean, inverse = _statistics(x, eps, L)
    rows = tl.arange(0, L.block)
    statistics += ((start + tl.program_id(0)).to(tl.int64) * L.block + rows) * 3
    tl.store(statistics, mean, rows < count)
    tl.store(statistics + 1, inverse, rows < count)
    tl.store(statistics + 2, tl.sum(passed * x, 1), rows < count)
    x = (x - mean[:, None]) * inverse[:, None]
    slope -= (tl.sum(slope, 1)[:, None] + x * tl.sum(slope * x, 1)[:, None]) * (1 / L.dim)
    slope = slope * inverse[:, None] + (1 - tl.load(alpha).to(tl.float32)) * passed
    _store(low_grad + offset, slope, count, L)


@triton.jit
def _moments(
    grad: tensor,
    x: tensor,
    statistics: tensor,
    span: tl.tuple,
    norm: constexpr,
    dtype: constexpr,
    L: constexpr,
) -> tl.tuple:
    """Over a run of pixels: gradᵀ·x, with x normalised if `norm`; Σ grad; and without `norm`, Σ grad∘low."""
    first, blocks, pixels = span
    rows = tl.arange(0, L.block)
    moments = tl.zeros((L.padded, L.padded), tl.float32)
    totals, overlaps = tl.zeros((L.block, L.padded), tl.float32), tl.zeros((L.block,), tl.float32)
    for block in range(blocks):
        at = first + block * L.block
        offset, count = _block(at, pixels, L)
        grads, inputs = _load(grad + offset, count, L), _load(x + offset, count, L)
        own = statistics + at * 3 + rows * 3
        if norm:
            mean, inverse = tl.load(own, rows < count, 0.0), tl.load(own + 1, rows < count, 0.0)
            inputs = (inputs.to(tl.float32) - mean[:, None]) * inverse[:, None]
        else:
            overlaps += tl.load(own + 2, rows < count, 0.0)
        moments += dot(tl.trans(grads.to(dtype)), inputs.to(dtype), L.precision)
        totals += grads.to(tl.float32)
    return moments, tl.sum(totals, 0), tl.sum(overlaps)


@Kernel
def block_weights_backward(
    start: tensor,
    q_grad: pointer_type,
    grad: pointer_type,
    low: pointer_type,
    attended: pointer_type,
    statistics: pointer_type,
    gain: pointer_type,
    shift: pointer_type,
    query_weight: pointer_type,
    out_weight: pointer_type,
    out_bias: pointer_type,
    alpha: pointer_type,
    parts: pointer_type,
    pixels: tensor,
    blocks: tensor,
    L: constexpr,
) -> None:
    """Each run of `blocks` has one program for each map. `parts` is [runs, packed rows, dim]."""
    program = start + tl.program_id(0)
    span = ((program // 2).to(tl.int64) * blocks * L.block, blocks, pixels)
    channels = tl.arange(0, L.padded)
    inside = channels < L.dim
    parts += program // 2 * (L.packed_rows * L.dim)
    if program % 2 == 0:
        moments, totals, overlap = _moments(q_grad, low, statistics, span, True, q_grad.dtype.element_ty, L)
        weights = _tile(query_weight, channels, L.dim, channels, L).to(tl.float32)
        tl.store(parts + channels, tl.sum(weights * moments, 0), inside)
        tl.store(parts + L.dim + channels, tl.sum(weights * totals[:, None], 0), inside)
        moments = moments * _vector(gain, channels, L) + totals[:, None] * _vector(shift, channels, L)
        _store(parts + 2 * L.dim, moments, L.dim, L)
        tl.store(parts + (L.dim + 2) * L.dim + channels, totals, inside)
    else:
        moments, totals, overlap = _moments(
            grad, attended, statistics, span, False, q_grad.dtype.element_ty, L
        )
        weights = _tile(out_weight, channels, L.dim, channels, L).to(tl.float32)
        share = tl.load(alpha).to(tl.float32)
        by_share = tl.sum(tl.sum(weights * moments, 1) + totals * _vector(out_bias, channels, L)) - overlap
        _store(parts + (L.dim + 3) * L.dim, moments * share, L.dim, L)
        tl.store(parts + (2 * L.dim + 3) * L.dim + channels, totals * share, inside)
        tl.store(parts + (2 * L.dim + 4) * L.dim + channels, by_share, inside)


class Plan(NamedTuple):
    blocks: int
    tile: table.Tile
    pixels: int
    layout: Layout


@planned
def _plan(kernel: str, q: Tensor) -> Plan:
    pixels, dim = q.shape[:3].numel(), q.shape[3]
    tile = table.tile(kernel, padded(dim) * q.itemsize, q.device)
    chunk = min(padded(dim), CHUNK_BYTES // q.itemsize)
    layout = Layout(dim, padded(dim), tile.block, chunk, packed_rows(dim), precision(q.device, q.dtype))
    return Plan(ceil_div(pixels, tile.block), tile, pixels, layout)


contiguous = dense


def prepared(weights: Weights) -> Weights:
    return Weights(*map(dense, weights))


def query(low: Tensor, w: Weights, eps: float, dtype: torch.dtype) -> Tensor:
    q = empty(low, dtype)
    blocks, tile, pixels, layout = _plan("block_query", q)
    block_query(
        blocks, tile, dense(low), w.gain, w.shift, w.query_weight, w.query_bias, q, pixels, eps, layout
    )
    return q


def blend(attended: Tensor, low: Tensor, w: Weights) -> Tensor:
    out = empty(low)
    blocks, tile, pixels, layout = _plan("block_blend", attended)
    block_blend(blocks, tile, attended, dense(low), w.out_weight, w.out_bias, w.alpha, out, pixels, layout)
    return out


def blend_backward(grad: Tensor, attended: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    """The attention's gradient, and what `query_backward` needs for the output map's weights."""
    attended_grad = empty(attended)
    blocks, tile, pixels, layout = _plan("block_blend_backward", attended)
    block_blend_backward(blocks, tile, grad, w.out_weight, w.alpha, attended_grad, pixels, layout)
    return attended_grad, dense(attended)


def query_backward(
    q_grad: Tensor, grad: Tensor, low: Tensor, w: Weights, eps: float, attended: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole of low's gradient, and the weights', packed."""
    maps = q_grad, grad, dense(low)
    blocks, tile, pixels, layout = _plan("block_query_backward", q_grad)
    low_grad, statistics = empty(low), low.new_empty((pixels, 3), dtype=torch.float32)
    block_query_backward(
        blocks, tile, *maps, w.gain, w.query_weight, w.alpha, low_grad, statistics, pixels, eps, layout
    )
    blocks, tile, pixels, layout = _plan("block_weights_backward", q_grad)
    length = max(ceil_div(blocks, MAX_RUNS), ceil_div(min(RUN_PIXELS, pixels), tile.block), 1)
    runs = ceil_div(blocks, length)
    parts = statistics.new_empty((runs, layout.packed_rows, layout.dim))
    weights = w.gain, w.shift, w.query_weight, w.out_weight, w.out_bias, w.alpha
    block_weights_backward(
        2 * runs, tile, *maps, attended, statistics, *weights, parts, pixels, length, layout
    )
    return low_grad, parts.sum(0)
