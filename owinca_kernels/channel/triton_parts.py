"""Tiles of a head's channels, shared by real, complex and FFT attention.

A complex row stays interleaved, as 2N floats. A product then takes two real ones: with x and with i·x.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import dot
from owinca_kernels.gpu.launch import alignment, ceil_div, padded, planned, precision, split_count
from owinca_kernels.gpu.small_maps import is_small_and_unaligned

MAX_SMALL_MAP_BLOCK = 64


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    channels: int
    padded: int  # channels, as a tile side
    parts: int  # floats in a number: 2 if it is complex
    block: int = 0
    align: int = 1  # divides the length of a row
    precision: str = "ieee"


class Plan(NamedTuple):
    programs: int
    tile: table.Tile
    length: int  # floats in a row
    splits: int
    layout: Layout


def head_tile(kernel: str, x: Tensor) -> table.Tile:
    """Tiles are widened to float32, so half precision takes the same room."""
    return table.tile(kernel, padded(x.shape[2]) * max(x.itemsize, 4), x.device)


@planned
def plan(kernel: str, x: Tensor) -> Plan:
    """Shares out the blocks of x, [B, heads, c, ...], so that a batch of 1 fills the device."""
    heads, channels, parts = x.shape[0] * x.shape[1], x.shape[2], 1 + x.is_complex()
    length = x.shape[3:].numel() * parts
    align = max(alignment(length, x.itemsize // parts), parts)
    tile = head_tile(kernel, x)
    if is_small_and_unaligned(length, align):  # a program has too few blocks to gain from pipelining
        tile = tile._replace(block=min(tile.block, MAX_SMALL_MAP_BLOCK), stages=1)
    splits = split_count(heads, tile, ceil_div(length, tile.block))
    products = precision(x.device, x.dtype)
    if products == "tf32x3" and padded(channels) * parts > 64:
        products = "ieee"  # three passes hold each matrix twice, which overflows 99 KB of shared memory
    layout = Layout(channels, padded(channels), parts, tile.block, align, products)
    return Plan(heads * splits, tile, length, splits, layout)


def partial_matrices(x: Tensor, splits: int) -> Tensor:
    batch, heads, channels, *_ = x.shape
    dtype = torch.complex64 if x.is_complex() else torch.float32
    return x.new_empty((batch, heads, splits, channels, channels), dtype=dtype)


@triton.jit
def share(start: tensor, splits: tensor) -> tl.tuple:
    """This program's index, its head among all images' heads, and its first block."""
    program = start + tl.program_id(0)
    return program, program // splits, program % splits


@triton.jit
def address(head: tensor, columns: tensor, present: tensor, length: tensor, L: constexpr) -> tl.tuple:
    """Offsets and mask of some columns of a head of [heads, c, length]."""
    channel = tl.arange(0, L.padded)[:, None]
    return (head.to(tl.int64) * L.channels + channel) * length + columns, (channel < L.channels) & present


@triton.jit
def block_address(head: tensor, block: tensor, length: tensor, L: constexpr) -> tl.tuple:
    length = length // L.align * L.align  # tells the compiler that wide loads are safe
    columns = block * L.block + tl.arange(0, L.block)
    return address(head, columns, columns < length, length, L)


@triton.jit
def mirrored_address(head: tensor, block: tensor, length: tensor, width: tensor, L: constexpr) -> tl.tuple:
    """The block's pixels at [−u, −v], in a map of this width."""
    columns = block * L.block + tl.arange(0, L.block)
    x = columns % width
    mirrored = tl.where(columns < width, 0, length - (columns - x)) + tl.where(x == 0, 0, width - x)
    return address(head, mirrored, columns < length, length, L)


@triton.jit
def load_vector(pointer: tensor, index: tensor, L: constexpr) -> tensor:
    channel = tl.arange(0, L.padded)
    return tl.load(pointer + index.to(tl.int64) * L.channels + channel, channel < L.channels, 0.0)


@triton.jit
def store_vector(pointer: tensor, index: tensor, vector: tensor, L: constexpr) -> None:
    channel = tl.arange(0, L.padded)
    tl.store(pointer + index.to(tl.int64) * L.channels + channel, vector, channel < L.channels)


@triton.jit
def _matrix_address(index: tensor, L: constexpr) -> tl.tuple:
    column = tl.arange(0, L.padded)
    offsets, mask = address(index, column, column < L.channels, L.channels, L)
    return offsets * L.parts, mask


@triton.jit
def load_matrix(pointer: tensor, index: tensor, L: constexpr) -> tl.tuple:
    """The real and imaginary parts of a c × c matrix, padded with zeros."""
    offsets, mask = _matrix_address(index, L)
    real = tl.load(pointer + offsets, mask, 0.0)
    return real, tl.load(pointer + offsets + 1, mask, 0.0) if L.parts == 2 else tl.zeros_like(real)


@triton.jit
def store_matrix(pointer: tensor, index: tensor, matrix: tl.tuple, L: constexpr) -> None:
    offsets, mask = _matrix_address(index, L)
    for part in tl.static_range(L.parts):
        tl.store(pointer + offsets + part, matrix[part], mask)


@triton.jit
def zero_matrix(L: constexpr) -> tl.tuple:
    zeros = tl.zeros((L.padded, L.padded), tl.float32)
    return zeros, zeros


@triton.jit
def conjugate(x: tensor, L: constexpr) -> tensor:
    if L.parts == 2:
        x = tl.where(tl.arange(0, L.block) % 2 == 0, x, -x)
    return x


@triton.jit
def _times_i(x: tensor, L: constexpr) -> tensor:
    real, imaginary = tl.split(tl.reshape(x, (L.padded, L.block // 2, 2)))
    return tl.reshape(tl.join(-imaginary, real), (L.padded, L.block))


@triton.jit
def apply(matrix: tl.tuple, x: tensor, L: constexpr) -> tensor:
    """matrix·x."""
    out = dot(matrix[0], x, L.precision)
    if L.parts == 2:
        out += dot(matrix[1], _times_i(x, L), L.precision)
    return out


@triton.jit
def correlate(total: tl.tuple, a: tensor, b: tensor, L: constexpr) -> tl.tuple:
    """total + a·bᴴ."""
    real, imaginary = total
    real += dot(a, tl.trans(b), L.precision)
    if L.parts == 2:
        imaginary += dot(a, tl.trans(_times_i(b, L)), L.precision)
    return real, imaginary
