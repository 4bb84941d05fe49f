"""Sets a run up: its processes, folder, data and model. Nothing is overwritten until all of them are good."""

import errno
import inspect
import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from owinca_kernels import BackendError, use_backend
from owinca_kernels.backend import choose
from owinca_models.config import spell_size
from owinca_models.graphs import timed_convolutions
from owinca_train.data import version1
from owinca_train.data.cache import Cache
from owinca_train.data.loader import Loader, split_batch
from owinca_train.data.splits import Reading, Sources, Splits, make_splits
from owinca_train.data.synthetic import write_scenes
from owinca_train.errors import UserError, advising_on_memory
from owinca_train.losses import Loss
from owinca_train.masks.choice import Choice
from owinca_train.precision import has_bf16
from owinca_train.provenance import Provenance
from owinca_train.streams import IO_THREADS
from owinca_train.training import checkpoint, demo
from owinca_train.training.config import CONFIG_VERSION, Config, Recipe
from owinca_train.training.folder import RunFolder, claim, write_json, write_paths
from owinca_train.training.loop import Loop
from owinca_train.training.merge import Plan
from owinca_train.training.network import build
from owinca_train.training.team import Team
from owinca_train.training.trainer import Trainer

CACHE_BYTES = 5e9  # holds the papers' 4,040 training images at 512 px


@advising_on_memory("lower --micro-batch-size or --cache-gb, or pass --grad-checkpointing")
def carry_out(plan: Plan, loss: Loss | None = None) -> Path:
    """Runs to the end, and returns the path of the best weights."""
    run, config = plan.run, plan.config
    if config.recipe.loss and loss is None:
        raise UserError(
            f"these settings are for a run with its own loss, {config.recipe.loss}; pass it to"
            " owinca_train.train as loss=..."
        )
    team = Team("cpu" if config.running.backend == "cpu" else config.running.device)
    if config.recipe.batch_size < team.size:
        raise UserError(f"--batch-size counts all devices together, so it must be at least {team.size}")
    claiming = claim(
        run.out, config.run_name(config.data.is_demo), resume=run.resume, overwrite=run.overwrite
    )
    with ExitStack() as stack:
        folder = team.on_main(lambda: stack.enter_context(claiming))
        try:
            with use_backend(config.running.backend), timed_convolutions():
                loop = _prepare(plan, folder, team, loss)
                _run(loop, run.resume)
                folder = team.on_main(folder.take_over)
                if config.data.is_demo:
                    demo.compare(config, folder, team, loop.loader.threads)
        except BackendError as error:
            raise UserError(f"--backend {config.running.backend}: {error}; use --backend auto") from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"cannot write to {folder.path} ({error.strerror}); make room and pass --resume"
            ) from error
    best = loop.history.best(config.recipe.best_by)
    team.say(f"Weights: {folder.best} (epoch {best['epoch']})", f"Picture: {folder.samples}")
    return folder.best


def _prepare(plan: Plan, folder: RunFolder, team: Team, loss: Loss | None) -> Loop:
    config, resume = plan.config, plan.run.resume
    threads = config.running.workers or IO_THREADS
    found = team.on_each(lambda: resume and folder.checkpoint.exists())
    if any(found) != all(found):
        raise UserError(f"only some machines have {folder.checkpoint}; copy it to the rest, or share --out")
    state = checkpoint.read(folder.checkpoint, config) if all(found) else None
    if resume and not state:
        team.say(f"{folder.path} holds no checkpoint yet, so the run starts from the beginning")
    origin: dict[str, Any] = {"reading": checkpoint.FORMAT_VERSION, "data_changed": False}
    origin |= state["origin"] if state else {}
    splits = _load_data(config, folder, team, threads, origin["reading"])
    changed = bool(state and state["data"] != splits.fingerprint)
    if changed and not plan.run.accept_changed_data:
        raise UserError(
            f"the images or their split have changed since {folder.checkpoint} was saved; "
            "restore them, or add --accept-changed-data to go on with them as they are"
        )
    if loss is not None:
        _check_arguments(loss, splits.has_void)
    config = config.in_epochs(len(splits.train))
    if config.running.precision == "auto":
        fastest = "bf16" if all(team.on_each(lambda: has_bf16(team.device))) else "fp32"
        config = config.updated({"precision": state["settings"]["precision"] if state else fastest})
    model, recipe = build(config, origin.get("normalization")), config.recipe
    before = Provenance.of(origin.get("record", model.training_record))
    trained_on = (splits.digests[pair] for pair in splits.train)
    after = before.after(splits.names, trained_on, config.values.mask_object, config.values.mask_void)
    how = asdict(recipe) | asdict(config.augmentation) | {"precision": config.running.precision}
    model.training_record = after.record() | {"recipe": how}
    origin = origin | {
        "normalization": {"mean": model.config.mean, "std": model.config.std},
        "record": model.training_record,
        "data_changed": origin["data_changed"] or changed,
    }
    if origin["data_changed"]:  # what is held out of the new images may have been trained on
        unseen = [pair for pair in splits.val if not before.has_seen(splits.digests[pair])]
        splits = replace(splits, val=unseen or splits.val)
    shares = split_batch(recipe.batch_size, recipe.micro_batch_size, team.size)
    loader = Loader(
        Cache(
            splits.train, config.network.size, config.augmentation.crop, _cache_bytes(config), splits.has_void
        ),
        config.augmentation,
        recipe.batch_size,
        shares[team.rank],
        recipe.seed,
        threads,
        team.device,
    )
    trainer = Trainer(model, config, team, loader.steps_per_epoch, loss)
    loop = Loop(trainer, loader, splits, config, folder, origin)
    if state:
        loop.restore(state)
        if loop.trainer.step > recipe.epochs * loader.steps_per_epoch:
            raise UserError(
                f"{folder.path} is already past --epochs {recipe.epochs}; raise it, or drop the flag"
            )
    _introduce(loop, shares, plan.notes, resumed=bool(state))
    return loop


