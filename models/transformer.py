"""A plain vision transformer as a feature pyramid. It has one coarse grid, so convs supply the fine maps."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import ConvNormAct
from torch import Tensor, nn

TOKEN_STRIDE = 16
STEM_CHANNELS = (32, 64)


class TransformerPyramid(nn.Module):
    """Levels 1 and 2 are convs on the image, level 3 is the token grid, and level 4 is that grid halved.

    The transformer gets the image scaled so that a token covers 16 of our pixels, whatever its patch size.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        depth, last = len(transformer.feature_info), transformer.feature_info[-1]
        self.taps = sorted({max(0, depth * 2 // 3 - 1), depth - 1})
        self.patch, self.pretrained_cfg = last["reduction"], transformer.pretrained_cfg
        transformer.prune_intermediate_layers(self.taps)  # the classifier would never get a gradient
        self.transformer = transformer
        fine, coarse = STEM_CHANNELS
        self.to_level1 = nn.Sequential(
            ConvNormAct(3, fine // 2, 3, 2), ConvNormAct(fine // 2, fine, 3, 2), ConvNormAct(fine, fine, 3)
        )
        self.to_level2 = nn.Sequential(ConvNormAct(fine, coarse, 3, 2), ConvNormAct(coarse, coarse, 3))
        width = last.get("num_chs_norm", last["num_chs"])
        self.channels = [fine, coarse, len(self.taps) * width, width]

    def set_fused_attention(self, enable: bool) -> None:
        """Chooses between torch's attention kernel and two matrix products with a softmax between them."""
        for layer in self.transformer.modules():
            if hasattr(layer, "fused_attn"):
                layer.fused_attn = enable  # timm's own switch

    def forward(self, images: Tensor) -> list[Tensor]:
        scaled = images
        if self.patch != TOKEN_STRIDE:
            sides = [side // TOKEN_STRIDE * self.patch for side in images.shape[2:]]
            scaled = F.interpolate(images, sides, mode="bilinear")
        grids = self.transformer.forward_intermediates(
            scaled, indices=self.taps, norm=True, intermediates_only=True
        )
        level1 = self.to_level1(images)
        return [level1, self.to_level2(level1), torch.cat(grids, 1), F.avg_pool2d(grids[-1], 2)]
