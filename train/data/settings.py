"""The augmentation's flags, apart from its code so that `--help` loads no image library."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    hflip: bool = False
    """Flip half of the images left to right."""
    vflip: bool = False
    """Flip half of the images top to bottom."""
    crop: float = 0.0
    """Cut a random part, up to this fraction, off the width and off the height."""
    mosaic: float = 0.0
    """The chance that a sample is four images meeting at a random point."""
    rotate: float = 0.0
    """The chance of a rotation by up to 15 degrees."""
    color_jitter: float = 0.0
    """Scale brightness, contrast and saturation, each by up to this fraction."""
