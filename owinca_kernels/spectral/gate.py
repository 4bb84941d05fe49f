"""The gate's tensors, as every backend takes them.

For a real map, Re X is even, and so are the gate's hidden channels and the gate. Each is held on the
half plane of N = H·(W // 2 + 1) bins. A gradient there is that of one bin of the whole plane, so sums over
the plane count the inner columns twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    """The parameters, float32 or wider, for C channels and r hidden ones."""

    squeeze: Tensor  # [r, C, 1, 1]
    squeeze_bias: Tensor
    scale: Tensor  # the batch norm's weight
    shift: Tensor  # and its bias
    expand: Tensor  # [C, r, 1, 1]
    expand_bias: Tensor


class Norm(NamedTuple):
    """The rest of the batch norm. In training, the forward pass updates its three tensors."""

    mean: Tensor
    variance: Tensor
    batches: Tensor
    training: bool
    momentum: float
    eps: float


def magnitude_dtype(dtype: torch.dtype) -> torch.dtype:
    """A squared spectrum reaches 1e8, far past float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def empty_output(x: Tensor, magnitude: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=magnitude_dtype(x.dtype) if magnitude else x.dtype)


def empty_signs(x: Tensor, wanted: bool) -> Tensor:
    """For the signs that the filter's absolute value loses, which only a backward pass reads."""
    return x.new_empty(x.shape if wanted else (0,), dtype=torch.int8)


def sums_length(channels: int, hidden: int) -> int:
    """Backward gives the gradients of the weights after `squeeze` as one vector, in their order."""
    return 3 * hidden + channels * hidden + channels


def unpack(x_grad: Tensor, squeeze_grad: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
    hidden, channels = squeeze_grad.shape[:2]
    *norm_grads, expand_grad, bias_grad = sums.split([hidden, hidden, hidden, channels * hidden, channels])
    return x_grad, squeeze_grad, *norm_grads, expand_grad.view(channels, hidden, 1, 1), bias_grad
