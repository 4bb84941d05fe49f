"""The flattened inverse in Triton; rows.py has its algebra.

The result is transposed, so a program walks along a band of rows in patches that are several pixels wide
both ways: its reads and its writes then cover whole sectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.channel.triton_parts import (
    Layout,
    address,
    load_matrix,
    partial_matrices,
    share,
    store_matrix,
)
from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import cosine, count_blocks, dot, over_length, sine
from owinca_kernels.gpu.launch import Kernel, alignment, ceil_div, dense, empty, padded, planned, precision
from owinca_kernels.precision import widen
from owinca_kernels.spectral.product_shapes import fits
from owinca_kernels.spectral.triton_basis import (
    ACROSS,
    create_rounded_basis,
    get_row_alignment,
    get_tile_side,
    load_waves,
)
from owinca_kernels.spectral.triton_parts import multiplicity

BAND = tl.constexpr(8)


@triton.jit
def _turns(y: tensor, frequency: tensor, height: tensor, width: tensor) -> tensor:
    """The angle by which a bin of row y turns."""
    return y.to(tl.float32) / height * ((2 * frequency - width).to(tl.float32) / width) * 0.5


@Kernel
def fft_turn_rows(
    start: tensor,
    spectrum: pointer_type,
    turned: pointer_type,
    offsets: pointer_type,
    count: tensor,
    height: tensor,
    width: tensor,
    block: constexpr,
    backward: constexpr,
) -> None:
    """Turns and normalises each bin. Forward it writes `offsets`; backward it reads their gradient."""
    bins = width // 2 + 1
    first = (start + tl.program_id(0)).to(tl.int64) * block
    present = first + tl.arange(0, block) < count
    # Only this block's first bin needs a 64-bit division.
    local = (first % bins).to(bins.dtype) + tl.arange(0, block)
    frequency, row = local % bins, first // bins + local // bins
    y = ((first // bins % height).to(height.dtype) + local // bins) % height
    turns = _turns(y, frequency, height, width)
    pairs = 2 * (first + tl.arange(0, block))[:, None] + tl.arange(0, 2)
    real, imaginary = tl.split(tl.load(spectrum + pairs, present[:, None], 0.0))
    scale = 1 / width.to(tl.float32)
    along, across = cosine(turns) * scale, sine(turns) * scale
    mean = frequency == 0
    if backward:
        lifted = tl.load(offsets + row, present & mean, 0.0) * -across
        across = -across
    else:
        tl.store(offsets + row, real * -across, present & mean)
        lifted = 0.0
    across = tl.where(mean, 0.0, across)
    real, imaginary = real * along - imaginary * across + lifted, real * across + imaginary * along
    # cuFFT leaves the result undefined unless the first and the Nyquist bin are real.
    imaginary = tl.where(mean | (2 * frequency == width), 0.0, imaginary)
    tl.store(turned + pairs, tl.join(real, imaginary), present[:, None])


@Kernel
def fft_shift_rows(
    start: tensor,
    x: pointer_type,
    grad: pointer_type,
    basis: pointer_type,
    offsets: pointer_type,
    out: pointer_type,
    count: tensor,
    height: tensor,
    width: tensor,
    backward: tensor,
    side: constexpr,
    align: constexpr,
    block: constexpr,
) -> None:
    """fft_turn_rows and the FFTs around it, as two float16 products, on rows scaled to their peaks.

    Forward it reads `x`, and backward `grad`. Their dtypes differ, so one pointer would need two variants.
    """
    first, width = (start + tl.program_id(0)).to(tl.int64) * block, width // align * align
    row, column = tl.arange(0, block), tl.arange(0, side)
    # Cosines and sines alternate. A row that fills the tile has its last cosine in place of the first sine.
    last = ((column == 1) & (width == side))[None, :]
    is_sine, frequency = tl.where(last, 0, column % 2), tl.where(last, side // 2, column // 2)
    waves = load_waves(basis, ACROSS, is_sine, frequency, column[:, None])
    present, y = first + row < count, ((first % height).to(height.dtype) + row) % height
    places, inside = row[:, None] * width + column, present[:, None] & (column < width)
    if backward == 0:
        values = tl.load(x + first * width + places, inside, 0.0).to(tl.float32)
    else:
        values = tl.load(grad + first * width + places, inside, 0.0)
    scale = 1 / width.to(tl.float32)
    lift = sine(y.to(tl.float32) / height * 0.5) * scale
    if backward == 0:
        tl.store(offsets + first + row, tl.sum(values, 1) * lift, present)
    peak = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None]
    sums = tl.dot((values * (1 / peak)).to(tl.float16), waves)
    cosines, sines = tl.split(tl.reshape(sums, (block, side // 2, 2)))
    frequency = tl.arange(0, side // 2)[None, :]
    turns = _turns(tl.where(backward == 0, y, -y)[:, None], frequency, height, width)
    weight = multiplicity(frequency, width) * scale
    along, across = cosine(turns), tl.where(frequency == 0, 0.0, sine(turns))
    turned_cosines = (cosines * along + sines * across) * weight
    turned_sines = tl.where(frequency == 0, sines, sines * along - cosines * across) * weight
    turned = tl.reshape(tl.join(turned_cosines.to(tl.float16), turned_sines.to(tl.float16)), (block, side))
    result = tl.dot(turned, tl.trans(waves)) * peak
    if backward != 0:
        result += (tl.load(offsets + first + row, present, 0.0) * lift)[:, None]
    tl.store(out + first * width + places, result, inside)


def _shift_rows(x: Tensor, offsets: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
    """`dtype` is the map's."""
    height, width = x.shape[3:]
    # Where the result is near zero, its gradient magnifies the products' rounding past float16's own.
    if dtype == torch.bfloat16 and fits(dtype, x.device, width):
        out, count, side = empty(x, torch.float32), offsets.numel(), get_tile_side(width)
        tile = table.tile("fft_shift_rows", side, x.device)
        arguments = count, height, width, int(backward), side, get_row_alignment(width), tile.block
        sources = (x.new_empty(0, dtype=dtype), dense(x)) if backward else (dense(x), out.new_empty(0))
        tensors = *sources, create_rounded_basis(x.device, width, width), offsets, out
        fft_shift_rows(ceil_div(count, tile.block), tile, *tensors, *arguments)
        return out
    spectrum = torch.fft.rfft(widen(x))
    turned, count = spectrum.new_empty(spectrum.shape), spectrum.numel()
    tile = table.tile("fft_turn_rows", 8, x.device)
    spectra = dense(spectrum), dense(turned)
    fft_turn_rows(
        ceil_div(count, tile.block), tile, *spectra, offsets, count, height, width, tile.block, backward
    )
    return torch.fft.irfft(turned, width, norm="forward").contiguous()


