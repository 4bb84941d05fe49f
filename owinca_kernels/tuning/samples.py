"""Replays a recorded call on random tensors.

A model's own values can hide a fault: its norms start at 1 and 0, and an example input may be all zeros.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from owinca_kernels.dispatch import TensorSpec, list_leaves, map_arguments
from owinca_kernels.precision import widen
from owinca_kernels.tuning.recording import Call

MASKED_FRACTION = 0.2
# The gradient of |z| magnifies z's rounding error by 1/|z|, so outputs below this fraction of the mean get 0.
KINK_FRACTION = 0.25
MIN_RELU_ZERO_FRACTION = 0.01


def _create_noise(count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Normal noise on a coarse grid. Among millions of distinct values, one would straddle a ReLU's kink."""
    if dtype.is_complex:
        return torch.view_as_complex(_create_noise(2 * count, dtype.to_real(), generator).view(count, 2))
    step = 0.1237 + 0.0031 * generator.initial_seed()  # no power of two, so that every mantissa bit is used
    noise = torch.randn(count, generator=generator, device=generator.device)
    return noise.div_(step).floor_().add_(0.5).mul_(step).to(dtype)  # never 0, the kink of an absolute value


def _create_tensor(spec: TensorSpec, generator: torch.Generator) -> Tensor:
    count = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.stride, strict=True))
    if len(spec.shape) > 1 and spec.dtype != torch.bool:
        values = _create_noise(count, spec.dtype, generator)
        if len(spec.shape) == 2:  # a linear layer's weight
            values /= math.sqrt(spec.shape[1])
    else:  # a mask, a counter, or a vector, which may be a variance
        uniform = torch.rand(count, generator=generator, device=generator.device)
        values = uniform < MASKED_FRACTION if spec.dtype == torch.bool else (uniform + 0.5).to(spec.dtype)
    return values.as_strided(spec.shape, spec.stride)


def _get_storage_view(x: Tensor) -> Tensor:
    """x's whole storage, which can be changed in place even if x is an expanded tensor."""
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,))


def _get_spectrum_norm(x: Tensor) -> float:
    return math.sqrt(x.shape[2] * x.shape[3])


def _scale_spectral_gate(x: Tensor, weights: Any, *_: object) -> None:
    _get_storage_view(x).div_(_get_spectrum_norm(x))
    _get_storage_view(weights.squeeze).div_(math.sqrt(x.shape[1]))


def _clamp_masks(mask: Tensor, valid: Tensor | None, *_: object) -> None:
    for x in (mask,) if valid is None else (mask, valid):
        _get_storage_view(x).clamp_(0, 1)


# These bring an op's arguments into range, and keep its softmax or sigmoid from being flat or saturated.
_ADJUSTMENTS: dict[str, Callable[..., object]] = {
    "channel_attention": lambda q, k, v, temperature: _get_storage_view(temperature).mul_(q.shape[3] ** 0.5),
    "fft_attention": lambda x, temperature, _: _get_storage_view(temperature).mul_(_get_spectrum_norm(x)),
    "reverse_attention": lambda x, priors: _get_storage_view(priors).div_(_get_spectrum_norm(x)),
    "spectral_gate": _scale_spectral_gate,
    "structure_loss": _clamp_masks,
}


class Sample:
    """Random arguments for `call`. With `float32`, they are upcast and contiguous, and autocast is off."""

    def __init__(self, call: Call, seed: int = 0, float32: bool = False) -> None:
        self.call, self.autocast_dtype = call, None if float32 else call.spec.autocast_dtype
        self._generator = torch.Generator(call.device).manual_seed(seed)
        arguments = map_arguments(
            lambda spec: _create_tensor(spec, self._generator), TensorSpec, call.spec.arguments
        )
        if adjust := _ADJUSTMENTS.get(call.op.name):
            adjust(*arguments)
        if float32:  # on a CPU, torch's channels-last batch norm has an error of 2e-3 at two million pixels
            arguments = map_arguments(lambda x: widen(x).contiguous(), Tensor, arguments)
        self.arguments = arguments
        self.tensors = list_leaves(Tensor, self.arguments)
        for x, spec in zip(self.tensors, list_leaves(TensorSpec, call.spec.arguments), strict=True):
            x.requires_grad_(spec.requires_grad)
        self.output_gradients: list[Tensor] = []

    def run(self, backend: str) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradient of each tensor that requires one.

        The first run creates `output_gradients`, unless the caller has set them.
        """
        call, dtype = self.call, self.autocast_dtype
        autocast = torch.autocast(call.device.type, dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.set_grad_enabled(call.spec.grad_enabled), autocast:
            outputs = list_leaves(Tensor, call.op.function(*self.arguments, backend))
        leaves = [x for x in self.tensors if x.requires_grad]
        if not leaves:
            return outputs, []
        if not self.output_gradients:
            self.output_gradients = [self._create_output_gradient(output.detach()) for output in outputs]
        self.output_gradients = list(map(_match_layout, self.output_gradients, outputs))
        # Backward stays on this thread, which may be compiling kernels instead of launching them.
        with (
            torch.autocast(call.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            gradients = torch.autograd.grad(outputs, leaves, self.output_gradients, materialize_grads=True)
        return [output.detach() for output in outputs], list(gradients)

    def _create_output_gradient(self, output: Tensor) -> Tensor:
        if output.ndim == 0:  # as a gradient scaler would, this keeps a mean's gradients normal in float16
            return torch.full_like(output, 2 ** self.tensors[0].numel().bit_length())
        # Small integers are exact in every dtype.
        noise = _create_noise(output.numel(), widen(output).dtype, self._generator).mul_(2).view(output.shape)
        (torch.view_as_real(noise) if noise.is_complex() else noise).round_()
        magnitude = widen(output).abs()
        is_compared = magnitude > KINK_FRACTION * magnitude.mean()
        if (
            is_zero := magnitude == 0
        ).float().mean() > MIN_RELU_ZERO_FRACTION:  # a ReLU, which must block the gradient
            is_compared |= is_zero
        return noise * is_compared


def _match_layout(gradient: Tensor, output: Tensor) -> Tensor:
    if (gradient.dtype, gradient.stride()) == (output.dtype, output.stride()):
        return gradient
    return torch.empty_like(output).copy_(gradient)
