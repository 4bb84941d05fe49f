"""The gate's hidden channels in plain PyTorch, for the torch and cpu backends.

`real` is Re X, [B, C, N]. `squeezed`, [B, r, N], is the first conv's result without its bias, and
`statistics`, [2, r], holds the mean and the inverse deviation that normalise it.
"""

import torch
from torch import Tensor

from owinca_kernels.spectral.gate import Norm, Weights


def product(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(x.shape[0], -1, -1), x)


def _counted(x: Tensor, width: int) -> Tensor:
    """Each bin times the number of bins of the whole plane that it stands for."""
    rows = x.unflatten(2, (-1, width // 2 + 1)).clone()
    rows[..., 1 : (width + 1) // 2] *= 2
    return rows.flatten(2)


def _whole_count(x: Tensor, width: int) -> int:
    return x.shape[0] * (x.shape[2] // (width // 2 + 1)) * width


def squeeze(real: Tensor, weights: Weights, norm: Norm, width: int) -> tuple[Tensor, Tensor]:
    """`squeezed` and `statistics`."""
    squeezed = product(weights.squeeze.flatten(1), real)
    if norm.training:
        count = _whole_count(real, width)
        mean = _counted(squeezed, width).sum((0, 2)) / count
        variance = _counted((squeezed - mean[:, None]).square_(), width).sum((0, 2)) / count
        norm.mean.lerp_((mean + weights.squeeze_bias).to(norm.mean.dtype), norm.momentum)
        norm.variance.lerp_((variance * (count / (count - 1))).to(norm.variance.dtype), norm.momentum)
        norm.batches.add_(1)
    else:
        mean, variance = norm.mean - weights.squeeze_bias, norm.variance.to(real.dtype)
    return squeezed, torch.stack([mean, (variance + norm.eps).rsqrt()])


def activate(squeezed: Tensor, statistics: Tensor, weights: Weights) -> Tensor:
    mean, inverse = statistics[:, :, None]
    return torch.addcmul(weights.shift[:, None], squeezed - mean, inverse * weights.scale[:, None]).relu_()


def backward(
    logit_grad: Tensor,
    real: Tensor,
    squeezed: Tensor,
    statistics: Tensor,
    hidden: Tensor,
    weights: Weights,
    training: bool,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `squeezed`, of the first conv's weight, and of the other weights."""
    mean, inverse = statistics[:, :, None]
    normalised, slope = (squeezed - mean).mul_(inverse), inverse * weights.scale[:, None]
    grad = torch.ops.aten.threshold_backward(product(weights.expand.flatten(1).T, logit_grad), hidden, 0)
    counted = _counted(grad, width)
    scale_grad, shift_grad = (counted * normalised).sum((0, 2)), counted.sum((0, 2))
    if training:
        through_statistics = torch.addcmul(shift_grad[:, None], normalised, scale_grad[:, None])
        grad = grad.sub_(through_statistics.div_(_whole_count(real, width)))
    grad = grad.mul_(slope)
    bias_grad = torch.zeros_like(shift_grad) if training else shift_grad * slope[:, 0]
    with_ones = torch.cat([hidden, torch.ones_like(hidden[:, :1])], 1)
    expand_grad = torch.bmm(logit_grad, _counted(with_ones, width).mT).sum(0)
    squeeze_grad = torch.bmm(real, _counted(grad, width).mT).sum(0).T.contiguous()
    sums = torch.cat([bias_grad, scale_grad, shift_grad, expand_grad[:, :-1].flatten(), expand_grad[:, -1]])
    return grad, squeeze_grad.view(weights.squeeze.shape), sums
