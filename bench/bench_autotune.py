"""Autotunes both models' training and prediction passes with an empty cache, and then again from the cache.

It fails if a kernel is wrong or raises.
"""

import argparse
import json
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from bench_models import CPU_TRAINING_BATCH, PAPER

from owinca_kernels import autotune
from owinca_models import create_model
from owinca_models.graphs import timed_convolutions
from owinca_train.allocator import keep_freed_memory
from owinca_train.training.gradients import Gradients

PREDICTION_BATCH_SIZE = 8


def measure_model(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    size, batch_size = (64, 2) if options.tiny else PAPER[name]
    backbone, width = ("resnet10t", 16) if options.tiny else ("resnet50", 128)
    model = create_model(name, backbone, size=size, width=width).to(options.device)
    model.set_channels_last_weights()
    batch_sizes = (
        (CPU_TRAINING_BATCH,) * 2 if options.device == "cpu" else (batch_size, PREDICTION_BATCH_SIZE)
    )
    batch = [
        torch.zeros(batch_sizes[0], size, size, *rest, dtype=torch.uint8, device=options.device)
        for rest in ([3], [])
    ]
    gradients = Gradients(
        model, batch_sizes[0], getattr(torch, options.dtype), undecided=False, compile=False
    )
    passes = {
        "training": partial(gradients.autotune, [batch]),
        "prediction": partial(
            autotune, model, torch.zeros(batch_sizes[1], 3, size, size, device=options.device)
        ),
    }
    rows = []
    for label, run_autotune in passes.items():
        model.train(label == "training")
        first, second = run_autotune(), run_autotune()
        print(f"{name}, {label}", first, f"From the cache: {second.seconds:.2f} s", sep="\n", flush=True)
        calls = [row._asdict() | {"dtype": str(row.dtype)} for row in first.rows]
        rows.append(
            {
                "name": f"autotune {name} {label}",
                "seconds": first.seconds,
                "cached_seconds": second.seconds,
                "calls": calls,
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="of training")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal at tiny sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    options, rows = parser.parse_args(), []
    keep_freed_memory()
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        timed_convolutions(),
        warnings.catch_warnings(record=True) as caught,
    ):
        os.environ["OWINCA_CACHE_DIR"] = cache_directory
        for name in PAPER:
            rows += measure_model(name, options)
            if options.json:  # after each model, so that a run that times out keeps its results
                options.json.write_text(json.dumps({"rows": rows}, indent=1) + "\n")
    if failures := [str(warning.message) for warning in caught if "owinca_kernels" in str(warning.message)]:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
