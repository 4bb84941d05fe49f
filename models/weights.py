"""Weights files: ours, in safetensors, and the FSEL authors'. Opening either runs no code."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load as deserialize
from safetensors.torch import save as serialize
from torch import Tensor, nn

from owinca_models.config import IMAGENET, FSELConfig, OWinCANetConfig
from owinca_models.detector import Detector
from owinca_models.errors import WeightsError
from owinca_models.factory import MODELS, assemble, check_loadable, configure
from owinca_models.files import replacing
from owinca_models.fsel import authors

FORMAT_VERSION = 2
METADATA_KEY = "owinca"
HUB_FILE = "model.safetensors"
HUB_PREFIX = "hf-hub:"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the weights and configuration to one safetensors file. An older one is replaced atomically."""
    detector = next((module for module in model.modules() if isinstance(module, Detector)), None)
    if detector is None:
        raise TypeError(f"model must come from create_model or load, got {type(model).__name__}")
    check_loadable(detector)
    header = {"format_version": FORMAT_VERSION, "model": detector.name, "config": asdict(detector.config)}
    header["training"] = detector.training_record
    # Copies, since safetensors refuses the tensors that some backbones share between layers.
    tensors = {
        name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in detector.state_dict().items()
    }
    with replacing(Path(path)) as partial:
        partial.write_bytes(serialize(tensors, {METADATA_KEY: json.dumps(header)}))


def load(source: str | os.PathLike[str]) -> Detector:
    """A model on the CPU, ready for inference.

    `source` is a file from `save`, a folder or Hugging Face Hub repository ("hf-hub:owner/name") that holds
    one as model.safetensors, or a .pth file from the FSEL authors' code.
    """
    path = locate(source)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows an 8-byte length
    header, state = _read_ours(path) if is_safetensors else _read_authors(path)
    if isinstance(name := header.get("model"), str) and name not in MODELS:
        raise WeightsError(
            f"{path} holds the model {name[:100]!r}, which is not registered, and a weights file never"
            " imports code. First import the module that has its @register_model; for a command, run a"
            " script that imports that module and then calls owinca_train.cli.main()"
        )
    try:
        config = configure(header["model"], **header["config"])
        uses_width = isinstance(config, (FSELConfig, OWinCANetConfig))
        if uses_width and all(config.width not in value.shape for value in state.values()):
            raise ValueError(f"no tensor has its width, {config.width}")  # before it fills the memory
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            model = assemble(header["model"], config)
        model.training_record = dict(header.get("training", {}))
        if any(value.dtype == torch.float64 for value in state.values()):
            model.double()
        model.load_state_dict(state)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"{path} does not match the model it describes: {str(error)[:500]}") from error
    return model.eval()


def locate(source: str | os.PathLike[str]) -> Path:
    """Only the prefix leads to the Hub, so a mistyped path sends nothing out."""
    if (name := os.fspath(source)).startswith(HUB_PREFIX):
        try:
            return Path(hf_hub_download(Path(name.removeprefix(HUB_PREFIX)).as_posix(), HUB_FILE))
        except Exception as error:  # the Hub client's network errors share no type
            raise WeightsError(
                f"{name} is no reachable Hub repository with {HUB_FILE} ({type(error).__name__})"
            ) from error
    path = Path(source) / HUB_FILE if Path(source).is_dir() else Path(source)
    if not path.is_file():
        hint = (
            f"; for a Hub repository, write {HUB_PREFIX}{name}"
            if len(path.parts) == 2 and not path.parent.exists()
            else ""
        )
        raise WeightsError(f"there is no weights file at {path}{hint}")
    return path


def _read_ours(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    content = path.read_bytes()  # safetensors opens only paths that are UTF-8
    try:
        state = deserialize(content)
        listing = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = json.loads(listing["__metadata__"][METADATA_KEY])
        version = int(header["format_version"])
    except SafetensorError as error:
        raise WeightsError(f"{path} is damaged or incomplete: {error}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise WeightsError(f"{path} was not written by owinca_models.save, so it names no model") from error
    if version > FORMAT_VERSION:
        raise WeightsError(f"{path} has format version {version}; upgrade owinca-kernels to read it")
    if version == 1 and isinstance(header.get("config"), dict):  # every backbone then got ImageNet's
        header["config"] |= IMAGENET
    return header, state


def _looks_like_onnx(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3)[::2] == b"\x08\x12"  # the tags of its version and of its producer's name


def _read_authors(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with path.open("rb") as file:  # given a path, torch would go by its suffix
            state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler fails in many ways on other files
        if _looks_like_onnx(path):
            raise WeightsError(
                f"{path} is an ONNX file, which only a runtime can use; give the weights that it came from"
            ) from error
        raise WeightsError(
            f"{path} is damaged, is not a weights file, or holds code, which is never run"
        ) from error
    plain = isinstance(state, dict) and all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()
    )
    if not plain or not authors.is_theirs(state):
        raise WeightsError(
            f"{path} is neither a file from owinca_models.save nor an FSEL authors' state dict"
        )
    backbone, state = authors.convert(state)
    return {"model": "fsel", "config": {"backbone": backbone, **IMAGENET}}, state
