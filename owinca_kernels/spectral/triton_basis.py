"""Fourier transforms as products with tables of cosines and sines.

With u down and v across, a real plane has four real sums: cc, cs, sc and ss, where cs takes the cosine of u
and the sine of v. Then X[u, v] = cc − ss − i·(cs + sc), and X[−u, v] = cc + ss − i·(cs − sc).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import cosine
from owinca_kernels.gpu.launch import Kernel, ceil_div, padded
from owinca_kernels.gpu.small_maps import MAX_SMALL_SIDE
from owinca_kernels.spectral.product_shapes import MAX_SIDE
from owinca_kernels.spectral.triton_parts import is_paired, opposite

SIDE = tl.constexpr(MAX_SIDE)
DOWN, ACROSS = tl.constexpr(0), tl.constexpr(1)


def get_tile_side(size: int) -> int:
    """Small maps share one tile, and so their kernel variants."""
    return max(padded(size), MAX_SMALL_SIDE)


def get_row_alignment(width: int) -> int:
    """The elements in a load from a row. For short rows, loads of 2 are not worth another variant."""
    alignment = math.gcd(width, 8)
    return 1 if alignment == 2 and width <= MAX_SMALL_SIDE else alignment


@triton.jit
def wave(is_sine: tensor, frequency: tensor, position: tensor, size: tensor) -> tensor:
    """A cosine or a sine. It is zero past the map and past the half spectrum, and where the sine vanishes."""
    present = (position < size) & tl.where(is_sine == 1, is_paired(frequency, size), 2 * frequency <= size)
    # Whole turns are taken off exactly, and at a fraction of an integer division's cost.
    steps, step = frequency.to(tl.float32) * position, 1 / size.to(tl.float32)
    turns = (steps - tl.floor(steps * step) * size) * step
    return tl.where(present, cosine(turns - is_sine.to(tl.float32) * 0.25), 0.0)


@Kernel
def spectral_basis(
    start: tensor, basis: pointer_type, rounded: pointer_type, height: tensor, width: tensor, block: constexpr
) -> None:
    index = (start + tl.program_id(0)) * block + tl.arange(0, block)
    size = tl.where(index < 2 * SIDE * SIDE, height, width)
    values = wave(index // (SIDE * SIDE) % 2, index // SIDE % SIDE, index % SIDE, size)
    tl.store(basis + index, values)
    tl.store(rounded + index, values)


def fill(basis: Tensor, rounded: Tensor, height: int, width: int) -> None:
    """Each call makes its own: a cached table would tie a CUDA graph to memory that it does not own."""
    tile = table.tile("spectral_basis", 4, basis.device)
    spectral_basis(ceil_div(basis.numel(), tile.block), tile, basis, rounded, height, width, tile.block)


def create_rounded_basis(device: torch.device, height: int, width: int) -> Tensor:
    basis = torch.empty(2, 2, MAX_SIDE, MAX_SIDE, dtype=torch.float32, device=device)
    rounded = torch.empty_like(basis, dtype=torch.float16)
    fill(basis, rounded, height, width)
    return rounded


@triton.jit
def load_waves(
    basis: tensor, axis: constexpr, is_sine: tensor, frequency: tensor, position: tensor
) -> tensor:
    return tl.load(basis + ((2 * axis + is_sine) * SIDE + frequency) * SIDE + position)


@triton.jit
def half_plane_pitch(width: tensor) -> tensor:
    return (width // 2 + 8) // 8 * 8  # as product_shapes.pitch


@triton.jit
def bin_address(u: tensor, v: tensor, height: tensor, pitch: tensor, mirrored: constexpr) -> tl.tuple:
    """Offsets of the bins (u, v) or (−u, v) in a half plane, and the masks for reading and writing."""
    readable = (2 * u <= height)[:, None] & (v < pitch)
    if mirrored:
        offsets, writable = opposite(u, height)[:, None] * pitch + v, readable & is_paired(u, height)[:, None]
    else:
        offsets, writable = u[:, None] * pitch + v, readable
    return offsets, readable, writable
