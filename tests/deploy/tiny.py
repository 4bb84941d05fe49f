"""Small models and inputs, and the command line run in this process."""

import numpy as np
import pytest
import torch
from PIL import Image

from owinca_models import create_model
from owinca_train.cli import main
from owinca_train.images import resize


def tiny_model(name, **options):
    """Its batch norms have seen data, so that its output depends on its input."""
    torch.manual_seed(0)
    options = {"backbone": "test_resnet", "size": 64, "width": 16, "heads": 2} | options
    model = create_model(name, pretrained=False, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    size = model.config.size
    with torch.no_grad():
        model(
            torch.from_numpy(np.stack([photo(size, size, seed) for seed in range(4)])).movedim(3, 1) / 60 - 2
        )
    return model.eval()


def photo(height=50, width=70, seed=0):
    return resize(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), (height, width))


def write(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)
    return path


def read(path):
    with Image.open(path) as image:
        return np.array(image)


def owinca(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code
