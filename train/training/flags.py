"""The training command line: from its words to the settings that they name, and no others."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import tyro

from owinca_models.config import DetectorConfig
from owinca_train.training.config import Config, Data, Run, Values, flag
from owinca_train.training.recipes import paper


@dataclass(frozen=True)
class Command:
    """Trains on your images and masks with the paper's recipe. With no data, runs a short synthetic demo."""

    run: Run
    settings: Config


def parse(model_name: str, args: list[str]) -> dict[str, Any]:
    defaults = paper(model_name)
    command = tyro.cli(
        Command,
        args=_gather_repeats(args),
        default=Command(Run(), replace(defaults, network=_unchecked(defaults.network))),
        prog=f"owinca train {model_name}",
        config=(tyro.conf.OmitArgPrefixes,),
    )
    written = {arg.partition("=")[0].replace("_", "-") for arg in args}
    values = asdict(command.run) | command.settings.flat()
    return {name: value for name, value in values.items() if {flag(name), flag(f"no_{name}")} & written}


def _unchecked(network: DetectorConfig) -> DetectorConfig:
    """A flag may fit a preset's or a file's options and not the defaults, so the checks await the merge."""
    return type("Network", (type(network),), {"__post_init__": lambda _: None})()


def _gather_repeats(args: list[str]) -> list[str]:
    """`--data A --data B` is `--data A B`. The parser would keep only the last."""
    lists = {flag(name) for group in (Data(), Values()) for name, value in vars(group).items() if value == ()}
    groups: list[list[str]] = [[]]
    current, first = groups[0], dict[str, list[str]]()
    for arg in args:
        if not arg.startswith("--"):
            current.append(arg)
            continue
        name, equals, value = arg.partition("=")
        if (name := name.replace("_", "-")) not in lists:
            groups.append(current := [arg])
            continue
        if name not in first:
            groups.append(first.setdefault(name, [name]))
        current = first[name]
        current += [value] if equals else []
    return [arg for group in groups for arg in group]
