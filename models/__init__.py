"""OWinCANet and FSEL, two camouflaged-object detectors, and their weights files."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from owinca_models.config import DetectorConfig as DetectorConfig
    from owinca_models.config import FSELConfig as FSELConfig
    from owinca_models.config import OWinCANetConfig as OWinCANetConfig
    from owinca_models.detector import Detector as Detector
    from owinca_models.errors import WeightsError as WeightsError
    from owinca_models.factory import create_model as create_model
    from owinca_models.factory import register_model as register_model
    from owinca_models.fsel.network import FSEL as FSEL
    from owinca_models.graphs import GraphedModel as GraphedModel
    from owinca_models.owincanet import OWinCANet as OWinCANet
    from owinca_models.weights import load as load
    from owinca_models.weights import save as save

_HOMES = {
    "Detector": "detector",
    "DetectorConfig": "config",
    "FSEL": "fsel.network",
    "FSELConfig": "config",
    "GraphedModel": "graphs",
    "OWinCANet": "owincanet",
    "OWinCANetConfig": "config",
    "WeightsError": "errors",
    "create_model": "factory",
    "load": "weights",
    "register_model": "factory",
    "save": "weights",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    """Most names need torch and timm, which take seconds to load. `owinca --help` must not wait for them."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
