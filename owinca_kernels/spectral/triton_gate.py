"""The gate's two convs and its batch norm in Triton, for both ways of taking the transforms."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks, dot, inverse_sqrt, magnitude
from owinca_kernels.gpu.launch import Kernel, ceil_div, dense, fresh
from owinca_kernels.spectral.gate import Norm, Weights, sums_length
from owinca_kernels.spectral.triton_parts import (
    CHANNEL_BLOCK,
    activate,
    address,
    block_of,
    gate_values,
    gelu_gate,
    gelu_gate_growth,
    hidden_address,
    is_paired,
    load_complex,
    multiplicity,
    normalise,
    opposite,
    plan,
    squeeze_rows,
    store_complex,
)


@triton.jit
def store_moments(moments: tensor, places: tensor, mask: tensor, values: tensor, counts: tensor) -> None:
    """Each row's count, mean and sum of squared deviations. Plain squares would cancel in a flat spectrum."""
    count = tl.sum(tl.broadcast_to(counts, values.shape), 1)
    mean = tl.sum(values * counts, 1) / tl.maximum(count, 1.0)
    deviations = values - mean[:, None]
    tl.store(moments + 3 * places, count, mask)
    tl.store(moments + 3 * places + 1, mean, mask)
    tl.store(moments + 3 * places + 2, tl.sum(deviations * counts * deviations, 1), mask)


