"""The structure loss in plain PyTorch, with the pixel weights made once. CPUs run it too."""

import torch
import torch.nn.functional as F
from torch import Tensor

from owinca_kernels.loss.reference import BOX, EDGE_GAIN


def _box_mean(x: Tensor) -> Tensor:
    """A zero-padded BOX × BOX mean, as sums of shifted copies that double in length: 32 = 2⁵, less one."""
    x = F.pad(x, [BOX // 2, BOX // 2 + 1] * 2)
    for dim in (2, 3):
        total, size = x, x.shape[dim] - BOX
        for shift in (1, 2, 4, 8, 16):
            length = total.shape[dim] - shift
            total = total.narrow(dim, 0, length) + total.narrow(dim, shift, length)
        x = total.sub_(x.narrow(dim, BOX, size))
    return x.div_(BOX * BOX)


def _pixel_weights(mask: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return _box_mean(mask).sub_(mask).abs_().mul_(EDGE_GAIN).add_(1)
    around = _box_mean(mask * valid) / (1 - _box_mean(1 - valid)).clamp_min_(BOX**-2)
    return around.sub_(mask).abs_().mul_(EDGE_GAIN).add_(1).mul_(valid)


def forward(outputs: list[Tensor], mask: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's loss, the pixel weights, and [B, outputs, 3]: the total weight, overlap and union."""
    weights = _pixel_weights(mask, valid).contiguous()
    weight = weights.flatten(1)
    target = weight * mask.flatten(1)
    total, area = weight.sum(1).clamp_min_(1), target.sum(1)  # the total is 0 if all is void
    losses, totals = torch.zeros_like(total), []
    for level, output in enumerate(outputs):
        logits = output.flatten(1).to(mask.dtype)
        probability = logits.sigmoid()
        # softplus(x) = max(x, 0) − log max(σ, 1 − σ), which reuses σ and cannot overflow.
        softplus = torch.maximum(probability, 1 - probability).log_().neg_().add_(logits.relu())
        entropy = (softplus.mul_(weight).addcmul_(logits, target, value=-1)).sum(1) / total
        overlap = (probability * target).sum(1) + 1
        union = probability.mul_(weight).sum(1) + area - overlap + 2
        losses = losses + (entropy + 1 - overlap / union) / 2**level
        totals.append(torch.stack([total, overlap, union], 1))
    return losses, weights, torch.stack(totals, 1)


def backward(
    grad: Tensor, outputs: list[Tensor], mask: Tensor, weights: Tensor, totals: Tensor
) -> list[Tensor]:
    weight = weights.flatten(1)
    target = weight * mask.flatten(1)
    grads = []
    for level, output in enumerate(outputs):
        total, overlap, union = totals[:, level, :, None].unbind(1)
        share, probability = grad[:, None] / 2**level, output.flatten(1).to(mask.dtype).sigmoid()
        by_weight = share * overlap / union**2
        iou = torch.ops.aten.sigmoid_backward(
            (weight * by_weight).addcmul_(target, by_weight + share / union, value=-1), probability
        )
        found = iou.addcmul_(probability.mul_(weight).sub_(target), share / total)
        grads.append(found.to(output.dtype).contiguous().view(output.shape))
    return grads
