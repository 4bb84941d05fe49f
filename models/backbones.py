"""timm models as feature extractors at strides 4 to 32."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from owinca_models.config import IMAGENET, STRIDES, DetectorConfig, Size, spell_size
from owinca_models.errors import WeightsError
from owinca_models.recompute import innermost_blocks
from owinca_models.transformer import TOKEN_STRIDE, TransformerPyramid

Pretrained = bool | str | os.PathLike[str]


@cache
def _probe(name: str, size: Size) -> Any:
    """timm's own feature extractor, without weights."""
    if not timm.is_model(name):
        raise ValueError(f"backbone must be a timm model name, such as resnet50 or pvt_v2_b4; got {name!r}")
    try:
        with torch.device("meta"):
            return timm.create_model(name, features_only=True, **_told_size(name, size))
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"backbone {name} cannot give feature maps at size {spell_size(size)}: {error}"
        ) from error


def _told_size(name: str, size: Size) -> dict[str, Any]:
    """Models that are built for one resolution, such as Swin, need to be told it."""
    return {"img_size": size} if timm.get_pretrained_cfg_value(name.split(".")[0], "fixed_input_size") else {}


def _extractor(config: DetectorConfig, **options: Any) -> Any:
    name, size = config.backbone, config.size
    probe = _probe(name, size)
    if config.drop_path:
        options["drop_path_rate"] = config.drop_path
    last_at = {stage["reduction"]: index for index, stage in enumerate(probe.feature_info.info)}
    if last_at.keys() >= set(STRIDES):
        stages = tuple(last_at[stride] for stride in STRIDES)
        options |= _told_size(name, size)
        return timm.create_model(name, features_only=True, out_indices=stages, **options)
    network = getattr(probe, "model", None)
    if len(last_at) > 1 or not hasattr(network, "forward_intermediates"):
        raise ValueError(
            f"backbone {name} has feature maps at strides {list(last_at)}, not at {list(STRIDES)},"
            " and it is not a plain vision transformer"
        )
    # With its position table left at the pretrained size, the same weights serve every size.
    resizes = hasattr(network, "dynamic_img_size")
    height, width = (side // TOKEN_STRIDE * min(last_at) for side in config.shape)
    scaled = height if height == width else (height, width)
    options |= {"dynamic_img_size": True} if resizes else _told_size(name, scaled)
    return TransformerPyramid(timm.create_model(name, num_classes=0, **options))


@cache
def check_map_sizes(config: DetectorConfig) -> None:
    """Some backbones lose a border at each stage, and some run only at certain sizes."""
    name, size = config.backbone, spell_size(config.size)
    try:
        with torch.device("meta"):
            backbone = _extractor(config).eval()
    except TypeError as error:
        if not config.drop_path:
            raise
        raise ValueError(f"backbone {name} has no drop path; leave drop_path at 0") from error
    try:
        with torch.device("meta"), torch.no_grad():
            maps = feature_maps(backbone, torch.empty(1, 3, *config.shape))
    except (AssertionError, RuntimeError, ValueError) as error:
        if "meta" in str(error).lower():  # it needs real values, so its shapes cannot be known here
            return
        native = timm.get_pretrained_cfg_value(name.split(".")[0], "input_size") or ["its own"]
        raise ValueError(
            f"backbone {name} does not run at size {size}; it was made for size {native[-1]}"
        ) from error
    shapes = [tuple(x.shape[2:]) for x in maps]
    wanted = [tuple(side // stride for side in config.shape) for stride in STRIDES]
    if shapes != wanted:
        raise ValueError(
            f"backbone {name} gives maps of {shapes} pixels at size {size}, and the decoder needs"
            f" {wanted}; choose another backbone"
        )


def feature_maps(backbone: nn.Module, images: torch.Tensor) -> list[torch.Tensor]:
    """As [B, C, H, W], also from a backbone that puts the channels last."""
    maps = backbone(images)
    return [x.permute(0, 3, 1, 2) for x in maps] if getattr(backbone, "output_fmt", "") == "NHWC" else maps


def create_backbone(config: DetectorConfig, pretrained: Pretrained) -> nn.Module:
    """`pretrained` is False, True for timm's download, or a local file of timm weights. They load whole."""
    name = config.backbone
    if pretrained is False:
        return _extractor(config)
    if pretrained is True:
        problem = (
            f"could not download pretrained weights for {name}. Give a local file instead, as "
            'pretrained="FILE" or --backbone-weights FILE, or start from random weights with --no-pretrained'
        )
    else:
        problem = f"{pretrained} does not hold weights for the backbone {name}; check --backbone"
        if not Path(pretrained).is_file():
            raise WeightsError(f"the backbone weights {pretrained} are not a file")
        if not Path(pretrained).stat().st_size:
            raise WeightsError(
                f"the backbone weights {pretrained} are an empty file; copy or download them again"
            )
    try:
        if pretrained is True:
            return _load_whole(config)
        return _from_file(config, os.fspath(pretrained))
    except Exception as error:  # hub clients and file readers share no error type
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise WeightsError(f"{problem} ({cause})") from error


def _from_file(config: DetectorConfig, file: str) -> nn.Module:
    """A feature extractor names its tensors otherwise than the classifier that timm expects a file from."""
    with torch.device("meta"):
        names = _extractor(config).state_dict().keys()
    if not file.endswith(".npz") and (state := timm.models.load_state_dict(file)).keys() == names:
        backbone = _extractor(config)
        backbone.load_state_dict(state)
        return backbone
    # timm drops a classifier from the file only if it expects one.
    return _load_whole(config, pretrained_cfg_overlay={"file": file, "num_classes": 1000})


@contextmanager
def _noting_loads() -> Iterator[list[tuple[nn.Module, Any]]]:
    """Comes to hold the network that was built and loaded meanwhile, with what load_state_dict found."""
    loads: list[tuple[nn.Module, Any]] = []
    handles = {}

    def note(module: nn.Module, result: Any) -> None:
        loads[:] = [(module, result)]  # the outermost module is the last to report

    def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if parent not in handles:
            handles[parent] = parent.register_load_state_dict_post_hook(note)

    try:
        with register_module_module_registration_hook(watch):
            yield loads
    finally:
        for handle in handles.values():
            handle.remove()


def _load_whole(config: DetectorConfig, **options: Any) -> nn.Module:
    """timm loads the classifier that it cuts a feature extractor from with strict=False."""
    with _noting_loads() as loads:
        backbone = _extractor(config, pretrained=True, **options)
    kept = {id(tensor) for tensor in backbone.state_dict(keep_vars=True).values()}
    for classifier, result in loads:
        used = {key for key, tensor in classifier.state_dict(keep_vars=True).items() if id(tensor) in kept}
        parts = {key.partition(".")[0] for key in used}
        if missing := [key for key in result.missing_keys if key in used]:
            raise ValueError(f"it lacks {len(missing)} of {len(used)} tensors, such as {missing[0]}")
        if extra := [key for key in result.unexpected_keys if key.partition(".")[0] in parts]:
            raise ValueError(f"it has {len(extra)} tensors too many, such as {extra[0]}")
    return backbone


def keep_norm_gradients_exact(backbone: nn.Module) -> None:
    """Under a CPU's autocast, torch's layer norm adds up its weights' gradients in half precision.

    On a stride-4 map that loses half of the bias's. So it gets float32 inputs there, as it does on a GPU.
    """
    for layer in backbone.modules():
        if isinstance(layer, nn.LayerNorm) and layer.elementwise_affine:
            layer.register_forward_pre_hook(_in_the_weights_dtype)


def _in_the_weights_dtype(layer: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    trains = torch.is_grad_enabled() and inputs[0].is_cpu
    return (inputs[0].to(layer.weight.dtype), *inputs[1:]) if trains else inputs


def normalization_of(backbone: Any) -> dict[str, tuple[float, float, float]]:
    return {name: backbone.pretrained_cfg.get(name, usual) for name, usual in IMAGENET.items()}


def channels_of(backbone: Any) -> list[int]:
    return backbone.channels if isinstance(backbone, TransformerPyramid) else backbone.feature_info.channels()


def pretrained_layers(backbone: nn.Module) -> list[list[nn.Module]]:
    network = backbone.transformer if isinstance(backbone, TransformerPyramid) else backbone
    blocks = set(innermost_blocks(network))
    layers: list[list[nn.Module]] = [[]]
    for module in network.modules():
        if module in blocks:
            layers.append([])
        layers[-1].append(module)
    return layers
