"""Turns a state dict saved by the FSEL authors' code (CSYSI/FSEL) into ours."""

import re

import torch
from timm.models.pvt_v2 import checkpoint_filter_fn
from torch import Tensor

State = dict[str, Tensor]

ENCODER = "shared_encoder."
RELEASED_NAMES = {r"^Module1_": "ETB_", r"^Module2\.": "JDPM.", r"^Module3_": "DRP_"}
PVT_BY_DEPTH = {
    2: "pvt_v2_b1",
    6: "pvt_v2_b2",
    18: "pvt_v2_b3",
    27: "pvt_v2_b4",
    40: "pvt_v2_b5",
}  # of stage 3


def _convs(theirs: str, *ours: str) -> dict[str, str]:
    """Their sequences alternate convs and batch norms."""
    return {
        f"{theirs}.{2 * index + offset}": f"{name}.{part}"
        for index, name in enumerate(ours)
        for offset, part in enumerate(("conv", "norm"))
    }


def _gate(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.0": f"{ours}.squeeze", f"{theirs}.1": f"{ours}.norm", f"{theirs}.3": f"{ours}.expand"}


def _module_names() -> dict[str, str]:
    """Our name for each of their modules, under their current naming."""
    predictor = {
        **_convs("out", "head.hidden"),
        "out.3": "head.logits",
        **_gate("weight", "filter"),
        "norm": "norm",
    }
    jdpm = {**predictor, **_convs("conv1", "entry"), **_convs("reduce", "merge")}
    for index, dilation in enumerate((3, 5, 7, 9)):
        jdpm |= _convs(f"Dconv{dilation}", f"branches.{index}.0", f"branches.{index}.1")
    drp = {
        **predictor,
        **_convs("conv", "entry", "joint.0", "joint.1"),
        **_convs("conv3", "spatial_entry", "spatial.0", "spatial.1"),
    }
    transformer = {
        "norm1.body": "attention_norm",
        "norm2.body": "ffn_norm",
        "attn_F": "fsa",
        "attn_F.project_out": "fsa.project",
        **_gate("attn_F.weight", "fsa.filter"),
        "attn_S": "ssa",
        "attn_S.conv_3": "ssa.local.small",
        "attn_S.conv_5": "ssa.local.large",
        "attn_S.project_out": "ssa.project",
        "ffn.dwconv1": "ffn.depthwise",
        "ffn.dwconv2": "ffn.pairwise",
        "ffn.project_out": "ffn.project",
        **_gate("ffn.weight", "ffn.magnitude"),
        **_gate("ffn.weight1", "ffn.filter"),
    }
    for index, role in enumerate(("query", "key", "value"), 1):
        for side, part in ((1, "mix"), (3, "scales.small"), (5, "scales.large")):
            transformer[f"attn_S.qkv{index}conv_{side}"] = f"ssa.{role}.{part}"
    etb = {**_convs("conv1", "entry"), **_convs("reduce", "merge")}
    etb |= {f"Module1.{theirs}": ours for theirs, ours in transformer.items()}
    blocks = [
        ("JDPM", "locate", jdpm),
        *((f"ETB_{index + 2}", f"blocks.{index}", etb) for index in range(4)),
        *((f"DRP_{3 - index}", f"parsers.{index}", drp) for index in range(3)),
    ]
    names = {f"{theirs}.{a}": f"{ours}.{b}" for theirs, ours, inner in blocks for a, b in inner.items()}
    return names | _convs("up", "up.widen", "up.smooth")


MODULE_NAMES = _module_names()


def _swap_halves(name: str, value: Tensor) -> Tensor:
    """The released network feeds its second feed-forward stage cat(spatial, frequency); ours, the reverse."""
    if re.search(r"ffn\.(pairwise|filter\.expand)\.", name):
        return value.roll(value.shape[0] // 2, 0)
    if name.endswith("ffn.filter.squeeze.weight"):
        return value.roll(value.shape[1] // 2, 1)
    if name.endswith("ffn.project.weight"):
        return torch.cat([half.roll(half.shape[1] // 2, 1) for half in value.chunk(2, 1)], 1)
    return value


def _backbone(state: State) -> tuple[str, State]:
    """The timm name of their encoder, and its weights as timm's feature extractor names them."""
    state = {key: value for key, value in state.items() if not key.startswith(("fc.", "head."))}
    if "patch_embed1.proj.weight" not in state:
        return "res2net50d" if "layer1.0.convs.0.weight" in state else "resnet50", state
    depth = sum(bool(re.fullmatch(r"block3\.\d+\.norm1\.weight", key)) for key in state)
    narrow = state["patch_embed1.proj.weight"].shape[0] == 32
    renamed = checkpoint_filter_fn(state, None)
    return (
        "pvt_v2_b0" if narrow else PVT_BY_DEPTH.get(depth, "pvt_v2_b4"),
        {key.replace("stages.", "stages_"): value for key, value in renamed.items()},
    )


def is_theirs(state: State) -> bool:
    return any(key.removeprefix("module.").startswith(ENCODER) for key in state)


def convert(state: State) -> tuple[str, State]:
    """The backbone's name and our state dict. Keys that we do not know keep their names, and fail to load."""
    state = {key.removeprefix("module."): value for key, value in state.items()}
    released = any(key.startswith("Module2.") for key in state)
    backbone, encoder = _backbone(
        {key.removeprefix(ENCODER): value for key, value in state.items() if key.startswith(ENCODER)}
    )
    ours = {f"backbone.{key}": value for key, value in encoder.items()}
    for key, value in state.items():
        if key.startswith(ENCODER) or key.endswith(
            ".Module1.project_out.weight"
        ):  # never used by their network
            continue
        for pattern, current in RELEASED_NAMES.items():
            key = re.sub(pattern, current, key)
        module, _, leaf = key.rpartition(".")
        name = f"{MODULE_NAMES.get(module, module)}.{leaf}"
        value = value.flatten() if leaf == "temperature" else value
        ours[name] = _swap_halves(name, value) if released else value
    return backbone, ours
