"""The networks and the loss as their papers write them, with no shortcut: the baseline for whole models."""

import copy

import checkout  # noqa: F401
import torch
from torch import Tensor, nn

from owinca_kernels.loss.reference import structure_loss as literal_loss
from owinca_models import Detector

__all__ = ["LiteralNetwork", "literal_loss"]


class LiteralNetwork(nn.Module):
    """A copy of a model with plain layouts. Run it under use_backend("reference")."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor, aux: bool = False) -> Tensor | list[Tensor]:
        maps = self.model.decode(self.model.backbone(self.model.for_backbone(images)))
        return [self.model.resize(x, images) for x in maps] if aux else self.model.resize(maps[0], images)