@triton.jit
def _inverse_dft(L: constexpr) -> tl.tuple:
    """The inverse DFT matrix, and the inverse DFT of i/c.

    Here and below, a complex tile has 2c rows: each channel's real part, then its imaginary part.
    """
    row, k = tl.arange(0, 2 * L.padded)[:, None], tl.arange(0, L.padded)[None, :]
    j, phase = row // 2, (row % 2).to(tl.float32) * -0.25
    scale = tl.where((j < L.channels) & (k < L.channels), 1 / L.channels, 0.0)
    turns = (j * k % L.channels).to(tl.float32) * (1 / L.channels)
    return cosine(turns + phase) * scale, tl.where(row == 1, scale, 0.0)


@triton.jit
def _channel_map(weights: tensor, head: tensor, exact: constexpr, L: constexpr) -> tensor:
    """The inverse DFT of weights + i/c. Its terms nearly cancel, so it keeps float32's precision."""
    dft, constant = _inverse_dft(L)
    return dot(dft, load_matrix(weights, head, L)[0], exact) + constant


@triton.jit
def _multiply_by_i(x: tensor, L: constexpr) -> tensor:
    real, imaginary = tl.split(tl.permute(tl.reshape(x, (L.padded, 2, L.block)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(-imaginary, real), (0, 2, 1)), x.shape)


@triton.jit
def _lengths(parts: tensor, L: constexpr) -> tensor:
    return tl.sqrt(tl.sum(tl.reshape(parts * parts, (L.padded, 2, L.block)), 1))


@triton.jit
def _patch(
    head: tensor, band: tensor, patch: tensor, size: tl.tuple, transposed: constexpr, L: constexpr
) -> tl.tuple:
    """Offsets and mask of a patch of [heads, c, H, W], or of [heads, c, W, H] in that map's own order."""
    wide: constexpr = L.block // BAND
    height, width = size[0] // L.align * L.align, size[1] // L.align * L.align
    index = tl.arange(0, L.block)
    if transposed:
        y, x = band * BAND + index % BAND, index // BAND + patch * wide
        columns = x.to(tl.int64) * height + y
    else:
        y, x = band * BAND + index // wide, index % wide + patch * wide
        columns = y.to(tl.int64) * width + x
    return address(head, columns, (y < height) & (x < width), height.to(tl.int64) * width, L)


@triton.jit
def _transpose(x: tensor, rows: constexpr, L: constexpr) -> tensor:
    x = tl.reshape(x, (L.padded, rows, L.block // rows))
    return tl.reshape(tl.permute(x, (0, 2, 1)), (L.padded, L.block))


@triton.jit
def _band_offsets(offsets: tensor, head: tensor, band: tensor, height: tensor, L: constexpr) -> tensor:
    """Each row's offset, repeated across a patch."""
    y = band * BAND + tl.arange(0, L.block) // (L.block // BAND)
    places, mask = address(head, y, y < height, height, L)
    return tl.load(offsets + places, mask, 0.0)


@Kernel
def fft_flattened(
    start: tensor,
    weights: pointer_type,
    rows: pointer_type,
    offsets: pointer_type,
    out: pointer_type,
    height: tensor,
    width: tensor,
    exact: constexpr,
    L: constexpr,
) -> None:
    _program, head, band = share(start, count_blocks(height, BAND))
    matrix = _channel_map(weights, head, exact, L)
    bias = -_multiply_by_i(dot(matrix, _band_offsets(offsets, head, band, height, L), L.precision), L)
    for patch in range(count_blocks(width, L.block // BAND)):
        places, mask = _patch(head, band, patch, (height, width), False, L)
        length = _lengths(dot(matrix, tl.load(rows + places, mask, 0.0), L.precision) + bias, L)
        places, mask = _patch(head, band, patch, (height, width), True, L)
        tl.store(out + places, _transpose(length.to(out.dtype.element_ty), BAND, L), mask)


@Kernel
def fft_flattened_backward(
    start: tensor,
    grad: pointer_type,
    weights: pointer_type,
    rows: pointer_type,
    offsets: pointer_type,
    weight_grad: pointer_type,
    rows_grad: pointer_type,
    offsets_grad: pointer_type,
    height: tensor,
    width: tensor,
    exact: constexpr,
    L: constexpr,
) -> None:
    program, head, band = share(start, count_blocks(height, BAND))
    matrix = _channel_map(weights, head, exact, L)
    bias = -_multiply_by_i(dot(matrix, _band_offsets(offsets, head, band, height, L), L.precision), L)
    bias_grad, matrix_grad = tl.zeros_like(bias), tl.zeros_like(matrix)
    for patch in range(count_blocks(width, L.block // BAND)):
        places, mask = _patch(head, band, patch, (height, width), True, L)
        grads = _transpose(tl.load(grad + places, mask, 0.0), L.block // BAND, L)
        places, mask = _patch(head, band, patch, (height, width), False, L)
        values = tl.load(rows + places, mask, 0.0)
        parts = dot(matrix, values, L.precision) + bias
        ratio = over_length(grads, _lengths(parts, L))
        parts = tl.reshape(tl.reshape(parts, (L.padded, 2, L.block)) * ratio[:, None, :], parts.shape)
        bias_grad += parts
        matrix_grad += dot(parts, tl.trans(values), L.precision)
        tl.store(rows_grad + places, dot(tl.trans(matrix), parts, L.precision), mask)

    bias_grad = _multiply_by_i(bias_grad, L)
    spread = dot(tl.trans(matrix), bias_grad, L.precision)
    y = band * BAND + tl.arange(0, BAND)
    band_places, band_mask = address(head, y, y < height, height, L)
    tl.store(
        offsets_grad + band_places,
        tl.sum(tl.reshape(spread, (L.padded, BAND, L.block // BAND)), 2),
        band_mask,
    )
    # Loading the offsets again leaves their registers to the loop.
    matrix_grad += dot(bias_grad, tl.trans(_band_offsets(offsets, head, band, height, L)), L.precision)
    store_matrix(weight_grad, program, (dot(tl.trans(_inverse_dft(L)[0]), matrix_grad, exact),), L)


@planned
def _plan(name: str, rows: Tensor, dtype: torch.dtype) -> tuple[int, table.Tile, tuple[object, ...]]:
    batch, heads, channels, height, width = rows.shape
    products = precision(rows.device, dtype)
    align = min(alignment(height, dtype.itemsize), alignment(width, dtype.itemsize))
    # These kernels are short of registers. Three-pass TF32 takes more, and so do narrow loads' addresses.
    tile = table.tile(name, padded(channels) * (8 if products == "tf32x3" or align == 1 else 4), rows.device)
    layout = Layout(channels, padded(channels), 1, tile.block, align, products)
    programs = batch * heads * ceil_div(height, BAND.value)
    exact = "tf32x3" if products == "tf32" else products
    return programs, tile, (height, width, exact, layout)


def _launch(kernel: Kernel, name: str, rows: Tensor, dtype: torch.dtype, *tensors: Tensor) -> None:
    programs, tile, arguments = _plan(name, rows, dtype)
    kernel(programs, tile, *map(dense, tensors), *arguments)


def flattened(weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    offsets = x.new_empty(x.shape[:4], dtype=torch.float32)
    rows, out = _shift_rows(x, offsets, x.dtype, False), x.new_empty(x.mT.shape)
    _launch(fft_flattened, "fft_flattened", rows, x.dtype, weights, rows, offsets, out)
    return out, rows, offsets


def flattened_backward(grad: Tensor, weights: Tensor, rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    weight_grad = partial_matrices(rows, ceil_div(rows.shape[3], BAND.value))
    rows_grad, offsets_grad = rows.new_empty(rows.shape), offsets.new_empty(offsets.shape)
    tensors = grad, weights, rows, offsets, weight_grad, rows_grad, offsets_grad
    _launch(fft_flattened_backward, "fft_flattened_backward", rows, grad.dtype, *tensors)
    return weight_grad, _shift_rows(rows_grad, offsets_grad, grad.dtype, True)
