"""Data, training, scoring, prediction and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from owinca_train.predictor import Predictor as Predictor
    from owinca_train.training.api import train as train

_HOMES = {"Predictor": "predictor", "train": "training.api"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    """They load torch and timm, which `owinca --help` must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
