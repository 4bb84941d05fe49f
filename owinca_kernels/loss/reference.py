"""The structure loss as the papers write it, one output at a time."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

BOX = 31
EDGE_GAIN = 5


def pixel_weights(mask: Tensor, valid: Tensor | None) -> Tensor:
    def box(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, BOX, stride=1, padding=BOX // 2)

    if valid is None:
        return 1 + EDGE_GAIN * (box(mask) - mask).abs()
    around = box(mask * valid) / (1 - box(1 - valid)).clamp(min=BOX**-2)
    return valid * (1 + EDGE_GAIN * (around - mask).abs())


def structure_loss(outputs: Sequence[Tensor], mask: Tensor, valid: Tensor | None = None) -> Tensor:
    total = mask.new_zeros(())
    for level, output in enumerate(outputs):
        logits, weight = output.to(mask.dtype), pixel_weights(mask, valid)
        entropy = F.binary_cross_entropy_with_logits(logits, mask, reduction="none")
        entropy = (weight * entropy).sum((1, 2, 3)) / weight.sum((1, 2, 3)).clamp(min=1)
        probability = logits.sigmoid()
        overlap = (weight * probability * mask).sum((1, 2, 3))
        both = (weight * (probability + mask)).sum((1, 2, 3))
        total = total + (entropy + 1 - (overlap + 1) / (both - overlap + 1)).mean() / 2**level
    return total
