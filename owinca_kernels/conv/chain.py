"""A widening 1×1 conv with its batch norm, merged into the dense conv that follows it."""

from typing import Any

import torch
from torch import Tensor

from owinca_kernels.backend import choose
from owinca_kernels.conv.module import ConvNormAct
from owinca_kernels.plain import is_plain, is_plain_batch_norm, is_plain_conv, is_plain_pointwise
from owinca_kernels.precision import no_autocast, widen

# With fewer pixels in the batch, merging the weights costs more than it saves.
LEAST_PIXELS = 2048


def apply_chain(first: Any, second: Any, x: Tensor) -> Tensor:
    """`second(first(x))`, for two `ConvNormAct` layers and x of `[B, C, H, W]`.

    If the first is a 1×1 conv with no ReLU that widens its input, a CPU runs both convs as one, on x's few
    channels. On a GPU the small steps of merging them would cost more than the conv.

    Example:
        >>> widen, smooth = ConvNormAct(4, 16, 1, relu=False), ConvNormAct(16, 16, 3)
        >>> apply_chain(widen, smooth, torch.randn(2, 4, 40, 40)).shape
        torch.Size([2, 16, 40, 40])
    """
    if not _merges(first, second, x):
        return second(first(x))
    with no_autocast(x):
        # The first layer's offset rides on a channel of ones, so that the zero padding leaves it out.
        weight = torch.einsum("omhw,mi->oihw", widen(second.conv.weight), _affine_map(first, widen(x)))
    return second.with_weight(weight.to(second.conv.weight.dtype), (x, torch.ones_like(x[:, :1])))


def _merges(first: Any, second: Any, x: Tensor) -> bool:
    if not x.is_cpu or torch.compiler.is_compiling() or choose(x) == "reference":
        return False
    if not (is_plain(first, ConvNormAct) and is_plain(second, ConvNormAct)) or first.relu:
        return False
    plain = is_plain_pointwise(first.conv) and is_plain_batch_norm(first.norm) and is_plain_conv(second.conv)
    if not plain or first.conv.bias is None or second.conv.groups != 1 or x.ndim != 4:
        return False
    return x.shape[1] == first.conv.in_channels < first.outputs and x[:, 0].numel() >= LEAST_PIXELS


def _affine_map(layer: ConvNormAct, x: Tensor) -> Tensor:
    """The layer as [outputs, inputs + 1]. In training, its output's statistics follow from x's covariance."""
    norm, weight, bias = layer.norm, widen(layer.conv.weight).flatten(1), widen(layer.conv.bias)
    mean, variance = widen(norm.running_mean), widen(norm.running_var)
    if norm.training:
        centre, count = x.mean((0, 2, 3)), x[:, 0].numel()
        rows = (x - centre[:, None, None]).flatten(2)
        mean, variance = weight @ centre + bias, (weight @ (rows @ rows.mT).sum(0) * weight).sum(1) / count
        with torch.no_grad():  # through .data, since torch's own norm saves them and would see a change
            norm.running_mean.data.lerp_(mean.to(norm.running_mean), norm.momentum)
            norm.running_var.data.lerp_(variance.to(norm.running_var) * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked += 1
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.cat([weight * scale[:, None], ((bias - mean) * scale + norm.bias)[:, None]], 1)
