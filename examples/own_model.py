"""A model and a loss of your own, without a change to the toolkit. docs/extending.md walks through it.

python examples/own_model.py            trains on generated scenes, and predicts with the saved weights
python examples/own_model.py COMMAND    is `owinca COMMAND`, knowing the model: train refined --help
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import owinca_train
from owinca_models import OWinCANet, OWinCANetConfig, register_model
from owinca_train import cli
from owinca_train.losses import structure_loss


@dataclass(frozen=True)
class RefinedConfig(OWinCANetConfig):
    refiner_width: int = 8
    """Channels in the layers that refine the prediction."""


@register_model("refined", config=RefinedConfig)
class Refined(OWinCANet):
    """OWinCANet, and then a correction from the finest features."""

    def __init__(self, config: RefinedConfig, pretrained: bool | str = False) -> None:
        super().__init__(config, pretrained)
        self.refiner = nn.Sequential(
            nn.Conv2d(self.channels[0], config.refiner_width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(config.refiner_width, 1, 1),
        )

    def decode(self, features: list[Tensor]) -> list[Tensor]:
        (logits,) = super().decode(features)
        return [logits + self.refiner(features[0])]


def structure_and_distance(outputs: list[Tensor], mask: Tensor) -> Tensor:
    return structure_loss(outputs, mask) + F.l1_loss(outputs[0].float().sigmoid(), mask)


def demonstrate(**settings: Any) -> Path:
    """With no `data` among the settings, training makes its own scenes."""
    weights = owinca_train.train("refined", loss=structure_and_distance, refiner_width=4, **settings)
    photo = (weights.parent / "held-out.txt").read_text().splitlines()[0]
    mask = owinca_train.Predictor(weights)(photo)
    print(f"The object covers {(mask > 127).mean():.0%} of {photo}")
    return weights


if __name__ == "__main__":
    if sys.argv[1:]:
        cli.main()
    else:
        demonstrate(epochs=2)
