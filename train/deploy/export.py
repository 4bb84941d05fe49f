"""ONNX export, checked against PyTorch before the file gets its name."""

import json
import logging
import os
import warnings
from pathlib import Path

# ONNX Runtime reads this once, as it loads, and otherwise starts to report to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401  torch.onnx needs it, and would say so only after loading the model
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from owinca_models import Detector
from owinca_models.config import Size, shape_of
from owinca_models.files import replacing
from owinca_train.errors import UserError
from owinca_train.images import resize
from owinca_train.normalization import MEAN, STD, normalize

OPSET = 18
TOLERANCE = 1e-3
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3)


def export_onnx(model: Detector, path: str | Path) -> float:
    """Moves the model to the CPU and writes it, from `images` to `logits`, at its own size.

    Returns the largest difference from PyTorch's logits, relative to the largest logit.
    """
    with replacing(Path(path)) as partial:
        partial.touch()  # an unwritable folder should not cost the whole export
        graph = _convert(model.eval().to("cpu", torch.float32))
        check_operators(graph)
        details = {"model": model.name, "size": model.config.size, "mean": MEAN, "std": STD}
        onnx.helper.set_model_props(graph, {"owinca": json.dumps(details)})
        onnx.save(graph, partial)
        difference = _difference(model, partial)
        if not difference <= TOLERANCE:
            raise UserError(
                f"in ONNX Runtime the logits differ from PyTorch's by {difference:.1e}, past {TOLERANCE:g},"
                f" so {path} was not written; check that the weights predict well"
            )
    return difference


def is_onnx(path: Path) -> bool:
    try:
        return bool(onnx.load(path, load_external_data=False).graph.node)
    except DecodeError:
        return False


def _convert(model: Detector) -> onnx.ModelProto:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                model,
                (_photos(TRACED_BATCH, model.config.size),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # these hold stack traces, with the paths of the exporting machine
        del node.metadata_props[:]
    return graph


def check_operators(graph: onnx.ModelProto) -> None:
    foreign = {node.op_type for node in graph.graph.node if node.domain or node.op_type in ("DFT", "STFT")}
    if foreign:
        raise UserError(f"the model needs operators that runtimes lack: {', '.join(sorted(foreign))}")


def _photos(count: int, size: Size) -> Tensor:
    """Noise at several scales, whose spectrum falls off as a photo's does."""
    random = np.random.default_rng(count)

    def photo() -> np.ndarray:
        shapes = map(shape_of, (2, 8, 32, size))
        layers = [resize(random.integers(0, 256, (*shape, 3), np.uint8), size) for shape in shapes]
        return np.average(layers, 0, (4, 3, 2, 1)).astype(np.uint8)

    return normalize(torch.from_numpy(np.stack([photo() for _ in range(count)])))


def _difference(model: Detector, path: Path) -> float:
    onnxruntime.disable_telemetry_events()  # for Windows, and for a program that imported it earlier
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    differences = []
    for batch in CHECKED_BATCHES:
        images = _photos(batch, model.config.size)
        with torch.no_grad():
            expected = model(images).numpy()
        (found,) = session.run(None, {"images": images.numpy()})
        differences.append(np.abs(found - expected).max() / np.abs(expected).max())
    return float(np.max(differences))
