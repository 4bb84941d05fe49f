"""The papers' recipes, and the named sets of settings that go on top of them."""

from dataclasses import fields, replace
from typing import Any

from owinca_models.config import CONFIGS, DetectorConfig, FSELConfig, OWinCANetConfig
from owinca_models.conversion import types_of
from owinca_train.data.settings import Augmentation
from owinca_train.errors import UserError
from owinca_train.training.config import Config, Preset, Recipe, Run

# Neither paper gives the amount of its crop or mosaic.
PAPERS = {
    "fsel": Config(
        model_name="fsel",
        network=FSELConfig(),
        recipe=Recipe(epochs=180, batch_size=40, micro_batch_size=10, schedule="step"),
        augmentation=Augmentation(hflip=True, crop=0.1),
    ),
    "owincanet": Config(
        model_name="owincanet",
        network=OWinCANetConfig(),
        recipe=Recipe(epochs=40, batch_size=8, schedule="poly"),
        augmentation=Augmentation(hflip=True, vflip=True, mosaic=0.5),
    ),
}

_DEMO = {
    "backbone": "test_resnet",
    "pretrained": False,
    "size": 96,
    "width": 32,
    "heads": 2,
    "batch_size": 8,
    "micro_batch_size": None,
    "lr": 3e-3,
    "schedule": "cosine",
    "hflip": True,
    "vflip": True,
    "crop": 0.0,
    "mosaic": 0.0,
}
DEMOS: dict[str, dict[str, Any]] = {"fsel": _DEMO | {"epochs": 2}, "owincanet": _DEMO | {"epochs": 6}}

_AUTHORS = {"grad_clamp": 0.5, "rotate": 0.2, "color_jitter": 0.5, "uncertainty_weight": 2.0}

_SHORT_RUN = {
    "batch_size": 4,
    "micro_batch_size": None,
    "backbone_lr_scale": 0.01,
    "schedule": "cosine",
    "weight_decay": 0.01,
    "hflip": True,
    "vflip": False,
    "crop": 0.0,
    "mosaic": 0.0,
}

# docs/results.md has the runs behind these choices.
_ON_DINOV2 = _SHORT_RUN | {
    "backbone": "vit_base_patch14_dinov2.lvd142m",
    "frozen_blocks": 8,
    "heads": 4,
    "lr": 4e-3,
    "warmup": 0.05,
    "ema": 0.99,
    "uncertainty_weight": 1.0,
}
_QUICK = _ON_DINOV2 | {"size": 256, "steps": 700}
_BEST = _ON_DINOV2 | {"size": 448, "epochs": 4}
_FSEL = {"width": 32}
_OWINCANET = {"width": 64, "guidance": ((3, 1), (3, 2)), "windows": (4, 4, 2)}

_FINETUNE = _SHORT_RUN | {"steps": 400, "lr": 1e-3, "warmup": 0.1}

PRESETS: dict[Preset, dict[str, dict[str, Any]]] = {
    "paper": {"fsel": {}, "owincanet": {}},
    "authors": {"fsel": _AUTHORS, "owincanet": _AUTHORS},
    "quick": {"fsel": _QUICK | _FSEL, "owincanet": _QUICK | _OWINCANET},
    "best": {"fsel": _BEST | _FSEL, "owincanet": _BEST | _OWINCANET | {"windows": (8, 8, 2)}},
    "finetune": {"fsel": _FINETUNE, "owincanet": _FINETUNE},
}
FOR_PHOTOS = {"quick", "best"}  # the demo's scenes do not suit them
# A preset gives these only to its own backbone, pretrained. Another may have fewer blocks, or no drop path.
TIED_TO_BACKBONE = {"frozen_blocks", "drop_path"}


def paper(model_name: str) -> Config:
    """A registered model takes FSEL's recipe if it has FSEL's options, and otherwise OWinCANet's."""
    if not isinstance(model_name, str) or model_name not in CONFIGS:
        raise UserError(
            f"the model must be one of {', '.join(CONFIGS)}, got {model_name!r}; for your own, first import"
            " the module that has its @register_model"
        )
    network = CONFIGS[model_name]()
    recipe = PAPERS[_family(network)]
    taken = (recipe.flat().keys() - vars(recipe.network).keys()) | types_of(Run).keys()
    if clashes := sorted(taken & {option.name for option in fields(network)}):
        raise UserError(
            f"{model_name} has options named like training's own: {', '.join(clashes)}; rename them"
        )
    return replace(recipe, model_name=model_name, network=network)


def settings_for(config: Config, by_model: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """From DEMOS or a preset. A model that stands on neither network gets none of their own options."""
    family = _family(config.network)
    own = set() if isinstance(config.network, CONFIGS[family]) else types_of(CONFIGS[family]).keys()
    foreign = own - types_of(DetectorConfig).keys()
    return {name: value for name, value in by_model[family].items() if name not in foreign}


def _family(network: DetectorConfig) -> str:
    return "fsel" if isinstance(network, FSELConfig) else "owincanet"
