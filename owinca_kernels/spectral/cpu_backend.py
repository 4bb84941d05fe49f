"""The gated spectrum, by csrc/spectral.h. torch_backend.py says what each pass gives."""

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.spectral import hidden as hidden_channels
from owinca_kernels.spectral.gate import Norm, Weights, empty_output, empty_signs


def empty_spectrum(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    return x.new_empty(batch, channels, 2, height * (width // 2 + 1), dtype=torch.float32)


def forward(
    x: Tensor, weights: Weights, norm: Norm, magnitude: bool, tracked: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    width, spectrum = x.shape[3], empty_spectrum(x)
    native.call("spectral_transform", x.flatten(2), width, spectrum)
    squeezed, statistics = hidden_channels.squeeze(spectrum[:, :, 0], weights, norm, width)
    hidden = hidden_channels.activate(squeezed, statistics, weights)
    out, signs = empty_output(x, magnitude), empty_signs(x, tracked and not magnitude)
    arguments = spectrum, hidden, weights.expand.flatten(1), weights.expand_bias, width, out.flatten(2)
    if magnitude:
        native.call("spectral_magnitude", *arguments)
    else:
        native.call("spectral_filter", *arguments, signs.flatten(2) if tracked else None)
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
    width, real = grad.shape[3], spectrum[:, :, 0]
    hidden = hidden_channels.activate(squeezed, statistics, weights)
    spectrum_grad, logit_grad = spectrum.new_empty(spectrum.shape), real.new_empty(real.shape)
    incoming = grad.flatten(2), None if magnitude else signs.flatten(2)
    gate = hidden, weights.expand.flatten(1), weights.expand_bias
    native.call("spectral_gate_backward", *incoming, spectrum, *gate, width, spectrum_grad, logit_grad)
    squeezed_grad, squeeze_grad, sums = hidden_channels.backward(
        logit_grad, real, squeezed, statistics, hidden, weights, training, width
    )
    del logit_grad  # so that x's gradient can take its memory
    x_grad, matrix = grad.new_empty(grad.shape, dtype=dtype), weights.squeeze.flatten(1).T
    native.call("spectral_invert", spectrum_grad, squeezed_grad, matrix, width, x_grad.flatten(2))
    return x_grad, squeeze_grad, sums
