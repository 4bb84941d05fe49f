"""Which parameters train, and at what share of the learning rate."""

from collections import defaultdict

import torch
from torch import nn

from owinca_models import Detector
from owinca_train.errors import UserError
from owinca_train.training.config import Recipe


def freeze(model: Detector, blocks: int) -> list[nn.Module]:
    """Fixes the backbone's first blocks and what precedes them. Returns the modules to keep in eval mode."""
    layers = model.pretrained_layers()
    if blocks >= len(layers):
        raise UserError(
            f"--frozen-blocks must be at most {len(layers) - 1} for {model.config.backbone}, not {blocks}"
        )
    frozen = [module for layer in layers[: blocks + 1] for module in layer] if blocks else []
    for module in frozen:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    return frozen


def create_optimizer(model: Detector, recipe: Recipe) -> torch.optim.Optimizer:
    """AdamW, which with no weight decay is Adam. A group's "scale" is its share of the scheduled rate."""
    scales = {
        parameter: recipe.backbone_lr_scale * recipe.layer_decay**height
        for height, layer in enumerate(reversed(model.pretrained_layers()))
        for module in layer
        for parameter in module.parameters(recurse=False)
    }
    groups = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            decay = recipe.weight_decay if parameter.ndim > 1 else 0.0  # biases and norms do not decay
            groups[scales.get(parameter, 1.0), decay].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": members, "scale": scale, "weight_decay": decay}
            for (scale, decay), members in groups.items()
        ],
        recipe.lr,
        fused=True,
    )
