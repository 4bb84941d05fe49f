"""What the spectral kernels share. A program of the gate's kernels takes a block of one image's bins."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, dot
from owinca_kernels.gpu.launch import alignment, ceil_div, padded, planned, precision
from owinca_kernels.gpu.small_maps import is_small_and_unaligned

CHANNEL_BLOCK = tl.constexpr(16)
SMALL_MAP_SIZE_CLASS = 256


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for."""

    hidden: int
    padded: int  # hidden, as a tile side
    block: int
    align: int
    mode: str  # "filter" or "magnitude" on an FFT's spectrum, or "products"
    precision: str


@planned
def plan(
    kernel: str, squeezed: Tensor, mode: str, dtype: torch.dtype = torch.float32
) -> tuple[int, table.Tile, int, Layout]:
    """The blocks in the batch, their tile, a plane's length, and the layout. `dtype` sets the precision."""
    batch, hidden, length = squeezed.shape
    by_products, products = mode == "products", precision(squeezed.device, dtype)
    align = alignment(length, 2) if by_products else 1
    size = (
        SMALL_MAP_SIZE_CLASS if by_products and is_small_and_unaligned(length, align) else 4 * padded(hidden)
    )
    tile = table.tile(f"{kernel}_half" if by_products else kernel, size, squeezed.device)
    layout = Layout(hidden, padded(hidden), tile.block, align, mode, products)
    return batch * ceil_div(length, tile.block), tile, length, layout


@triton.jit
def block_of(program: tensor, length: tensor, L: constexpr) -> tl.tuple:
    """The program's image and places, and the length with its alignment made known."""
    blocks = count_blocks(length, L.block)
    return program // blocks, program % blocks * L.block + tl.arange(0, L.block), length // L.align * L.align


@triton.jit
def address(image: tensor, rows: tensor, count: tensor, columns: tensor, length: tensor) -> tl.tuple:
    """Offsets and mask of a tile of [images, count, length]."""
    offsets = (image.to(tl.int64) * count + rows)[:, None] * length + columns
    return offsets, (rows < count)[:, None] & (columns < length)


@triton.jit
def hidden_address(image: tensor, columns: tensor, length: tensor, L: constexpr) -> tl.tuple:
    return address(image, tl.arange(0, L.padded), L.hidden, columns, length)


@triton.jit
def load_complex(pointer: tensor, offsets: tensor, mask: tensor) -> tl.tuple:
    return tl.split(tl.load(pointer + 2 * offsets[:, :, None] + tl.arange(0, 2), mask[:, :, None], 0.0))


@triton.jit
def store_complex(pointer: tensor, offsets: tensor, real: tensor, imaginary: tensor, mask: tensor) -> None:
    tl.store(pointer + 2 * offsets[:, :, None] + tl.arange(0, 2), tl.join(real, imaginary), mask[:, :, None])


@triton.jit
def opposite(frequency: tensor, size: tensor) -> tensor:
    return tl.where(frequency == 0, 0, size - frequency)


@triton.jit
def is_paired(frequency: tensor, size: tensor) -> tensor:
    """Whether the opposite frequency lies in the other half."""
    return (frequency > 0) & (2 * frequency < size)


@triton.jit
def multiplicity(frequency: tensor, size: tensor) -> tensor:
    """How many frequencies this one stands for. Padding stands for none."""
    return tl.where(is_paired(frequency, size), 2.0, tl.where(2 * frequency <= size, 1.0, 0.0))


@triton.jit
def _of_hidden(pointer: tensor, index: tensor, hidden: constexpr) -> tensor:
    return tl.load(pointer + index, index < hidden, 0.0)


@triton.jit
def normalise(
    values: tensor, index: tensor, statistics: tensor, scale: tensor, hidden: constexpr
) -> tl.tuple:
    """The normalised values of the hidden channels `index`, and the batch norm's slope."""
    inverse = _of_hidden(statistics + hidden, index, hidden)
    return (values - _of_hidden(statistics, index, hidden)) * inverse, inverse * _of_hidden(
        scale, index, hidden
    )


@triton.jit
def activate(normalised: tensor, scale: tensor, shift: tensor, L: constexpr) -> tensor:
    index = tl.arange(0, L.padded)[:, None]
    values = normalised * _of_hidden(scale, index, L.hidden) + _of_hidden(shift, index, L.hidden)
    return tl.where(values < 0, 0.0, values)  # tl.maximum would lose a NaN


@triton.jit
def norm_backward(
    grad: tensor,
    normalised: tensor,
    slope: tensor,
    index: tensor,
    sums: tensor,
    share: tensor,
    hidden: constexpr,
) -> tensor:
    """`share` is one over the bins in the batch, or 0 if the statistics are fixed."""
    scale_grad, shift_grad = (
        _of_hidden(sums + hidden, index, hidden),
        _of_hidden(sums + 2 * hidden, index, hidden),
    )
    # With fixed statistics, not even a NaN may come over from another image.
    return (grad - tl.where(share == 0, 0.0, (shift_grad + normalised * scale_grad) * share)) * slope


@triton.jit
def squeeze_rows(squeeze: tensor, channel: tensor, channels: tensor, L: constexpr) -> tensor:
    """Some channels' columns of the first conv's weight."""
    offsets, mask = hidden_address(tl.zeros((), tl.int32), channel, channels, L)
    return tl.load(squeeze + offsets, mask, 0.0)


@triton.jit
def squeeze_backward(
    grad: tensor, values: tensor, weights: tensor, parts: tensor, mask: tensor, L: constexpr
) -> tensor:
    """Stores the weight's partial gradient for some channels' `values`, and returns their gradient."""
    tl.store(parts, dot(grad, tl.trans(values), L.precision), mask)
    return dot(tl.trans(weights), grad, L.precision)


@triton.jit
def gate_values(
    expand: tensor, bias: tensor, hiddens: tensor, channel: tensor, channels: tensor, L: constexpr
) -> tl.tuple:
    """Some channels' gates, and their rows of the weight."""
    offsets, mask = address(tl.zeros((), tl.int32), channel, channels, tl.arange(0, L.padded), L.hidden)
    weights = tl.load(expand + offsets, mask, 0.0)
    logits = dot(weights, hiddens, L.precision) + tl.load(bias + channel, channel < channels, 0.0)[:, None]
    return tl.sigmoid(logits), weights


@triton.jit
def _normal_cdf(x: tensor) -> tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu_gate(t: tensor) -> tensor:
    return t * t * _normal_cdf(t)


@triton.jit
def gelu_gate_growth(t: tensor) -> tensor:
    """The derivative of gelu_gate, over t. For t ≥ 0 it lies between 1 and 2.1."""
    return 2 * _normal_cdf(t) + t * tl.exp(-0.5 * t * t) * 0.3989422804014327
