"""OWinCANet, from "Cross-level Attention with Overlapped Windows for Camouflaged Object Detection"."""

import torch
from torch import Tensor, nn

from owinca_kernels.nn import ConvNormAct, OWinCA, upsample_add
from owinca_models.backbones import Pretrained
from owinca_models.config import OWinCANetConfig
from owinca_models.detector import Detector
from owinca_models.layers import Head


class OWinCANet(Detector):
    name = "owincanet"
    config: OWinCANetConfig

    def __init__(self, config: OWinCANetConfig, pretrained: Pretrained = False) -> None:
        with torch.device("meta"):  # the layer checks its own options, before any download
            for window in config.windows:
                OWinCA(config.width, config.heads, window, partition=config.partition, reduce=config.reduce)
        super().__init__(config, pretrained)
        self.lateral = nn.ModuleList(
            ConvNormAct(channels, config.width, 1, memory_format=torch.channels_last)
            for channels in self.channels
        )
        self.attention = nn.ModuleList(
            OWinCA(
                config.width,
                config.heads,
                config.windows[level - 1],
                partition=config.partition,
                reduce=config.reduce,
                alpha=config.alpha,
            )
            for _, level in config.guidance
        )
        self.classifier = Head(config.width, config.width)

    def decoder_blocks(self) -> list[nn.Module]:
        return [*self.lateral, *self.attention, self.classifier]

    def decode(self, features: list[Tensor]) -> list[Tensor]:
        maps = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]
        for attention, (guide, level) in zip(self.attention, self.config.guidance, strict=True):
            maps[level - 1] = attention(maps[level - 1], maps[guide - 1])
        return [self.classifier(upsample_add(*maps))]
