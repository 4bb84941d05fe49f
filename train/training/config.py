"""Every setting of a run. A field is a flag, its docstring is the flag's help, and no name is used twice."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Suppress

from owinca_models.config import DetectorConfig, shape_of, spell_size
from owinca_models.conversion import types_of
from owinca_train.data.settings import Augmentation
from owinca_train.errors import UserError
from owinca_train.masks.choice import Choice
from owinca_train.score_names import Score

CONFIG_VERSION = 1
MAX_SIZE = 4096

Preset = Literal["paper", "authors", "quick", "best", "finetune"]


@dataclass(frozen=True, kw_only=True)
class Run:
    out: Path | None = None
    """The output folder. None: a new one under runs/, or with --resume the latest there."""
    resume: bool = False
    """Continue the run in the output folder with its own settings, or start it if it saved nothing."""
    overwrite: bool = False
    """Replace an earlier run in --out, once this one has finished."""
    accept_changed_data: bool = False
    """With --resume: go on although images or masks were added, changed or removed."""
    config: Path | None = None
    """Repeat a run from its config.json. The file overrides --preset, and other flags override the file."""
    preset: Preset | None = None
    """A named set of settings. None: paper, or with --init finetune, which is short and gentle.
    quick takes up to half an hour on two CPU cores, and best takes longer for higher scores.
    authors adds what the FSEL authors' script does beyond their paper."""


@dataclass(frozen=True, kw_only=True)
class Data:
    data: tuple[Path, ...] = ()
    """Data set folders, as they are distributed. With neither this nor --images, a synthetic demo runs."""
    images: tuple[Path, ...] = ()
    """Folders of training images, for any other layout."""
    masks: tuple[Path, ...] = ()
    """The mask folder for each of --images."""
    val_data: tuple[Path, ...] = ()
    """Validation sets, which pick the best weights. Do not name a test set here."""
    val_images: tuple[Path, ...] = ()
    """Folders of validation images, for any other layout."""
    val_masks: tuple[Path, ...] = ()
    """The mask folder for each of --val-images."""
    val_fraction: float = 0.05
    """The share of the training images held out when there is no validation set. 0 trains on all."""

    @property
    def is_demo(self) -> bool:
        return not (self.data or self.images)


@dataclass(frozen=True, kw_only=True)
class Values:
    mask_object: tuple[str, ...] = ()
    """The mask values that are the object, such as 2, 129-255 or the colour 128,0,0."""
    mask_void: tuple[str, ...] = ()
    """With --mask-object: the values that do not count, or none. By default, 255 among numbered labels."""
    photo_range: float | None = None
    """The value of white in photos of more than 8 bits, such as 4095. Needed where it is not evident."""


@dataclass(frozen=True, kw_only=True)
class Start:
    pretrained: bool = True
    """Start the backbone from its pretrained weights, downloading them if need be."""
    backbone_weights: Path | None = None
    """A local file of the backbone's weights, in place of the download."""
    init: Path | None = None
    """Fine-tune a whole model: our .safetensors or the FSEL authors' .pth. It sets the network's options."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    """Passes over the training images."""
    steps: int | None = None
    """In place of --epochs: the whole number of epochs that comes nearest to this many optimiser steps."""
    batch_size: int
    """Images in each optimiser step, over all devices together."""
    micro_batch_size: int | None = None
    """The most images that a device takes at once, and so that batch norm sees. Gradients accumulate."""
    lr: float = 1e-4
    """The learning rate at the start."""
    backbone_lr_scale: float = 1.0
    """The pretrained backbone's learning rate is --lr times this."""
    layer_decay: float = 1.0
    """Each of the backbone's blocks learns at this fraction of the next one's rate."""
    frozen_blocks: int = 0
    """Leave this many of the backbone's first blocks as they are, which also makes a step faster."""
    weight_decay: float = 0.0
    """AdamW's weight decay, which spares biases and norms. With 0 the optimiser is Adam."""
    ema: float = 0.0
    """Score and save a moving average of the weights, which keeps this share each step. 0 is off."""
    warmup: float = 0.0
    """The share of the run over which the learning rate rises from 0 to the schedule's."""
    schedule: Literal["poly", "step", "cosine", "constant"]
    """How the learning rate falls: poly and step change it each epoch, cosine each step."""
    poly_power: float = 0.9
    """The poly schedule's exponent."""
    step_epochs: int = 60
    """The step schedule divides the learning rate by 10 after this many epochs, repeatedly."""
    grad_clamp: float = 0.0
    """Clamp each gradient value to plus or minus this. 0 is off."""
    uncertainty_weight: float = 0.0
    """The weight of a loss on undecided pixels, which rises from 0 to this within each epoch."""
    seed: int = 0
    """Decides the starting weights, the order of the images and their augmentation."""
    best_by: Score = "s_measure"
    """The validation score that picks the best epoch. The highest wins, but for mae the lowest."""
    loss: Suppress[str | None] = None
    """The name of the function that `owinca_train.train` was given. None is the structure loss."""


