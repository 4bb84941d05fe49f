"""What all networks share."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from owinca_models.backbones import (
    Pretrained,
    channels_of,
    create_backbone,
    feature_maps,
    keep_norm_gradients_exact,
    normalization_of,
    pretrained_layers,
)
from owinca_models.config import IMAGENET, STRIDES, DetectorConfig
from owinca_models.recompute import innermost_blocks, set_recomputed


def _from_imagenet(config: DetectorConfig) -> Tensor | None:
    """The scale and shift from ImageNet's normalisation to the backbone's, if they differ."""
    if {"mean": config.mean, "std": config.std} == IMAGENET:
        return None
    given_mean, given_std, mean, std = torch.tensor([*IMAGENET.values(), config.mean, config.std])
    return torch.stack([given_std / std, (given_mean - mean) / std])[..., None, None]


class Detector(nn.Module):
    """A backbone, and a decoder that subclasses supply."""

    name: ClassVar[str]
    align_corners: ClassVar[bool] = False
    supervised_maps: ClassVar[int] = 1
    renormalization: Tensor | None

    def __init__(self, config: DetectorConfig, pretrained: Pretrained = False) -> None:
        super().__init__()
        self.backbone = create_backbone(config, pretrained)
        self.channels = channels_of(self.backbone)  # of the four maps that `encode` gives
        keep_norm_gradients_exact(self.backbone)
        own = normalization_of(self.backbone)
        self.config = replace(config, mean=config.mean or own["mean"], std=config.std or own["std"])
        self.register_buffer("renormalization", _from_imagenet(self.config), persistent=False)
        self.grad_checkpointing = False
        self.training_record: dict[str, Any] = {}  # JSON that is saved with the weights

    def for_backbone(self, images: Tensor) -> Tensor:
        """From ImageNet's normalisation to the backbone's."""
        if self.renormalization is None:
            return images
        scale, shift = self.renormalization.to(images.dtype)
        return images * scale + shift

    def encode(self, images: Tensor) -> list[Tensor]:
        """The backbone's four maps as [B, C, H, W], finest first."""
        images = self.for_backbone(images).contiguous(memory_format=torch.channels_last)
        return feature_maps(self.backbone, images)

    def decode(self, features: list[Tensor]) -> list[Tensor]:
        """The supervised logits at their own sizes, finest first."""
        raise NotImplementedError

    def forward(self, images: Tensor, aux: bool = False) -> Any:
        """ImageNet-normalised [B, 3, H, W] -> logits [B, 1, H, W], or with `aux` every supervised map."""
        if images.ndim != 4 or images.shape[1] != 3 or any(side % STRIDES[-1] for side in images.shape[2:]):
            raise ValueError(
                f"images must be [B, 3, H, W] with H and W multiples of 32, got {list(images.shape)}"
            )
        if not images.is_floating_point():
            raise TypeError(f"images must be normalised floating-point values, got {images.dtype}")
        if images.shape[0] == 0:  # many backbones cannot reshape an empty batch
            maps = [images[:, :1] * sum(x.sum() for x in self.parameters())] * self.supervised_maps
        else:
            maps = self.decode(self.encode(images))
        return [self.resize(x, images) for x in maps] if aux else self.resize(maps[0], images)

    def resize(self, x: Tensor, like: Tensor) -> Tensor:
        if x.shape[2:] == like.shape[2:]:
            return x
        return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=self.align_corners)

    def pretrained_layers(self) -> list[list[nn.Module]]:
        """The backbone's pretrained modules by depth: those before its first block, then each block's."""
        return pretrained_layers(self.backbone)

    def set_channels_last_weights(self) -> None:
        """Stores the dense convs' weights as their inputs are, which saves a copy of each on every call.

        It is not the default, since FSDP cannot shard such weights.
        """
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.kernel_size != (1, 1):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recomputes each block in the backward pass instead of storing its activations."""
        self.grad_checkpointing = enable
        for block in [*(innermost_blocks(self.backbone) or [self.backbone]), *self.decoder_blocks()]:
            set_recomputed(block, enable)

    def decoder_blocks(self) -> list[nn.Module]:
        """What checkpointing recomputes, each on its own. A block's activations are all in memory at once."""
        return []
