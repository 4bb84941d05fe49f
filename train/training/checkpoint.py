"""The file that a run resumes from. It holds only tensors and plain values, so opening it runs no code."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from owinca_models.config import IMAGENET
from owinca_models.files import replacing
from owinca_train.errors import UserError
from owinca_train.training.config import Config, Data, Running, flag

FORMAT_VERSION = 2

# The data may move, for its contents are compared instead; a run may be lengthened, or go to other hardware.
FREE_ON_RESUME = {field.name for group in (Data, Running) for field in fields(group)}
FREE_ON_RESUME |= {"epochs", "steps", "micro_batch_size"}

# Settings that a checkpoint may predate, with the values that it was trained under.
IMPLIED = {"backbone_lr_scale": 1.0, "warmup": 0.0, "mask_object": [], "mask_void": [], "photo_range": None}
IMPLIED |= {"drop_path": 0.0, "layer_decay": 1.0, "frozen_blocks": 0, "weight_decay": 0.0, "ema": 0.0}
IMPLIED |= {"mean": None, "std": None, "best_by": "s_measure", "loss": None}
# What version 2 added, as it was for every run of version 1. `reading` is the version that a run began under.
VERSION_1 = {"origin": {"reading": 1, "normalization": IMAGENET, "record": {}, "data_changed": False}}


def write(path: Path, config: Config, fingerprint: str, state: dict[str, Any]) -> None:
    """The earlier checkpoint is replaced only once this one is whole and on the disk."""
    header = {
        "format_version": FORMAT_VERSION,
        "model_name": config.model_name,
        "settings": config.settings(),
        "data": fingerprint,
    }
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(header | state, file)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch hides it behind its own errors
            cause = cause.__context__
        raise UserError(
            f"cannot write {path} ({cause}); any earlier checkpoint is whole, so make room and pass --resume"
        ) from error


def read(path: Path, config: Config) -> dict[str, Any]:
    """Refuses a checkpoint that `config` would not continue."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = int(state["format_version"])
    except Exception as error:  # the unpickler fails in many ways on other files
        raise UserError(
            f"{path} is damaged or is not a training checkpoint; "
            "start a new run from the weights beside it with --init and another --out"
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade owinca-kernels to read it")
    if state["model_name"] != config.model_name:
        raise UserError(f"{path} is a run of {state['model_name']}; use that model's command")
    now = config.settings()
    changed = [
        f"{flag(name)} was {value}, not {now.get(name)}"
        for name, value in (IMPLIED | state["settings"]).items()
        if name not in FREE_ON_RESUME and now.get(name) != value
    ]
    if changed:
        raise UserError(
            f"cannot resume {path.parent} with other settings: {'; '.join(changed)}. "
            "Drop those flags, or start a new run with another --out"
        )
    return VERSION_1 | state
