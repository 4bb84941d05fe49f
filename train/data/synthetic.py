"""Generated camouflage scenes for the demo.

An object has its background's colours and brightness. Only the direction and size of its pattern differ, and
both are random in each scene, so a model has to compare a region with its surroundings.
"""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from owinca_train.data.cache import Sample

SIDE = 96
SCENES = {"train": 800, "val": 24, "test": 64}


def make_scene(rng: np.random.Generator) -> Sample:
    mask = _body(rng)
    direction, grain = rng.uniform(0, np.pi), rng.uniform(1.0, 1.4)
    ground = _pattern(direction, grain, rng)
    coat = _pattern(direction + rng.uniform(0.25, 0.75) * np.pi, grain * rng.uniform(0.6, 0.9), rng)
    level = np.where(mask, coat, ground) + 0.4 * _pattern(0, 10, rng, stretch=1)
    earth = rng.uniform((70, 75, 40), (160, 150, 100))
    palette = earth * np.array([[0.35], [0.8], [1.15], [1.55]]) + rng.normal(0, 8, (4, 3))
    image = np.stack([np.interp(level, (-1.6, -0.4, 0.4, 1.6), channel) for channel in palette.T], axis=-1)
    return image.clip(0, 255).astype(np.uint8), mask


def write_scenes(folder: Path) -> None:
    """Writes the same scenes every time, as {train,val,test}/{images,masks}."""
    for stream, (split, count) in enumerate(SCENES.items()):
        rng = np.random.default_rng(stream)
        for index in range(count):
            for kind, array in zip(("images", "masks"), make_scene(rng), strict=True):
                (folder / split / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(
                    folder / split / kind / f"synthetic-{index:04}.png", compress_level=1
                )


def _pattern(direction: float, grain: float, rng: np.random.Generator, stretch: float = 2.5) -> np.ndarray:
    """Noise of unit variance, blurred more along `direction` than across it."""
    v, u = np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)
    along, across = (
        u * np.cos(direction) + v * np.sin(direction),
        v * np.cos(direction) - u * np.sin(direction),
    )
    blur = np.exp(-2 * (np.pi * grain) ** 2 * ((stretch * along) ** 2 + across**2))
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((SIDE, SIDE))) * blur)
    return (noise - noise.mean()) / noise.std()


def _body(rng: np.random.Generator) -> np.ndarray:
    angle = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    lobes = sum(rng.uniform(0, 0.5 / k) * np.cos(k * angle + rng.uniform(0, 2 * np.pi)) for k in (2, 3, 4))
    radius = SIDE * rng.uniform(0.15, 0.27) * (1 + lobes)
    outline = SIDE * rng.uniform(0.22, 0.78, 2) + (radius * np.stack([np.cos(angle), np.sin(angle)])).T
    return cv2.fillPoly(np.zeros((SIDE, SIDE), np.uint8), [outline.round().astype(np.int32)], 255)
