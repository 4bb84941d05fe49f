"""Launches csrc/layer_norm.h and batch_norm.h."""

import torch
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.layout import is_channels_last, relayout_on_cpu


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    native.call("layer_norm", x.flatten(2), weight, bias, eps, out.flatten(2))
    return out


def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x's gradient, and partial sums of the weight's and the bias's, as [S, 2, C]."""
    grad, x_grad = relayout_on_cpu(grad, False), x.new_empty(x.shape)
    sums = weight.new_empty(x.shape[0] * native.tiles(x.shape[2] * x.shape[3]), 2, x.shape[1])
    native.call("layer_norm_backward", grad.flatten(2), x.flatten(2), weight, eps, x_grad.flatten(2), sums)
    return x_grad, sums


def _rows(x: Tensor | None, last: bool) -> Tensor | None:
    if x is None:
        return None
    return x.permute(0, 2, 3, 1).reshape(1, -1, x.shape[1]) if last else x.flatten(2)


def _partial_sums(x: Tensor, last: bool) -> Tensor:
    parts = native.tiles(x.numel() // x.shape[1]) if last else 1
    return x.new_empty((parts, 2, x.shape[1]), dtype=torch.float32)


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    add: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
) -> None:
    """x, add and out have one layout."""
    last = is_channels_last(x)
    rows, sums = _rows(x, last), _partial_sums(x, last) if training else None
    native.call(
        "batch_statistics", rows, last, shift, momentum, eps, sums, running_mean, running_var, statistics
    )
    native.call("batch_norm", rows, last, statistics, weight, bias, relu, _rows(add, last), _rows(out, last))
    if training:
        batches += 1


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    x_grad: Tensor,
    vector_grads: Tensor,
    training: bool,
    relu: bool,
) -> None:
    last = is_channels_last(x)
    inputs = _rows(relayout_on_cpu(grad, last), last), _rows(x, last), last, statistics, weight, bias
    outputs = _partial_sums(x, last), _rows(x_grad, last), vector_grads
    native.call("batch_norm_backward", *inputs, relu, training, *outputs)
