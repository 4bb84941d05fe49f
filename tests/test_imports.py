"""Which parts of the project may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"owinca_kernels": "owinca_kernels", "owinca_models": "models", "owinca_train": "train"}


def source_of(module):
    package, *parts = module.split(".")
    if package not in FOLDERS:
        return None
    path = ROOT.joinpath(FOLDERS[package], *parts)
    return next(filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")), None)


def imported_by(file):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def reached_from(folder):
    reached, waiting = set(), set((ROOT / folder).rglob("*.py"))
    while waiting:
        reached.add(file := waiting.pop())
        waiting |= set(filter(None, map(source_of, imported_by(file)))) - reached
    return reached


@pytest.mark.parametrize(
    ("folder", "needed", "forbidden"),
    [("train/training", "train/predictor.py", "train/deploy"), ("models", "owinca_kernels/nn.py", "train")],
)
def test_imports_run_one_way(folder, needed, forbidden):
    reached = reached_from(folder)
    assert ROOT / needed in reached
    assert not [file for file in reached if file.is_relative_to(ROOT / forbidden)]
