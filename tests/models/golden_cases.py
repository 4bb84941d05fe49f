"""Redraws the weights and inputs behind the files in golden/."""

import json
import zlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch


@cache
def golden_case(name):
    arrays = dict(np.load(Path(__file__).with_name("golden") / f"{name}.npz"))
    manifest = json.loads(arrays.pop("meta").tobytes())
    recorded = {key: torch.as_tensor(value) for key, value in arrays.items()}

    def normal(label, shape):
        seed = (manifest["seed"] + zlib.crc32(label.encode())) & 0xFFFFFFFF
        return torch.as_tensor(np.random.RandomState(seed).standard_normal(shape))

    def weight(key, shape, mean, deviation):
        if "num_batches_tracked" in key:
            return torch.zeros((), dtype=torch.long)
        stored = recorded.get(f"state/{key}")
        return normal(key, shape) * deviation + mean if stored is None else stored.double()

    batch, _, height, width = manifest["input"]
    blocks = normal("masks", (batch, 1, height // 16, width // 16)) > 0.3
    masks = torch.kron(blocks.double(), torch.ones(1, 1, 16, 16))
    return SimpleNamespace(
        state={entry[0]: weight(*entry) for entry in manifest["weights"]},
        images=normal("images", manifest["input"]) + masks / 2,
        masks=masks,
        recorded=recorded,
    )