@dataclass(frozen=True, kw_only=True)
class Running:
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 where the hardware has it, and otherwise fp32. The weights always stay in fp32."""
    graphs: bool = True
    """On a GPU, replay each step as a CUDA graph, once the graph has matched an eager step."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one."""
    backend: Literal["auto", "reference", "torch", "triton", "cpu"] = "auto"
    """The attention kernels. cpu implies --device cpu."""
    compile: bool = False
    """Train through torch.compile."""
    grad_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    workers: int | None = None
    """Threads that load and score images in each process. None: one for each core, up to 8."""
    cache_gb: float | None = None
    """Memory for decoded images in each process. None: 5, or its share of a quarter of the free memory."""
    val_every: int = 1
    """Validate after this many epochs, and after the last."""
    checkpoint_minutes: float = 10.0
    """Also save within an epoch, this often."""


@dataclass(frozen=True, kw_only=True)
class Config:
    model_name: Suppress[str]
    data: Data = Data()
    values: Values = Values()
    network: DetectorConfig
    start: Start = Start()
    recipe: Recipe
    augmentation: Augmentation
    running: Running = Running()

    def run_name(self, demo: bool) -> str:
        return f"{self.model_name}-demo" if demo else self.model_name

    def groups(self) -> dict[str, Any]:
        return {name: group for name, group in vars(self).items() if name != "model_name"}

    def flat(self) -> dict[str, Any]:
        return {name: value for group in self.groups().values() for name, value in asdict(group).items()}

    def types(self) -> dict[str, Any]:
        """Each setting's declared type."""
        groups = self.groups().values()
        return {one.name: types_of(type(group))[one.name] for group in groups for one in fields(group)}

    def settings(self) -> dict[str, Any]:
        """All the settings in one flat dictionary of JSON's types, with absolute paths."""
        return {name: _plain(value) for name, value in self.flat().items()}

    def in_epochs(self, images: int) -> "Config":
        """With any `steps` turned into epochs over this many images, so that a saved run has one length."""
        if self.recipe.steps is None:
            return self
        epochs = round(self.recipe.steps / math.ceil(images / self.recipe.batch_size))
        return self.updated({"epochs": max(1, epochs), "steps": None})

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        groups = {
            name: replace(
                group, **{one.name: settings[one.name] for one in fields(group) if one.name in settings}
            )
            for name, group in self.groups().items()
        }
        return replace(self, **groups)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value.absolute()) if isinstance(value, Path) else value


def check(settings: Mapping[str, Any]) -> None:
    """Refuses values that cannot work. The model checks its own options when it is built."""
    counts = (
        "epochs",
        "steps",
        "batch_size",
        "micro_batch_size",
        "step_epochs",
        "workers",
        "val_every",
        "width",
        "heads",
    )
    amounts = (
        "poly_power",
        "grad_clamp",
        "uncertainty_weight",
        "checkpoint_minutes",
        "cache_gb",
        "backbone_lr_scale",
        "frozen_blocks",
        "weight_decay",
    )
    rules = (
        (counts, lambda x: x >= 1, "1 or more"),
        (amounts, lambda x: 0 <= x < math.inf, "0 or more"),
        (("lr", "photo_range"), lambda x: 0 < x < math.inf, "more than 0"),
        (("mosaic", "rotate", "color_jitter", "warmup", "layer_decay"), lambda x: 0 <= x <= 1, "from 0 to 1"),
        (("crop", "val_fraction", "ema"), lambda x: 0 <= x < 1, "0 or more, and less than 1"),
        (("seed",), lambda x: 0 <= x < 2**63, "from 0 to 2**63 - 1"),
    )
    for names, holds, wanted in rules:
        for name in names:
            if settings[name] is not None and not holds(settings[name]):
                raise UserError(f"{flag(name)} must be {wanted}, not {settings[name]}")
    size = settings["size"]
    if not all(0 < side <= MAX_SIZE and side % 32 == 0 for side in shape_of(size)):
        raise UserError(f"--size must be a multiple of 32, up to {MAX_SIZE}, not {spell_size(size)}")
    Choice.parse(settings["mask_object"], settings["mask_void"])
    for images, masks in (("images", "masks"), ("val_images", "val_masks")):
        if len(settings[images]) != len(settings[masks]):
            raise UserError(f"{flag(images)} and {flag(masks)} must name equally many folders")
    if (settings["val_data"] or settings["val_images"]) and not (settings["data"] or settings["images"]):
        raise UserError("a validation set needs a training set; add --data, or --images and --masks")
    if settings["backbone_weights"] and settings["init"]:
        raise UserError("--init already holds a backbone; drop it or --backbone-weights")
