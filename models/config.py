"""What defines a model. A weights file stores every field, and training makes a flag of each.

A field's docstring is its flag's help. Nothing here imports torch, so that `--help` comes at once.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Literal

from owinca_models.conversion import convert, types_of

STRIDES = (4, 8, 16, 32)
MAX_SIZE = 8192
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

Size = int | tuple[int, int]  # a square's side, or (height, width)


def shape_of(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def spell_size(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]} × {size[1]}"


@dataclass(frozen=True)
class DetectorConfig:
    """The options that every model has."""

    backbone: str = "pvt_v2_b4"
    """A timm model: a plain vision transformer, or one with feature maps at strides 4, 8, 16 and 32."""
    size: Size = 416
    """The side that images are resized to, or their height and width. Multiples of 32."""
    width: int = 128
    """Channels in the decoder."""
    heads: int = 8
    """Attention heads."""
    drop_path: float = field(default=0.0, kw_only=True)
    """The chance that training skips the backbone's last block. Earlier blocks are skipped less often."""
    mean: tuple[float, float, float] | None = field(default=None, kw_only=True)
    """The mean of the backbone's normalisation. None: the one that it was pretrained with."""
    std: tuple[float, float, float] | None = field(default=None, kw_only=True)
    """The standard deviation of that normalisation."""

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width, whichever form `size` has."""
        return shape_of(self.size)

    def __post_init__(self) -> None:
        kinds = types_of(type(self))
        for name in (option.name for option in fields(self)):
            object.__setattr__(self, name, convert(name, getattr(self, name), kinds[name]))
        if self.shape[0] == self.shape[1]:
            object.__setattr__(self, "size", self.shape[0])
        for name, least in (("mean", -math.inf), ("std", 0)):
            if not all(least < x < math.inf for x in getattr(self, name) or ()):
                raise ValueError(f"{name} must be finite and above {least}, got {getattr(self, name)}")
        for name, values, unit in (("size", self.shape, STRIDES[-1]), ("width", [self.width], 4)):
            if any(value < unit or value % unit for value in values):
                raise ValueError(f"{name} must be a positive multiple of {unit}, got {getattr(self, name)}")
        if not 0 <= self.drop_path < 1:
            raise ValueError(f"drop_path must be 0 or more, and less than 1; got {self.drop_path!r}")
        if max(self.shape) > MAX_SIZE:
            raise ValueError(f"size must be at most {MAX_SIZE}, got {self.size}")


@dataclass(frozen=True)
class FSELConfig(DetectorConfig):
    """FSEL's options."""

    inverse: Literal["flattened", "spatial"] = "flattened"
    """The frequency attention's inverse transform: the authors' code's, or their paper's."""
    etb: bool = True
    """Entanglement transformer blocks (ETB)."""
    drp: bool = True
    """Dual-domain reverse parsers."""
    jdpm: bool = True
    """The joint domain perception module."""
    fsa: bool = True
    """Frequency self-attention in each ETB."""
    ssa: bool = True
    """Spatial self-attention in each ETB."""
    frequency_ffn: bool = True
    """The frequency half of each ETB's feed-forward network."""
    spatial_ffn: bool = True
    """The spatial half of each ETB's feed-forward network."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.etb and not ((self.fsa or self.ssa) and (self.frequency_ffn or self.spatial_ffn)):
            raise ValueError("an ETB needs fsa or ssa, and frequency_ffn or spatial_ffn; or turn etb off")


@dataclass(frozen=True)
class OWinCANetConfig(DetectorConfig):
    """OWinCANet's options."""

    size: Size = 512
    guidance: tuple[tuple[int, int], ...] = ((4, 1), (4, 2), (4, 3))
    """Pairs of a guiding level and the level that it enhances, applied in order. No pairs: no attention."""
    windows: tuple[int, int, int] = (8, 4, 2)
    """The window's side at levels 1, 2 and 3, in pixels of the guiding map."""
    partition: Literal["overlap", "tile", "shifted"] = "overlap"
    """How the windows are laid out."""
    reduce: Literal["mean", "sum"] = "mean"
    """How overlapping windows are combined."""
    alpha: float = 0.5
    """The attention's share of each enhanced map at the start of training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(not 4 >= guide > level >= 1 for guide, level in self.guidance):
            raise ValueError(
                f"guidance must be (guide, level) pairs with 4 >= guide > level >= 1, got {self.guidance}"
            )


# Each model's options, by its name. `register_model` adds to it.
CONFIGS: dict[str, type[DetectorConfig]] = {"fsel": FSELConfig, "owincanet": OWinCANetConfig}
