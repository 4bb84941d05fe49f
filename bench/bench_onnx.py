"""Times ONNX Runtime on the exported models beside our own CPU path, on one image."""

import argparse
import statistics
import tempfile
from pathlib import Path

import checkout  # noqa: F401
import torch
from harness import alternate, hardware

from owinca_kernels import use_backend
from owinca_models import create_model, load, save
from owinca_train.allocator import keep_freed_memory
from owinca_train.deploy.export import export_onnx, onnxruntime  # with its telemetry off

MODELS = (("fsel", "resnet50"), ("owincanet", "pvt_v2_b4"))


def write_files(name: str, backbone: str, weights: Path, exported: Path) -> None:
    """Random weights, whose batch norms have seen one batch so that values stay in their usual range."""
    torch.manual_seed(0)
    model = create_model(name, backbone=backbone, pretrained=False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, 3, model.config.size, model.config.size))
    save(model, weights)
    print(f"{exported.name}: within {export_onnx(model, exported):.1e} of PyTorch", flush=True)


def compare(weights: Path, exported: Path, rounds: int) -> str:
    model, settings = load(weights), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin on into torch's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported, settings, ["CPUExecutionProvider"])
    images = torch.randn(1, 3, model.config.size, model.config.size)
    runs = {
        "ours": lambda: model(images),
        "ONNX Runtime": lambda: session.run(None, {"images": images.numpy()}),
    }
    with torch.inference_mode(), use_backend("cpu"):
        times = alternate(runs, "cpu", rounds, 0)
    medians = ", ".join(
        f"{label} {statistics.median(seconds) * 1e3:.0f} ms"
        f" ({min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f})"
        for label, seconds in times.items()
    )
    return f"{model.name}, {model.config.backbone}, {model.config.size} px: {medians}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, metavar="DIR", help="keep the exports here, and reuse them")
    parser.add_argument("--rounds", type=int, default=9, help="alternating runs of each")
    options = parser.parse_args()
    keep_freed_memory()
    print(f"{hardware('cpu')}, torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, float32")
    with tempfile.TemporaryDirectory() as scratch:
        for name, backbone in MODELS:
            weights = (options.files or Path(scratch)) / f"{name}-{backbone}.safetensors"
            exported = weights.with_suffix(".onnx")
            if not exported.exists():
                write_files(name, backbone, weights, exported)
            print(compare(weights, exported, options.rounds), flush=True)


if __name__ == "__main__":
    main()
