"""The norms, by torch's own functions."""

import torch.nn.functional as F
from torch import Tensor


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide = x.permute(0, 2, 3, 1).to(weight.dtype)
    return F.layer_norm(wide, weight.shape, weight, bias, eps).permute(0, 3, 1, 2).to(x.dtype).contiguous()


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a conv's `bias`, [C], to x, [B, C, H, W], in x's dtype."""
    return x if bias is None else x + bias[:, None, None].to(x.dtype)


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shift: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """norm(x + shift). In training `shift` cancels, so its gradient is exactly 0 and x needs no addition."""
    if not training:
        return F.batch_norm(add_bias(x, shift), running_mean, running_var, weight, bias, False, momentum, eps)
    batches += 1
    if shift is None:
        return F.batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)
    normed = F.batch_norm(x, running_mean, running_var, weight, bias + 0 * shift, True, momentum, eps)
    running_mean.data.add_(shift.detach(), alpha=momentum)  # through .data, since the norm has saved it
    return normed


def finish(normed: Tensor, relu: bool, add: Tensor | None) -> Tensor:
    """What follows a batch norm."""
    out = normed.relu() if relu else normed
    return out if add is None else out + add
