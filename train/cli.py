"""The `owinca` command. Each subcommand is imported only when it runs, and parses its own flags."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

import tyro

from owinca_models.config import CONFIGS
from owinca_train.errors import run

DESCRIPTION = (
    "Camouflaged object detection with OWinCANet and FSEL. `owinca COMMAND --help` lists a command's flags,"
    " and `owinca --version` prints the version."
)
SUMMARIES = {
    "train": "train a model by its paper's recipe",
    "eval": "score predictions or weights on test sets",
    "compare": "score several runs, with the mean and deviation over their seeds",
    "predict": "write masks for an image, a folder or a video",
    "visualize": "draw a model's features, attention or stages for one image",
    "export": "write an ONNX file and check it against PyTorch",
    "share": "write a folder for the Hugging Face Hub, with a model card",
    "tune": "verify and time the kernels on this device, and search their launch configurations",
    "doctor": "check the installation and the kernels",
}
COMMANDS = {
    "eval": ("owinca_train.scoring.command", "Evaluate"),
    "compare": ("owinca_train.scoring.command", "Compare"),
    "predict": ("owinca_train.deploy.commands", "Predict"),
    "visualize": ("owinca_train.deploy.commands", "Visualize"),
    "export": ("owinca_train.deploy.commands", "Export"),
    "share": ("owinca_train.deploy.commands", "Share"),
    "tune": ("owinca_train.tune_command", "Tune"),
}


def _choose(choices: dict[str, str], args: list[str], prog: str, description: str) -> str:
    """The choice that the first of `args` names. `choices` gives each one's line of help."""
    app = tyro.extras.SubcommandApp()
    for name, summary in choices.items():
        app.command(name=name, help=summary)(_returning(name))
    return app.cli(args=args, prog=prog, description=description)


def _returning(name: str) -> Callable[[], str]:
    return lambda: name


def dispatch(args: list[str]) -> int | None:
    if args == ["--version"]:
        from importlib.metadata import version

        print(version("owinca-kernels"))
        return 0
    name = _choose(SUMMARIES, args[:1], "owinca", DESCRIPTION)
    prog, rest = f"owinca {name}", args[1:]
    if name == "train":
        from owinca_train.training.command import main as train

        models = dict.fromkeys(CONFIGS, "`owinca train MODEL --help` lists its flags")
        train(_choose(models, rest[:1], prog, SUMMARIES[name]), rest[1:])
        return 0
    if name == "doctor":
        return tyro.cli(_doctor, args=rest, prog=prog, description=SUMMARIES[name])
    module, command = COMMANDS[name]
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes)
    return tyro.cli(getattr(import_module(module), command), args=rest, prog=prog, config=config).run()


def _doctor() -> int:
    from owinca_kernels.doctor import doctor

    return doctor()


def main(args: list[str] | None = None) -> NoReturn:
    run(lambda: dispatch(sys.argv[1:] if args is None else args))
