"""The model that a run starts from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from owinca_models import Detector, WeightsError, create_model, load
from owinca_models.factory import assemble, configure
from owinca_train.errors import UserError
from owinca_train.training.config import Config, flag


def load_start(path: Path, model_name: str) -> Detector:
    model = load(path)
    if model.name != model_name:
        raise UserError(f"--init {path} holds {model.name}, not {model_name}; use that model's command")
    return model


def build(config: Config, saved_normalization: dict[str, Any] | None = None) -> Detector:
    """Given a checkpoint's normalisation, nothing is read or downloaded, for its weights are to follow."""
    start, name, options = config.start, config.model_name, asdict(config.network)
    if saved_normalization:
        return assemble(name, configure(name, **options | saved_normalization))
    source = load_start(start.init, name) if start.init else None
    torch.manual_seed(config.recipe.seed)
    try:
        if source:
            options |= {key: options[key] or getattr(source.config, key) for key in ("mean", "std")}
            model = create_model(name, **options)
        else:
            model = create_model(name, pretrained=start.backbone_weights or start.pretrained, **options)
    except WeightsError:
        raise
    except ValueError as error:
        raise UserError(f"the network's flags are wrong: {error}") from error
    if source:
        try:
            model.load_state_dict(source.state_dict())
        except RuntimeError as error:
            changed = [flag(key) for key, value in options.items() if getattr(source.config, key) != value]
            raise UserError(
                f"--init {start.init} does not fit a network with another {', '.join(changed)}"
            ) from error
        model.training_record = source.training_record
    return model
