"""The block as PyTorch's layers around `window_cross_attention`, which selects its own backend."""

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.precision import widen
from owinca_kernels.window import op as attention
from owinca_kernels.window.block.weights import Weights
from owinca_kernels.window.geometry import Options


def prepare_norm_input(x: Tensor, parameter: Tensor) -> Tensor:
    """[B, C, H, W] as [B, H, W, C]. On a CPU, layer norm would sum its gradients in x's half precision."""
    x = x.permute(0, 2, 3, 1)
    return widen(x) if x.is_cpu and parameter.dtype == torch.float32 else x


def blend(low: Tensor, scaled_output: Tensor, alpha: Tensor) -> Tensor:
    """(1 − alpha)·low + scaled_output, for low of [B, C, H, W] and scaled_output of [B, H, W, C]."""
    return (low * (1 - alpha)).add_(scaled_output.permute(0, 3, 1, 2))


def window_block(
    low: Tensor, k: Tensor, v: Tensor, weights: Weights, mask: Tensor | None, eps: float, options: Options
) -> Tensor:
    gain, shift, query_weight, query_bias, out_weight, out_bias, alpha = weights
    normed = F.layer_norm(prepare_norm_input(low, gain), gain.shape, gain, shift, eps)
    q, alpha = F.linear(normed, query_weight, query_bias), alpha.squeeze()
    attended = attention.OP.run(attention.OP.select(q), q, k, v, mask, options)
    return blend(low, F.linear(attended, alpha * out_weight, alpha * out_bias), alpha)
