"""Works out a run's settings. Later sources win: the defaults, a preset, a saved configuration, the flags.

The defaults are the paper's recipe, changed for the demo, and with the network of the weights in --init.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from owinca_models.conversion import convert, types_of
from owinca_train.errors import UserError
from owinca_train.training.config import CONFIG_VERSION, Config, Data, Preset, Run, check, flag
from owinca_train.training.folder import RunFolder, latest
from owinca_train.training.recipes import (
    DEMOS,
    FOR_PHOTOS,
    PRESETS,
    TIED_TO_BACKBONE,
    paper,
    settings_for,
)

Settings = dict[str, Any]  # flat, by the flags' names

FINE_TUNING = (
    "Fine-tuning with --preset finetune, the default with --init. Flags such as --lr, --backbone-lr-scale and"
    " --steps override it, and --preset paper gives the paper's recipe"
)


class Plan(NamedTuple):
    run: Run
    config: Config
    notes: list[str]  # on what the user did not ask for, or did not get


def merge(model_name: str, given: Settings) -> Plan:
    """`given` holds only what the user wrote, as flags or as keywords."""
    base = paper(model_name)
    run = Run(**{name: value for name, value in given.items() if name in types_of(Run)})
    flags = {name: value for name, value in given.items() if name not in types_of(Run)}
    _check_given(run, flags)
    saved = _read(run.config, base) if run.config else {}
    if run.resume:
        # With nothing else on the line, the run to continue need not be a demo.
        alone = given.keys() <= {"resume", "accept_changed_data"}
        kinds = (True, False) if alone else (_is_demo(saved | flags),)
        run = replace(run, out=run.out or latest(*map(base.run_name, kinds)))
        if run.out and (earlier := RunFolder(run.out).under_way().config).exists():
            # Settings that are newer than the run keep their defaults, whatever its preset now says.
            saved = _stack(base.flat(), _read(earlier, base), saved)
    asked = _stack(saved, flags)
    defaults = _defaults(base, asked, network_is_saved="backbone" in saved)

    fine_tunes = bool(asked.get("init")) and not (run.preset or run.config or saved)
    name: Preset = "finetune" if fine_tunes else run.preset or "paper"
    preset = _preset(name, base, defaults, asked)
    notes = [FINE_TUNING] if fine_tunes else []
    expected = preset.keys() - flags.keys() - ({"steps"} if run.resume else set())  # a run saves its epochs
    if lost := sorted(key for key in expected if saved.get(key, preset[key]) != preset[key]):
        notes += [f"The saved settings override --preset {name} in {', '.join(map(flag, lost))}"]
    settings = _stack(defaults, preset, asked)

    check(settings)
    try:
        config = base.updated(settings)
    except ValueError as error:
        raise UserError(f"the network's flags are wrong: {error}") from error
    if name in FOR_PHOTOS and config.data.is_demo:
        raise UserError(f"--preset {name} trains on your images; add --data, or --images and --masks")
    _protect_start(run, config)
    return Plan(run, config, notes)


def typed(settings: Mapping[str, Any], base: Config, with_run: bool = False) -> Settings:
    """Checks the names and types of settings that did not come through the flags' parser."""
    kinds = base.types() | (types_of(Run) if with_run else {})
    if unknown := sorted(settings.keys() - kinds.keys()):
        close = [match for name in unknown for match in get_close_matches(name, kinds, 1)]
        hint = f"did you mean {', '.join(close)}?" if close else "see --help for the names"
        raise UserError(f"these settings of {base.model_name} do not exist: {', '.join(unknown)}; {hint}")
    try:
        return {name: convert(name, value, kinds[name]) for name, value in settings.items()}
    except ValueError as error:
        raise UserError(str(error)) from error


def _stack(*sources: Settings) -> Settings:
    settings: Settings = {}
    for source in sources:
        settings |= ({"steps": None} if "epochs" in source else {}) | source  # two names for one length
    return settings


def _is_demo(settings: Settings) -> bool:
    return Data(data=settings.get("data", ()), images=settings.get("images", ())).is_demo


def _defaults(base: Config, asked: Settings, network_is_saved: bool) -> Settings:
    defaults = base.flat() | (settings_for(base, DEMOS) if _is_demo(asked) else {})
    if os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):  # from `accelerate launch`
        defaults["precision"] = os.environ["ACCELERATE_MIXED_PRECISION"]
    if asked.get("init") and not network_is_saved:
        from owinca_train.training.network import load_start

        defaults |= asdict(load_start(asked["init"], base.model_name).config)
    return defaults


def _preset(name: Preset, base: Config, defaults: Settings, asked: Settings) -> Settings:
    """The part of a preset that suits the weights that the run starts from."""
    whole = settings_for(base, PRESETS[name])
    unfit = (
        set(vars(base.network)) if asked.get("init") else set()
    )  # those weights fit their own network only
    start = defaults | {key: whole[key] for key in whole.keys() - unfit} | asked
    pretrained = start["init"] or start["backbone_weights"] or start["pretrained"]
    architectures = {one["backbone"].partition(".")[0] for one in (start, start | whole)}
    if len(architectures) > 1 or not pretrained:
        unfit |= TIED_TO_BACKBONE
    return {key: value for key, value in whole.items() if key not in unfit}


def _read(path: Path, base: Config) -> Settings:
    try:
        saved = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a run's config.json ({error})") from error
    if str(version := saved.pop("format_version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(
            f"{path} has format_version {version!r}, not {CONFIG_VERSION}; if it comes from a later"
            " release, upgrade owinca-kernels"
        )
    if (model := saved.pop("model", base.model_name)) != base.model_name:
        raise UserError(
            f"{path} is a configuration for {model}, not {base.model_name}; use that model's command"
        )
    try:
        return typed(saved, base)
    except UserError as error:
        raise UserError(f"{error}\nThat comes from {path}; correct it there") from error


def _check_given(run: Run, flags: Settings) -> None:
    for name in types_of(Data):
        if flags.get(name) == ():  # an unset shell variable must not start the demo
            raise UserError(f"{flag(name)} needs a folder")
    if run.resume and run.overwrite:
        raise UserError("pass either --resume or --overwrite")
    if run.accept_changed_data and not run.resume:
        raise UserError("--accept-changed-data goes with --resume")
    if "epochs" in flags and flags.get("steps") is not None:
        raise UserError("pass either --epochs or --steps")


def _protect_start(run: Run, config: Config) -> None:
    init, backbone = config.start.init, config.start.backbone_weights
    if run.out and init and run.overwrite and run.out.resolve() in (init.resolve(), init.resolve().parent):
        raise UserError(f"--overwrite would delete --init {init}; choose another --out")
    if run.out and backbone and backbone.resolve() in map(Path.resolve, RunFolder(run.out).files()):
        raise UserError(f"the run would replace --backbone-weights {backbone}; choose another --out")
