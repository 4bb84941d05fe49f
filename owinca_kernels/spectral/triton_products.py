"""The gated spectrum of a small half-precision map, with no FFT call. triton_plane.py takes the planes.

The hidden channels are squeezed from the map and transformed here, with float32's precision: a rounded value
could fall on the wrong side of the ReLU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, dot
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, empty
from owinca_kernels.spectral import triton_basis, triton_gate, triton_plane
from owinca_kernels.spectral.gate import Norm, Weights, empty_output, magnitude_dtype
from owinca_kernels.spectral.product_shapes import Saved, empty_saved
from owinca_kernels.spectral.triton_basis import ACROSS, DOWN, bin_address, half_plane_pitch, load_waves
from owinca_kernels.spectral.triton_gate import gate_tensors, store_moments
from owinca_kernels.spectral.triton_parts import (
    CHANNEL_BLOCK,
    address,
    block_of,
    hidden_address,
    multiplicity,
    norm_backward,
    normalise,
    plan,
    squeeze_backward,
    squeeze_rows,
)

EXACT = tl.constexpr("tf32x3")
COLUMN_STEP = tl.constexpr(16)  # more would spill


@triton.jit
def _square(program: tensor, height: tensor, width: tensor, block: constexpr) -> tl.tuple:
    """The plane of a program's square, the square's number in it, their count, and its rows and columns."""
    across = count_blocks(width, block)
    squares = count_blocks(height, block) * across
    square, side = program % squares, tl.arange(0, block)
    return (
        program // squares,
        square,
        squares,
        square // across * block + side,
        square % across * block + side,
    )


@Kernel
def spectral_hidden(
    start: tensor,
    maps: pointer_type,
    basis: pointer_type,
    squeezed: pointer_type,
    moments: pointer_type,
    hidden: tensor,
    height: tensor,
    width: tensor,
    block: constexpr,
) -> None:
    """Re fft2 of the hidden maps, and its moments, for a square of frequencies."""
    plane, square, squares, u, v = _square(start + tl.program_id(0), height // 2 + 1, width // 2 + 1, block)
    cc, ss = tl.zeros((block, block), tl.float32), tl.zeros((block, block), tl.float32)
    for left in range(0, width, COLUMN_STEP):
        x = left + tl.arange(0, COLUMN_STEP)
        cosines, sines = (
            tl.zeros((block, COLUMN_STEP), tl.float32),
            tl.zeros((block, COLUMN_STEP), tl.float32),
        )
        for top in range(0, height, block):
            y = top + tl.arange(0, block)
            pixels, inside = address(plane, y, height, x, width)
            values = tl.load(maps + pixels, inside, 0.0)
            cosines += dot(load_waves(basis, DOWN, 0, u[:, None], y[None, :]), values, EXACT)
            sines += dot(load_waves(basis, DOWN, 1, u[:, None], y[None, :]), values, EXACT)
        cc += dot(cosines, load_waves(basis, ACROSS, 0, v[None, :], x[:, None]), EXACT)
        ss += dot(sines, load_waves(basis, ACROSS, 1, v[None, :], x[:, None]), EXACT)
    pitch = half_plane_pitch(width)
    for mirrored in tl.static_range(2):
        real = cc + ss if mirrored else cc - ss
        offsets, _readable, writable = bin_address(u, v, height, pitch, mirrored)
        tl.store(squeezed + plane.to(tl.int64) * (height * pitch) + offsets, real, writable)
        counts = tl.reshape(tl.where(writable, multiplicity(v, width)[None, :], 0.0), (1, block * block))
        part = ((plane // hidden).to(tl.int64) * squares + square) * 2 + mirrored
        place = part * hidden + plane % hidden + tl.arange(0, 1)
        store_moments(moments, place, None, tl.reshape(real, (1, block * block)), counts)


@Kernel
def spectral_hidden_backward(
    start: tensor,
    squeezed: pointer_type,
    statistics: pointer_type,
    scale: pointer_type,
    normed_grad: pointer_type,
    sums: pointer_type,
    basis: pointer_type,
    maps_grad: pointer_type,
    hidden: tensor,
    height: tensor,
    width: tensor,
    share: tensor,
    block: constexpr,
) -> None:
    """Back through the batch norm and the transform, to a square of a hidden map's pixels."""
    plane, _square_number, _squares, y, x = _square(start + tl.program_id(0), height, width, block)
    pitch, index = half_plane_pitch(width), plane % hidden
    first, total = plane.to(tl.int64) * (height * pitch), tl.zeros((block, block), tl.float32)
    for top in range(0, height // 2 + 1, block):
        u = top + tl.arange(0, block)
        cosines, sines = tl.zeros_like(total), tl.zeros_like(total)
        for left in range(0, width // 2 + 1, block):
            v = left + tl.arange(0, block)
            cc, ss = tl.zeros_like(total), tl.zeros_like(total)
            for mirrored in tl.static_range(2):
                offsets, readable, _writable = bin_address(u, v, height, pitch, mirrored)
                values = tl.load(squeezed + first + offsets, readable, 0.0)
                normalised, slope = normalise(values, index, statistics, scale, hidden)
                grad = tl.load(normed_grad + first + offsets, readable, 0.0)
                grad = norm_backward(grad, normalised, slope, index, sums, share, hidden)
                grad *= multiplicity(u, height)[:, None] * (multiplicity(v, width) * 0.5)
                cc += grad
                ss += grad if mirrored else -grad
            cosines += dot(cc, load_waves(basis, ACROSS, 0, v[:, None], x[None, :]), EXACT)
            sines += dot(ss, load_waves(basis, ACROSS, 1, v[:, None], x[None, :]), EXACT)
        total += dot(load_waves(basis, DOWN, 0, u[None, :], y[:, None]), cosines, EXACT)
        total += dot(load_waves(basis, DOWN, 1, u[None, :], y[:, None]), sines, EXACT)
    pixels, inside = address(plane, y, height, x, width)
    tl.store(maps_grad + pixels, total, inside)


@Kernel
def spectral_squeeze_backward(
    start: tensor,
    maps_grad: pointer_type,
    x: pointer_type,
    squeeze: pointer_type,
    direct_grad: pointer_type,
    x_grad: pointer_type,
    parts: pointer_type,
    channels: tensor,
    length: tensor,
    L: constexpr,
) -> None:
    """Adds the gradient through the gate to the one through the product with it."""
    program, chunks = start + tl.program_id(0), count_blocks(channels, CHANNEL_BLOCK)
    channel = program % chunks * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    image, pixels, length = block_of(program // chunks, length, L)
    offsets, mask = hidden_address(image, pixels, length, L)
    grad, weights = tl.load(maps_grad + offsets, mask, 0.0), squeeze_rows(squeeze, channel, channels, L)
    offsets, mask = address(image, channel, channels, pixels, length)
    places, inside = hidden_address(program // chunks, channel, channels, L)
    through_gate = squeeze_backward(grad, tl.load(x + offsets, mask, 0.0), weights, parts + places, inside, L)
    tl.store(x_grad + offsets, through_gate + tl.load(direct_grad + offsets, mask, 0.0).to(tl.float32), mask)


def _empty_maps(x: Tensor, hidden: int) -> Tensor:
    return x.new_empty(x.shape[0], hidden, x.shape[2] * x.shape[3], dtype=torch.float32)


def forward(x: Tensor, weights: Weights, norm: Norm, magnitude: bool, tracked: bool) -> tuple[Tensor, ...]:
    x, (batch, _, height, width), hidden = dense(x), x.shape, weights.scale.shape[0]
    saved, maps = empty_saved(x, hidden, tracked and not magnitude), _empty_maps(x, hidden)
    triton_basis.fill(saved.basis, saved.rounded_basis, height, width)
    triton_gate.squeeze(x, weights, maps, width, "products")

    tile = table.tile("spectral_hidden", 4, x.device)
    squares = batch * ceil_div(height // 2 + 1, tile.block) * ceil_div(width // 2 + 1, tile.block)
    moments = maps.new_empty(2 * squares, hidden, 3)
    tensors = maps, saved.basis, saved.squeezed, moments
    spectral_hidden(squares * hidden, tile, *tensors, hidden, height, width, tile.block)
    triton_gate.find_statistics(moments, weights, norm, saved.statistics)

    gate, out = gate_tensors(saved.squeezed, saved.statistics, weights), empty_output(x, magnitude)
    triton_gate.apply(gate, saved.gates, saved.gates, x.shape, "products")
    triton_plane.forward(x, saved, out, magnitude)
    return out, *saved


def backward(
    grad: Tensor, x: Tensor, weights: Weights, saved: Saved, training: bool, magnitude: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x, (batch, channels, height, width), hidden = dense(x), x.shape, weights.scale.shape[0]
    gate_grad, direct_grad = empty(saved.gates, magnitude_dtype(x.dtype)), empty(x)
    triton_plane.backward(dense(grad), x, saved, gate_grad, direct_grad, magnitude)
    gate = gate_tensors(saved.squeezed, saved.statistics, weights)
    normed_grad, sums = triton_gate.backward(gate, gate_grad, gate_grad, x.shape, "products", training)

    tile, maps_grad = table.tile("spectral_hidden_backward", 4, x.device), _empty_maps(x, hidden)
    programs = batch * hidden * ceil_div(height, tile.block) * ceil_div(width, tile.block)
    tensors = *gate[:3], normed_grad, sums, dense(saved.basis), maps_grad
    share = triton_gate.share(x.shape, training)
    spectral_hidden_backward(programs, tile, *tensors, hidden, height, width, share, tile.block)

    blocks, tile, length, layout = plan("spectral_squeeze_backward", maps_grad, "products")
    x_grad, parts = empty(x), sums.new_empty(blocks, *weights.squeeze.shape)
    tensors = maps_grad, x, dense(weights.squeeze), direct_grad, x_grad, parts
    programs = blocks * ceil_div(channels, CHANNEL_BLOCK.value)
    spectral_squeeze_backward(programs, tile, *tensors, channels, length, layout)
    return x_grad, parts.sum(0), sums