@Kernel
def spectral_squeeze(
    start: tensor,
    source: pointer_type,
    squeeze: pointer_type,
    squeezed: pointer_type,
    moments: pointer_type,
    channels: tensor,
    width: tensor,
    length: tensor,
    L: constexpr,
) -> None:
    """The first conv, on a spectrum's real part or, as it commutes with the transform, on the map."""
    program = start + tl.program_id(0)
    image, places, length = block_of(program, length, L)
    total = tl.zeros((L.padded, L.block), tl.float32)
    for chunk in range(count_blocks(channels, CHANNEL_BLOCK)):
        channel = chunk * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
        offsets, mask = address(image, channel, channels, places, length)
        if L.mode == "products":
            values = tl.load(source + offsets, mask, 0.0)
        else:
            values, _imaginary = load_complex(source, offsets, mask)
        total += dot(squeeze_rows(squeeze, channel, channels, L), values, L.precision)
    hidden_offsets, hidden_mask = hidden_address(image, places, length, L)
    tl.store(squeezed + hidden_offsets, total, hidden_mask)
    if L.mode != "products":
        counts = tl.where(places < length, multiplicity(places % (width // 2 + 1), width), 0.0)
        index = tl.arange(0, L.padded)
        store_moments(
            moments, program.to(tl.int64) * L.hidden + index, index < L.hidden, total, counts[None, :]
        )


@triton.jit
def _load_moments(
    moments: tensor, chunk: tensor, parts: tensor, hidden: tensor, block: constexpr
) -> tl.tuple:
    part = chunk * block + tl.arange(0, block)
    first, mask = moments + 3 * part.to(tl.int64) * hidden, part < parts
    return tl.load(first, mask, 0.0), tl.load(first + 1, mask, 0.0), tl.load(first + 2, mask, 0.0)


@Kernel
def spectral_statistics(
    start: tensor,
    moments: pointer_type,
    bias: pointer_type,
    updated_mean: pointer_type,
    updated_variance: pointer_type,
    updated_batches: pointer_type,
    statistics: pointer_type,
    parts: tensor,
    hidden: tensor,
    momentum: tensor,
    eps: tensor,
    training: tensor,
    block: constexpr,
) -> None:
    """A program takes one hidden channel. The conv's bias only moves the mean."""
    index = start + tl.program_id(0)
    offset = tl.load(bias + index)
    running_mean = tl.load(updated_mean + index).to(tl.float32)
    running_variance = tl.load(updated_variance + index).to(tl.float32)
    if training != 0:
        counts, sums = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
        for chunk in range(count_blocks(parts, block)):
            counted, means, _squares = _load_moments(moments + 3 * index, chunk, parts, hidden, block)
            counts += counted
            sums += counted * means
        count = tl.sum(counts)
        mean, sums = tl.sum(sums) / count, tl.zeros_like(sums)
        for chunk in range(count_blocks(parts, block)):
            counted, means, squares = _load_moments(moments + 3 * index, chunk, parts, hidden, block)
            sums += squares + counted * (means - mean) * (means - mean)
        variance = tl.sum(sums) / count
        unbiased = variance * (count / (count - 1))
        tl.store(updated_mean + index, running_mean + momentum * (mean + offset - running_mean))
        tl.store(updated_variance + index, running_variance + momentum * (unbiased - running_variance))
        if index == 0:
            tl.store(updated_batches, tl.load(updated_batches) + 1)
    else:
        mean, variance = running_mean - offset, running_variance
    tl.store(statistics + index, mean)
    tl.store(statistics + hidden + index, inverse_sqrt(variance + eps))


@triton.jit
def _whole_plane(image: tensor, channel: tensor, bins: tensor, shape: tl.tuple) -> tl.tuple:
    """The bins' offsets in [B, C, H, W], their mirror images', and whether those lie in the other half."""
    channels, height, width = shape
    u, v = bins // (width // 2 + 1), bins % (width // 2 + 1)
    rows = (image.to(tl.int64) * channels + channel)[:, None] * height
    mirrored = (rows + opposite(u, height)) * width + opposite(v, width)
    return (rows + u) * width + v, mirrored, is_paired(v, width)


@Kernel
def spectral_gate(
    start: tensor,
    squeezed: pointer_type,
    statistics: pointer_type,
    scale: pointer_type,
    shift: pointer_type,
    expand: pointer_type,
    bias: pointer_type,
    spectrum: pointer_type,
    out: pointer_type,
    channels: tensor,
    height: tensor,
    width: tensor,
    length: tensor,
    is_magnitude: tensor,
    L: constexpr,
) -> None:
    """The gated spectrum over H·W, or GELU(t)·t on the whole plane, or for the products the gate alone."""
    program, chunks = start + tl.program_id(0), count_blocks(channels, CHANNEL_BLOCK)
    channel = program % chunks * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    image, bins, length = block_of(program // chunks, length, L)
    offsets, mask = hidden_address(image, bins, length, L)
    index = tl.arange(0, L.padded)[:, None]
    normalised, _slope = normalise(tl.load(squeezed + offsets, mask, 0.0), index, statistics, scale, L.hidden)
    gates, _weights = gate_values(expand, bias, activate(normalised, scale, shift, L), channel, channels, L)
    offsets, mask = address(image, channel, channels, bins, length)
    if L.mode == "products":
        tl.store(out + offsets, gates, mask)
    else:
        real, imaginary = load_complex(spectrum, offsets, mask)
        if is_magnitude != 0:
            result = gelu_gate(gates * magnitude(real, imaginary)).to(out.dtype.element_ty)
            direct, mirrored, paired = _whole_plane(image, channel, bins, (channels, height, width))
            tl.store(out + direct, result, mask)
            tl.store(out + mirrored, result, mask & paired)
        else:
            gates *= 1 / (height.to(tl.float32) * width)
            store_complex(out, offsets, real * gates, imaginary * gates, mask)


@triton.jit
def gated_gradient(
    grad: tensor,
    spectrum: tensor,
    gates: tensor,
    place: tl.tuple,
    shape: tl.tuple,
    length: tensor,
    L: constexpr,
) -> tl.tuple:
    """The parts of the gated spectrum's gradient, and then the spectrum's own."""
    image, channel, bins = place
    channels, height, width = shape
    offsets, mask = address(image, channel, channels, bins, length)
    real, imaginary = load_complex(spectrum, offsets, mask)
    if L.mode == "magnitude":
        direct, mirrored, _paired = _whole_plane(image, channel, bins, shape)
        even = tl.load(grad + direct, mask, 0.0).to(tl.float32) + tl.load(grad + mirrored, mask, 0.0)
        factor = 0.5 * even * gates * gelu_gate_growth(gates * magnitude(real, imaginary))
        real_grad, imaginary_grad = real, imaginary
    else:
        factor = 1 / (height.to(tl.float32) * width)
        real_grad, imaginary_grad = load_complex(grad, offsets, mask)
    return real_grad * factor, imaginary_grad * factor, real, imaginary


@Kernel
def spectral_gate_backward(
    start: tensor,
    squeezed: pointer_type,
    statistics: pointer_type,
    scale: pointer_type,
    shift: pointer_type,
    expand: pointer_type,
    bias: pointer_type,
    spectrum: pointer_type,
    grad: pointer_type,
    normed_grad: pointer_type,
    parts: pointer_type,
    channels: tensor,
    height: tensor,
    width: tensor,
    pitch: tensor,
    length: tensor,
    training: tensor,
    L: constexpr,
) -> None:
    """Back to the batch norm's output. For the products, `grad` is the gate's own gradient."""
    program = start + tl.program_id(0)
    image, bins, length = block_of(program, length, L)
    hidden_offsets, hidden_mask = hidden_address(image, bins, length, L)
    index = tl.arange(0, L.padded)
    values = tl.load(squeezed + hidden_offsets, hidden_mask, 0.0)
    normalised, _slope = normalise(values, index[:, None], statistics, scale, L.hidden)
    hiddens, counts = activate(normalised, scale, shift, L), multiplicity(bins % pitch, width)
    norm_parts = parts + program.to(tl.int64) * (3 * L.hidden + channels * (L.hidden + 1))
    expand_parts = norm_parts + 3 * L.hidden
    total = tl.zeros_like(hiddens)
    for chunk in range(count_blocks(channels, CHANNEL_BLOCK)):
        channel = chunk * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
        gates, weights = gate_values(expand, bias, hiddens, channel, channels, L)
        if L.mode == "products":
            offsets, mask = address(image, channel, channels, bins, length)
            gate_grad = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
        else:
            real_grad, imaginary_grad, real, imaginary = gated_gradient(
                grad, spectrum, gates, (image, channel, bins), (channels, height, width), length, L
            )
            gate_grad = real_grad * real + imaginary_grad * imaginary
        logit_grad = gate_grad * gates * (1 - gates) * counts
        total += dot(tl.trans(weights), logit_grad, L.precision)
        places, inside = address(tl.zeros((), tl.int32), channel, channels, index, L.hidden)
        tl.store(expand_parts + places, dot(logit_grad, tl.trans(hiddens), L.precision), inside)
        tl.store(expand_parts + channels * L.hidden + channel, tl.sum(logit_grad, 1), channel < channels)
    # Reading these again leaves their registers to the loop.
    values = tl.load(squeezed + hidden_offsets, hidden_mask, 0.0)
    normalised, slope = normalise(values, index[:, None], statistics, scale, L.hidden)
    total = tl.where(activate(normalised, scale, shift, L) <= 0, 0.0, total)
    tl.store(normed_grad + hidden_offsets, total * tl.where(counts == 2, 0.5, 1.0), hidden_mask)
    bias_grad = tl.where(training == 0, tl.sum(total * slope, 1), 0.0)
    tl.store(norm_parts + index, bias_grad, index < L.hidden)
    tl.store(norm_parts + L.hidden + index, tl.sum(total * normalised, 1), index < L.hidden)
    tl.store(norm_parts + 2 * L.hidden + index, tl.sum(total, 1), index < L.hidden)


def gate_tensors(squeezed: Tensor, statistics: Tensor, weights: Weights) -> tuple[Tensor, ...]:
    """The first arguments of each kernel that computes the gate."""
    return tuple(map(dense, (squeezed, statistics, *weights[2:])))


def squeeze(source: Tensor, weights: Weights, squeezed: Tensor, width: int, mode: str) -> Tensor:
    """Fills `squeezed`. For a spectrum, it returns the moments of each block."""
    blocks, tile, length, layout = plan("spectral_squeeze", squeezed, mode)
    moments = squeezed.new_empty(0 if mode == "products" else blocks, layout.hidden, 3)
    tensors = dense(source), dense(weights.squeeze), squeezed, moments
    spectral_squeeze(blocks, tile, *tensors, source.shape[1], width, length, layout)
    return moments


def find_statistics(moments: Tensor, weights: Weights, norm: Norm, statistics: Tensor) -> None:
    (parts, hidden, _), tile = moments.shape, table.tile("spectral_statistics", 4, moments.device)
    tensors = moments, dense(weights.squeeze_bias), norm.mean, norm.variance, norm.batches, statistics
    spectral_statistics(
        hidden, tile, *tensors, parts, hidden, norm.momentum, norm.eps, int(norm.training), tile.block
    )


def apply(gate: tuple[Tensor, ...], spectrum: Tensor, out: Tensor, shape: torch.Size, mode: str) -> None:
    """`shape` is the map's."""
    is_magnitude = mode == "magnitude"  # a run-time flag of the filter's variant
    blocks, tile, length, layout = plan("spectral_gate", gate[0], "filter" if is_magnitude else mode)
    programs = blocks * ceil_div(shape[1], CHANNEL_BLOCK.value)
    spectral_gate(
        programs, tile, *gate, fresh(spectrum), fresh(out), *shape[1:], length, int(is_magnitude), layout
    )


def backward(
    gate: tuple[Tensor, ...], spectrum: Tensor, grad: Tensor, shape: torch.Size, mode: str, training: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the batch norm's output, and of the weights after `squeeze`."""
    squeezed, (_, channels, height, width) = gate[0], shape
    dtype = torch.float16 if mode == "products" else torch.float32
    entry = "spectral_gate_backward_magnitude" if mode == "magnitude" else "spectral_gate_backward"
    blocks, tile, length, layout = plan(entry, squeezed, mode, dtype)
    normed_grad, parts = (
        torch.empty_like(squeezed),
        squeezed.new_empty(blocks, sums_length(channels, layout.hidden)),
    )
    sizes = channels, height, width, length // height, length, int(training)
    spectral_gate_backward(blocks, tile, *gate, spectrum, grad, normed_grad, parts, *sizes, layout)
    return normed_grad, parts.sum(0)


def share(shape: torch.Size, training: bool) -> float:
    """Each bin's share in the batch's statistics."""
    return training / (shape[0] * shape[2] * shape[3])
