"""The gated spectrum in Triton, between torch's FFTs. torch_backend.py says what each pass gives.

The gate is computed where it is used, and never stored.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, pointer_type, tensor

from owinca_kernels.gpu import table
from owinca_kernels.gpu.arithmetic import count_blocks
from owinca_kernels.gpu.launch import Kernel, alignment, ceil_div, dense, empty, fresh
from owinca_kernels.spectral import triton_gate
from owinca_kernels.spectral.gate import Norm, Weights, empty_output, empty_signs
from owinca_kernels.spectral.torch_backend import invert, transform
from owinca_kernels.spectral.triton_gate import gate_tensors, gated_gradient
from owinca_kernels.spectral.triton_parts import (
    CHANNEL_BLOCK,
    activate,
    address,
    block_of,
    gate_values,
    hidden_address,
    multiplicity,
    norm_backward,
    normalise,
    plan,
    squeeze_backward,
    squeeze_rows,
    store_complex,
)


@Kernel
def spectral_rectify(
    start: tensor,
    x: pointer_type,
    signs: pointer_type,
    out: pointer_type,
    count: tensor,
    align: constexpr,
    block: constexpr,
    backward: constexpr,
) -> None:
    """x times its signs, which the forward pass finds and may write, and the backward pass reads."""
    index = (start + tl.program_id(0)).to(tl.int64) * block + tl.arange(0, block)
    mask = index < count // align * align
    values = tl.load(x + index, mask, 0.0).to(tl.float32)
    if backward:
        values *= tl.load(signs + index, mask, 0).to(tl.float32)
    else:
        if signs is not None:
            tl.store(signs + index, (values > 0).to(tl.int8) - (values < 0).to(tl.int8), mask)
        values = tl.abs(values)
    tl.store(out + index, values, mask)


def _rectify(x: Tensor, signs: Tensor | None, out: Tensor, backward: bool) -> Tensor:
    count, tile = x.numel(), table.tile("spectral_rectify", 4, x.device)
    programs, align = ceil_div(count, tile.block), alignment(count, 1)
    spectral_rectify(programs, tile, dense(x), signs, out, count, align, tile.block, backward)
    return out


@Kernel
def spectral_spectrum_backward(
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
    sums: pointer_type,
    squeeze: pointer_type,
    spectrum_grad: pointer_type,
    parts: pointer_type,
    channels: tensor,
    height: tensor,
    width: tensor,
    length: tensor,
    share: tensor,
    L: constexpr,
) -> None:
    """The spectrum's whole gradient: through the product with the gate, and through the gate itself."""
    program = start + tl.program_id(0)
    image, bins, length = block_of(program, length, L)
    hidden_offsets, hidden_mask = hidden_address(image, bins, length, L)
    index, values = tl.arange(0, L.padded)[:, None], tl.load(squeezed + hidden_offsets, hidden_mask, 0.0)
    normalised, slope = normalise(values, index, statistics, scale, L.hidden)
    hiddens, squeezed_grad = (
        activate(normalised, scale, shift, L),
        tl.load(normed_grad + hidden_offsets, hidden_mask, 0.0),
    )
    squeezed_grad = norm_backward(squeezed_grad, normalised, slope, index, sums, share, L.hidden)
    counts = multiplicity(bins % (width // 2 + 1), width)
    for chunk in range(count_blocks(channels, CHANNEL_BLOCK)):
        channel = chunk * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
        gates, _weights = gate_values(expand, bias, hiddens, channel, channels, L)
        real_grad, imaginary_grad, real, _imaginary = gated_gradient(
            grad, spectrum, gates, (image, channel, bins), (channels, height, width), length, L
        )
        weights = squeeze_rows(squeeze, channel, channels, L)
        places, inside = hidden_address(program, channel, channels, L)
        through_gate = squeeze_backward(squeezed_grad, real * counts, weights, parts + places, inside, L)
        offsets, mask = address(image, channel, channels, bins, length)
        store_complex(spectrum_grad, offsets, real_grad * gates + through_gate, imaginary_grad * gates, mask)


def forward(
    x: Tensor, weights: Weights, norm: Norm, magnitude: bool, tracked: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    spectrum, hidden, mode = transform(x), weights.scale.shape[0], "magnitude" if magnitude else "filter"
    squeezed = weights.scale.new_empty(x.shape[0], hidden, spectrum.shape[2] * spectrum.shape[3])
    statistics, out = weights.scale.new_empty(2, hidden), empty_output(x, magnitude)
    moments = triton_gate.squeeze(spectrum, weights, squeezed, x.shape[3], "filter")
    triton_gate.find_statistics(moments, weights, norm, statistics)
    gated, signs = out if magnitude else empty(spectrum), empty_signs(x, tracked and not magnitude)
    triton_gate.apply(gate_tensors(squeezed, statistics, weights), spectrum, gated, x.shape, mode)
    if not magnitude:
        _rectify(invert(gated, x.shape[3]), signs if tracked else None, out, False)
    return out, spectrum, squeezed, statistics, signs


def backward(
    grad: Tensor,
    weights: Weights,
    spectrum: Tensor,
    squeezed: Tensor,
    statistics: Tensor,
    signs: Tensor,
    training: bool,
    magnitude: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, mode = grad.shape, "magnitude" if magnitude else "filter"
    if not magnitude:
        grad = transform(_rectify(grad, dense(signs), empty(grad, torch.float32), True))
    gate, incoming = gate_tensors(squeezed, statistics, weights), (dense(spectrum), dense(grad))
    normed_grad, sums = triton_gate.backward(gate, *incoming, shape, mode, training)
    blocks, tile, length, layout = plan("spectral_spectrum_backward", squeezed, mode)
    spectrum_grad, parts = empty(spectrum), sums.new_empty(blocks, *weights.squeeze.shape)
    tensors = *gate, *incoming, normed_grad, sums, dense(weights.squeeze), fresh(spectrum_grad), parts
    share = triton_gate.share(shape, training)
    spectral_spectrum_backward(blocks, tile, *tensors, *shape[1:], length, share, layout)
    return invert(spectrum_grad, shape[3]).to(dtype), parts.sum(0), sums