def _check_arguments(loss: Loss, has_void: bool) -> None:
    names = ["outputs", "mask", "valid"][: 2 + has_void]
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*names)
    except TypeError as error:
        reason = ", since the masks have void" * has_void
        raise UserError(f"the loss must take the arguments {', '.join(names)}{reason}") from error
    except ValueError:  # a built-in function tells no signature
        pass


def _introduce(loop: Loop, shares: list[list[range]], notes: list[str], resumed: bool) -> None:
    config, team, folder, start = loop.config, loop.team, loop.folder, loop.config.start
    source = (
        start.init
        or start.backbone_weights
        or ("pretrained backbone" if start.pretrained else "random weights")
    )
    size = spell_size(config.network.size)
    backend = choose(torch.empty(0, device=team.device))
    parts = " + ".join(str(len(part)) for share in shares for part in share)
    team.say(
        f"{type(loop.trainer.model).__name__} on {config.network.backbone} at {size} px, "
        f"{sum(p.numel() for p in loop.trainer.model.parameters()) / 1e6:.2f} M parameters, from {source}",
        f"{team.size} × {team.device.type}, {backend} backend, {config.running.precision}, "
        f"{loop.loader.steps_per_epoch} steps of {parts} images an epoch",
        *notes,
        _rates(config.recipe),
        f"{f'Resuming at step {loop.trainer.step} in' if resumed else 'Writing to'} {folder.path}"
        + (f"; the run in {folder.out} stays until this one has finished" if folder.is_replacement else ""),
    )


def _rates(recipe: Recipe) -> str:
    line = (
        f"Learning rate {recipe.lr:g} (--lr), and {recipe.lr * recipe.backbone_lr_scale:g} in the backbone"
        f" (--backbone-lr-scale {recipe.backbone_lr_scale:g})"
    )
    line += f", less in earlier blocks (--layer-decay {recipe.layer_decay:g})" * (recipe.layer_decay < 1)
    return line + f", none in the first {recipe.frozen_blocks} (--frozen-blocks)" * bool(recipe.frozen_blocks)


def _cache_bytes(config: Config) -> float:
    if config.running.cache_gb is not None:
        return config.running.cache_gb * 1e9
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(CACHE_BYTES, psutil.virtual_memory().available / 4 / neighbours)


def _load_data(config: Config, folder: RunFolder, team: Team, threads: int, format_version: int) -> Splits:
    data = config.data
    if data.is_demo:
        team.say(demo.NOTICE)
        team.on_main(lambda: write_scenes(folder.scenes))
    training = Sources(
        [folder.scenes] if data.is_demo else data.data, list(zip(data.images, data.masks, strict=True))
    )
    validation = Sources(data.val_data, list(zip(data.val_images, data.val_masks, strict=True)))
    if format_version == 1:
        splits = version1.make_splits(training, validation, data.val_fraction)
    else:
        values = config.values
        reading = Reading(Choice.parse(values.mask_object, values.mask_void), values.photo_range)
        splits = make_splits(training, validation, data.val_fraction, threads, team.is_main, reading)
    holders = {path.parent for pair in splits.digests for path in (pair.image, pair.mask)}
    if folder.out.resolve() in map(Path.resolve, holders):
        raise UserError(
            f"the run's files would be mixed with the images in {folder.out}; choose another --out"
        )
    if len(set(team.on_each(lambda: splits.fingerprint))) > 1:
        raise UserError("the machines see different images under --data; give each the same copy")
    team.say(*splits.summary[-1 if data.is_demo else 0 :])
    return splits


def _run(loop: Loop, resume: bool) -> None:
    folder, config = loop.folder, loop.config

    def begin() -> None:
        folder.remove_partial_files()
        if not resume:
            folder.clear()  # only a replacement that never finished can lie here
        header = {"format_version": CONFIG_VERSION, "model": config.model_name}
        write_json(folder.config, header | config.settings())
        write_paths(folder.held_out, [pair.image for pair in loop.splits.val])

    loop.team.on_main(begin)
    try:
        loop.run()
    except Exception:
        # A run that failed before it saved anything must not stand in the way of the corrected command.
        if loop.team.is_main and not (resume or folder.checkpoint.exists()):
            folder.clear()
        raise
