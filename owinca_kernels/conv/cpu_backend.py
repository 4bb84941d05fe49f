"""Launches csrc/conv.h. Several weights give outputs side by side."""

from enum import IntEnum

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.layout import relayout_on_cpu


class Output(IntEnum):
    SET = 0
    ADD = 1
    GATE = 2
    GATE_BACKWARD = 3


def _convolve(x: Tensor, weight: Tensor, output: Output, out: Tensor, grad: Tensor | None = None) -> Tensor:
    native.call("convolve", x, weight.contiguous(), output, grad, out)
    return out


def forward(x: Tensor, weights: list[Tensor], gated: bool, out: Tensor) -> None:
    for weight, part in zip(weights, out.split([len(weight) for weight in weights], 1), strict=True):
        _convolve(x, weight, Output.GATE if gated else Output.SET, part)


def partial_sums(x: Tensor, size: int) -> Tensor:
    return x.new_zeros((x.shape[0], size), dtype=torch.float32)


def backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], gated: bool, x_grad: Tensor, parts: tuple[Tensor, ...]
) -> None:
    """Fills x_grad and each weight's partial sums. Those and x may be slices along the second axis."""
    grads = relayout_on_cpu(grad, False).split([len(weight) for weight in weights], 1)
    for index, (weight, part) in enumerate(zip(weights, grads, strict=True)):
        outputs, inputs, side, _ = weight.shape
        if gated:
            part = _convolve(x, weight, Output.GATE_BACKWARD, x.new_empty(part.shape), part)
        adjoint = weight.unflatten(0, (x.shape[1] // inputs, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        _convolve(part, adjoint, Output.ADD if index else Output.SET, x_grad)
        native.call("convolve_weight_grad", part, x, side, parts[index].unflatten(1, (outputs, inputs, -1)))
