"""FSEL, from "Frequency-Spatial Entanglement Learning for Camouflaged Object Detection"."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from owinca_kernels.nn import ConvNormAct, FrequencySelfAttention, apply_chain
from owinca_models.backbones import Pretrained
from owinca_models.config import FSELConfig
from owinca_models.detector import Detector
from owinca_models.fsel.drp import DRP
from owinca_models.fsel.etb import ETB
from owinca_models.fsel.jdpm import JDPM
from owinca_models.layers import Head


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen = ConvNormAct(width // 4, width, 1, relu=False)
        self.smooth = ConvNormAct(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return apply_chain(self.widen, self.smooth, F.pixel_shuffle(x, 2))


class FSEL(Detector):
    """Without its ETBs, DRPs or JDPM it falls back on a feature pyramid's 1×1 convs and plain heads."""

    name = "fsel"
    align_corners = True
    supervised_maps = 5
    config: FSELConfig

    def __init__(self, config: FSELConfig, pretrained: Pretrained = False) -> None:
        with torch.device("meta"):  # the layer checks its own options, before any download
            FrequencySelfAttention(config.width, config.heads, inverse=config.inverse)
        super().__init__(config, pretrained)
        width, channels = config.width, self.channels
        self.locate = JDPM(channels[3], width) if config.jdpm else nn.Conv2d(channels[3], 1, 1)
        self.blocks = nn.ModuleList(
            ETB(count + width, config) if config.etb else ConvNormAct(count + width, width, 1)
            for count in channels
        )
        self.up = Upsample(width)
        # Levels 3 and 4 share the last parser.
        self.parsers = nn.ModuleList(
            DRP(width, priors) if config.drp else Head(width, width) for priors in (3, 2, 1)
        )

    def decoder_blocks(self) -> list[nn.Module]:
        # The finest ETB alone holds a quarter of all activations, so its parts are recomputed in turn.
        parts = [
            part
            for block in self.blocks
            if isinstance(block, ETB)
            for part in (block.fsa, block.ssa, block.ffn)
        ]
        return [self.locate, self.up, *self.blocks, *filter(None, parts), *self.parsers]

    def decode(self, features: list[Tensor]) -> list[Tensor]:
        p5 = self.locate(features[3])
        x4 = self.blocks[3](features[3], priors=p5)
        x3 = self.blocks[2](features[2], self.up(x4))
        x2 = self.blocks[1](features[1], self.up(x3))
        x1 = self.blocks[0](features[0], self.up(x2))
        n4 = self._parse(self.parsers[2], x4, [p5])
        n3 = self._parse(self.parsers[2], x3, [n4])
        n2 = self._parse(self.parsers[1], x2, [n4, n3])
        n1 = self._parse(self.parsers[0], x1, [n4, n2, n3])
        return [n1, n2, n3, n4, p5]

    def _parse(self, parser: nn.Module, x: Tensor, priors: list[Tensor]) -> Tensor:
        if not self.config.drp:
            return parser(x)
        return parser(x, torch.cat([self.resize(prior, x) for prior in priors], 1))
