"""Layer norm over the channels of planar maps, in Triton. A tile holds every channel of some pixels."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, inverse_sqrt
from owinca_kernels.gpu.launch import Kernel, alignment, ceil_div, dense, empty, padded, planned
from owinca_kernels.gpu.small_maps import is_small_and_unaligned

SMALL_MAP_SIZE_CLASS = 2048


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    channels: int
    padded: int  # channels, as a tile side
    block: int
    align: int  # divides the number of pixels


@triton.jit
def _normalised(start: tensor, x: tensor, eps: tensor, pixels: tensor, L: constexpr) -> tl.tuple:
    """The program's tile, each pixel's inverse deviation, and the image's start, the offsets and the mask."""
    pixels = pixels // L.align * L.align
    program, blocks = start + tl.program_id(0), count_blocks(pixels, L.block)
    channel, pixel = tl.arange(0, L.padded)[:, None], program % blocks * L.block + tl.arange(0, L.block)
    image, offsets = (program // blocks).to(tl.int64) * L.channels * pixels, channel * pixels + pixel
    mask = (channel < L.channels) & (pixel < pixels)
    values = tl.load(x + image + offsets, mask, 0.0).to(tl.float32)
    centred = tl.where(channel < L.channels, values - tl.sum(values, 0) / L.channels, 0.0)
    inverse = inverse_sqrt(tl.sum(centred * centred, 0) / L.channels + eps)
    return tl.where(mask, centred * inverse, 0.0), inverse, (image, offsets, mask)


@triton.jit
def _column(vector: tensor, L: constexpr) -> tensor:
    channel = tl.arange(0, L.padded)
    return tl.load(vector + channel, channel < L.channels, 0.0)[:, None]


@Kernel
def layer_forward(
    start: tensor,
    x: pointer_type,
    weight: pointer_type,
    bias: pointer_type,
    out: pointer_type,
    eps: tensor,
    pixels: tensor,
    L: constexpr,
) -> None:
    normal, _inverse, place = _normalised(start, x, eps, pixels, L)
    tl.store(out + place[0] + place[1], normal * _column(weight, L) + _column(bias, L), place[2])


@Kernel
def layer_backward(
    start: tensor,
    grad: pointer_type,
    x: pointer_type,
    weight: pointer_type,
    x_grad: pointer_type,
    parts: pointer_type,
    eps: tensor,
    pixels: tensor,
    L: constexpr,
) -> None:
    normal, inverse, place = _normalised(start, x, eps, pixels, L)
    slope = tl.load(grad + place[0] + place[1], place[2], 0.0).to(tl.float32)
    channel = tl.arange(0, L.padded)
    own = parts + (start + tl.program_id(0)).to(tl.int64) * (2 * L.channels) + channel
    tl.store(own, tl.sum(slope * normal, 1), channel < L.channels)
    tl.store(own + L.channels, tl.sum(slope, 1), channel < L.channels)
    slope *= _column(weight, L)
    slope -= (tl.sum(slope, 0) + normal * tl.sum(slope * normal, 0)) / L.channels
    tl.store(x_grad + place[0] + place[1], slope * inverse, place[2])


@planned
def _plan(x: Tensor) -> tuple[int, table.Tile, int, Layout]:
    channels, pixels = x.shape[1], x.shape[2] * x.shape[3]
    align = alignment(pixels, x.itemsize)
    size = SMALL_MAP_SIZE_CLASS if is_small_and_unaligned(pixels, align) else 4 * padded(channels)
    tile = table.tile("layer_norm", size, x.device)
    layout = Layout(channels, padded(channels), tile.block, align)
    return x.shape[0] * ceil_div(pixels, tile.block), tile, pixels, layout


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    (programs, tile, pixels, layout), out = _plan(x), empty(x)
    layer_forward(programs, tile, dense(x), dense(weight), dense(bias), out, eps, pixels, layout)
    return out


def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    programs, tile, pixels, layout = _plan(x)
    grads = empty(x), weight.new_empty((programs, 2, layout.channels))
    layer_backward(programs, tile, dense(grad), dense(x), dense(weight), *grads, eps, pixels, layout)
    return grads
