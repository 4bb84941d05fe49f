"""From photos to the input that every model takes."""

from functools import cache

import torch
from torch import Tensor

from owinca_models.config import IMAGENET

MEAN, STD = IMAGENET["mean"], IMAGENET["std"]


@cache
def _statistics(device: torch.device) -> Tensor:
    """Copied to each device once, since a CUDA graph cannot hold a copy from the host."""
    return torch.tensor([MEAN, STD], dtype=torch.float32, device=device)[..., None, None] * 255


def normalize(images: Tensor) -> Tensor:
    """uint8 [..., H, W, 3] -> ImageNet-normalised float32 [..., 3, H, W], on the same device."""
    x = images.movedim(-1, -3).contiguous().float()
    mean, std = _statistics(x.device)
    return (x - mean).div_(std)
