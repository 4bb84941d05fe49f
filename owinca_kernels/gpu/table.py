"""Launch configurations, by architecture, kernel and shape."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from owinca_kernels.private import constant_under_compile

PATH = Path(__file__).with_name("launch_table.json")

# architecture or "default" -> kernel -> the largest size that an entry serves -> Tile
entries: dict[str, dict[str, dict[str, list[int]]]] = json.loads(PATH.read_text())

# Launches that reach no card, interpreted or only compiled, are planned for this one.
stand_in = "sm_90"

_lookups: list[set[tuple[str, str]]] = []


class Tile(NamedTuple):
    block: int  # positions along the long axis that a program holds at once
    warps: int
    stages: int
    # NVIDIA only. 0 lets ptxas choose: it then uses fewer, but may spill one or two to reach a round number.
    registers: int


@cache
def _card(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


@constant_under_compile
def architecture(device: torch.device) -> str:
    return _card(device) if device.type == "cuda" else stand_in


def size_class(kernel: str, size: int) -> str:
    return next(limit for limit in entries["default"][kernel] if size <= int(limit))


def tile(kernel: str, size: int, device: torch.device) -> Tile:
    """`size` is the bytes that one position takes across a padded head."""
    limit = size_class(kernel, size)
    for lookups in _lookups:
        lookups.add((kernel, limit))
    tuned = entries.get(architecture(device), {}).get(kernel, {})
    return Tile(*tuned.get(limit, entries["default"][kernel][limit]))


@contextmanager
def record_lookups() -> Iterator[set[tuple[str, str]]]:
    """Yield a set that collects the kernel and size class of each entry that is read."""
    _lookups.append(set())
    try:
        yield _lookups[-1]
    finally:
        _lookups.pop()


def update_entries(architecture: str, configs: dict[str, dict[str, list[int]]]) -> bool:
    """Override entries for `architecture`, in memory only. Return whether any changed."""
    current = entries.get(architecture, {})
    entries[architecture] = current | {
        kernel: current.get(kernel, {}) | sizes for kernel, sizes in configs.items()
    }
    return entries[architecture] != current


def dumps() -> str:
    """The table as JSON, with a line for each kernel."""
    cards = []
    for card, kernels in entries.items():
        lines = ",\n".join(f'    "{kernel}": {json.dumps(tiles)}' for kernel, tiles in kernels.items())
        cards.append(f'  "{card}": {{\n{lines}\n  }}')
    return "{\n" + ",\n".join(cards) + "\n}\n"
