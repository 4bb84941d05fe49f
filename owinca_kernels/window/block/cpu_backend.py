"""Launches csrc/pixel_map.h, with the norm's parameters and α folded into the maps' weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels import native
from owinca_kernels.layout import relayout_on_cpu
from owinca_kernels.precision import widen
from owinca_kernels.window.block.weights import Weights

PANEL = 32  # columns: two of the widest vectors
TASK_PIXELS = 384  # at least, so that a task's work outweighs its partial sums
MAX_TASKS = 64


def prepared(weights: Weights) -> Weights:
    return Weights(*map(widen, weights))


def contiguous(x: Tensor) -> Tensor:
    return relayout_on_cpu(x.permute(0, 3, 1, 2), channels_last=True).permute(0, 2, 3, 1)


def _panels(matrix: Tensor) -> Tensor:
    spare = -matrix.shape[1] % PANEL
    padded = F.pad(matrix, (0, spare)) if spare else matrix
    return padded.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()


def _pixels(x: Tensor) -> Tensor:
    return x.flatten(0, 2)


def query(low: Tensor, w: Weights, eps: float, dtype: torch.dtype) -> Tensor:
    q = low.new_empty(low.shape, dtype=dtype)
    panels, bias = _panels((w.query_weight * w.gain).T), w.query_bias.addmv(w.query_weight, w.shift)
    native.call("pixel_map", _pixels(low), panels, bias, True, eps, None, None, _pixels(q))
    return q


def blend(attended: Tensor, low: Tensor, w: Weights) -> Tensor:
    out = low.new_empty(low.shape)
    mapping = _panels((w.out_weight * w.alpha).T), w.out_bias * w.alpha, False, 0.0
    native.call("pixel_map", _pixels(attended), *mapping, _pixels(low), 1 - w.alpha, _pixels(out))
    return out


def _map_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, passed: Tensor | None, keep: Tensor | None
) -> tuple[Tensor, Tensor]:
    x_grad, pixels, panels = x.new_empty(x.shape), _pixels(x), _panels(weight)
    tasks = min(-(-len(pixels) // TASK_PIXELS), MAX_TASKS)
    sums = weight.new_zeros(tasks, len(weight) + 2, len(panels) * PANEL)
    native.call("pixel_map_backward", _pixels(grad), pixels, panels, eps, passed, keep, _pixels(x_grad), sums)
    return x_grad, sums.sum(0)


def blend_backward(grad: Tensor, attended: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    """The attention's gradient, and the sums that `query_backward` finishes."""
    return _map_backward(grad, attended, w.out_weight * w.alpha, 0.0, None, None)


def query_backward(
    q_grad: Tensor, grad: Tensor, low: Tensor, w: Weights, eps: float, out_sums: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole of low's gradient, and the weights', packed."""
    dim = len(w.gain)
    low_grad, sums = _map_backward(q_grad, low, w.query_weight * w.gain, eps, _pixels(grad), 1 - w.alpha)
    moments, totals, out = sums[:dim, :dim], sums[dim, :dim], out_sums[:-1, :dim]
    alpha = (w.out_weight * out[:-1]).sum() + w.out_bias @ out[-1] - sums[-1].sum()
    rows = [
        (w.query_weight * moments).sum(0, keepdim=True),
        totals[None] @ w.query_weight,
        (moments * w.gain).addr_(totals, w.shift),
        totals[None],
        out * w.alpha,
        alpha.expand(1, dim),
    ]
    return low_grad, torch.cat(rows)
