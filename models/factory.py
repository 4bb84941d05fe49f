"""Models by name."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from owinca_models.backbones import Pretrained, check_map_sizes
from owinca_models.config import CONFIGS, DetectorConfig
from owinca_models.conversion import fits_json, types_of
from owinca_models.detector import Detector
from owinca_models.fsel.network import FSEL
from owinca_models.owincanet import OWinCANet

MODELS: dict[str, type[Detector]] = {FSEL.name: FSEL, OWinCANet.name: OWinCANet}


def register_model[Model: type[Detector]](
    name: str, config: type[DetectorConfig] | None = None
) -> Callable[[Model], Model]:
    """A class decorator. Under `name`, a subclass of Detector can be created, trained, saved and loaded.

    The class is called with its options and `pretrained`. `config` is a frozen dataclass of the options,
    derived from that of the parent class, which is the default.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise ValueError(
            f'name must be a letter and then letters, digits, _ or -, as in @register_model("mine");'
            f" got {name!r}"
        )

    def register(model: Model) -> Model:
        if not (isinstance(model, type) and issubclass(model, Detector)) or model is Detector:
            raise TypeError(f"register_model takes a subclass of Detector, OWinCANet or FSEL, got {model!r}")
        if name in MODELS and _origin(MODELS[name]) != _origin(model):
            raise ValueError(f"the name {name} is taken by {_origin(MODELS[name])}; choose another")
        if vars(model).get("name", name) != name:
            raise ValueError(f"{model.__name__} is named {model.name} already; register a subclass of it")
        parents = (vars(base)["name"] for base in model.__mro__[1:] if _is_registered(base))
        inherited = next((CONFIGS[parent] for parent in parents), DetectorConfig)
        _check_config_class(config or inherited, inherited)
        model.name, MODELS[name], CONFIGS[name] = name, model, config or inherited
        return model

    return register


def _origin(model: type) -> str:
    """A notebook's cell that is run again defines the same model, though as a new class."""
    return f"{model.__module__}.{model.__qualname__}"


def _is_registered(model: Any) -> bool:
    name = vars(model).get("name", "")
    return issubclass(model, Detector) and name in MODELS and _origin(MODELS[name]) == _origin(model)


def _check_config_class(config: Any, parent: type[DetectorConfig]) -> None:
    if not (
        isinstance(config, type) and issubclass(config, parent) and "__dataclass_fields__" in vars(config)
    ):
        raise TypeError(
            f"config must be a subclass of {parent.__name__} with @dataclass(frozen=True), got {config!r}"
        )
    for option in fields(config):
        if not fits_json(types_of(config)[option.name]):
            raise TypeError(
                f"a weights file cannot hold the option {option.name}; give it the type bool, int, float, str"
                " or Literal, or a tuple or union of those"
            )


def check_loadable(model: Detector) -> None:
    """Refuses a model that `load` could not build again from its name and options."""
    kind = type(model)
    if not _is_registered(kind):
        raise TypeError(
            f"{kind.__name__} is not registered, so its weights could not be loaded; put"
            f' @owinca_models.register_model("NAME") on the class, or call'
            f' register_model("NAME")({kind.__name__}) and save again'
        )
    if extra := vars(model.config).keys() - types_of(CONFIGS[model.name]).keys():
        raise TypeError(
            f"{model.name} is registered without the options {', '.join(sorted(extra))}, so its weights could"
            f" not be loaded; pass config={type(model.config).__name__} to register_model"
        )


def create_model(
    name: str, backbone: str | None = None, pretrained: Pretrained = False, **options: Any
) -> Detector:
    """Builds "fsel", "owincanet" or a registered model on a timm backbone, by default PVTv2-B4.

    `options` are the fields of its configuration, such as FSELConfig. `pretrained` is for the backbone: True
    downloads timm's weights, and a path reads them from a file.
    """
    config = configure(name, **options, **({} if backbone is None else {"backbone": backbone}))
    check_map_sizes(config)
    return assemble(name, config, pretrained)


def configure(name: str, /, **options: Any) -> DetectorConfig:
    if name not in MODELS:
        raise ValueError(f"name must be one of {', '.join(MODELS)}; got {name!r}")
    known = [field.name for field in fields(CONFIGS[name])]
    for option in options:
        if option not in known:
            raise ValueError(f"an option of {name} must be one of {', '.join(known)}; got {option!r}")
    return CONFIGS[name](**options)


def assemble(name: str, config: DetectorConfig, pretrained: Pretrained = False) -> Detector:
    """Asks nothing of the backbone, for saved weights have shown that it works."""
    return MODELS[name](config, pretrained)
