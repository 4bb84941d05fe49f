"""Runs the Python examples of every page, in order, in a folder with a model.safetensors and a photo.jpg."""

import re
import shutil
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from owinca_models import create_model, save
from owinca_models.config import CONFIGS
from owinca_models.factory import MODELS
from owinca_train.data.synthetic import make_scene

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    model = create_model("owincanet", backbone="test_resnet", pretrained=False, size=64, width=16, heads=2)
    save(model, folder / "model.safetensors")
    Image.fromarray(make_scene(np.random.default_rng(0))[0][:80]).save(folder / "photo.jpg")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@mock.patch.dict(MODELS)  # a page may register a model
@mock.patch.dict(CONFIGS)
def test_examples_run(page, files, tmp_path, monkeypatch, skip_onnx):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if skip_onnx and "onnx" in block[1]:
            continue
        above = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks give the page's line numbers
        exec(compile(above + textwrap.dedent(block[1]), str(page), "exec"), names)
