"""The gated spectrum in plain PyTorch. Kernel backends supply the two passes with these signatures."""

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.fourier import mirror
from owinca_kernels.precision import widen
from owinca_kernels.spectral import hidden as hidden_channels
from owinca_kernels.spectral.gate import Norm, Weights, empty_signs, magnitude_dtype
from owinca_kernels.spectral.reference import gelu_gate


def gate_values(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    matrix = weight.flatten(1).expand(hidden.shape[0], -1, -1)
    return torch.baddbmm(bias[:, None], matrix, hidden.flatten(2)).sigmoid_()


def transform(x: Tensor) -> Tensor:
    return torch.fft.rfft2(widen(x).contiguous()).contiguous()


def invert(spectrum: Tensor, width: int) -> Tensor:
    """irfft2, not normalised."""
    return torch.fft.irfft2(spectrum, (spectrum.shape[2], width), norm="forward").contiguous()


def forward(
    x: Tensor, weights: Weights, norm: Norm, magnitude: bool, tracked: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and for the backward pass the half spectrum, `squeezed`, `statistics` and the signs."""
    (height, width), spectrum = x.shape[2:], transform(x)
    squeezed, statistics = hidden_channels.squeeze(
        spectrum.real.flatten(2).contiguous(), weights, norm, width
    )
    hidden = hidden_channels.activate(squeezed, statistics, weights)
    gates, signs = (
        gate_values(hidden, weights.expand, weights.expand_bias).view(spectrum.shape),
        empty_signs(x, False),
    )
    if magnitude:
        half = gelu_gate(gates.mul_(torch.hypot(spectrum.real, spectrum.imag))).to(magnitude_dtype(x.dtype))
        out = torch.cat([half, mirror(half[..., 1 : (width + 1) // 2], (2,)).flip(3)], 3)
    else:
        out = invert(spectrum * gates.div_(height * width), width)
        signs = out.sign().to(torch.int8) if tracked else signs
        out = out.abs_().to(x.dtype)
    return out, spectrum, squeezed, statistics, signs


def _magnitude_backward(grad: Tensor, spectrum: Tensor, gates: Tensor) -> Tensor:
    """The gradient of the gated spectrum."""
    columns, length = spectrum.shape[3], torch.hypot(spectrum.real, spectrum.imag)
    even, gated = (grad[..., :columns] + mirror(grad)[..., :columns]).div_(2), gates * length
    slope = torch.ops.aten.gelu_backward(even * gated, gated).addcmul_(even, F.gelu(gated))
    return spectrum * slope.div_(length).masked_fill_(length == 0, 0)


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
    """The gradients of x, in `dtype`, of the first conv's weight, and of the other weights."""
    (height, width), grad = grad.shape[2:], widen(grad)
    hidden = hidden_channels.activate(squeezed, statistics, weights)
    gates = gate_values(hidden, weights.expand, weights.expand_bias).view(spectrum.shape)
    if magnitude:
        incoming = _magnitude_backward(grad, spectrum, gates)
    else:
        incoming = transform((grad * signs).div_(height * width))
    real = spectrum.real.contiguous()
    gate_grad = (incoming.real * real).addcmul_(incoming.imag, spectrum.imag)
    logit_grad = torch.ops.aten.sigmoid_backward(gate_grad, gates).flatten(2)
    squeezed_grad, squeeze_grad, sums = hidden_channels.backward(
        logit_grad, real.flatten(2), squeezed, statistics, hidden, weights, training, width
    )
    real_grad = hidden_channels.product(weights.squeeze.flatten(1).T, squeezed_grad).view(spectrum.shape)
    return invert(incoming.mul_(gates).add_(real_grad), width).to(dtype), squeeze_grad, sums
