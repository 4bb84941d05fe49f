"""Images a second through the real `train` and `predict` commands, on generated 1000 × 750 photos.

Each runs with the default flags, and then eagerly in fp32. Start-up is left out: training counts its second
epoch, and prediction the second half of its masks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import checkout
from bench_loader import write_photos

PHOTOS = 32  # each under several names
FLAGS = {"default": [], "eager fp32": ["--precision", "fp32", "--no-graphs"]}
TINY = ["--backbone", "test_resnet", "--size", "64", "--width", "16", "--batch-size", "4", "--device", "cpu"]


def owinca(*arguments: object) -> str:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*checkout.FOLDERS, *sys.path])}
    command = [sys.executable, "-m", "owinca_train", *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_data(folder: Path, copies: int, tiny: bool) -> None:
    folder.mkdir()
    write_photos(folder, *((100, 75, 8) if tiny else (1000, 750, PHOTOS)))
    for path in list(folder.glob("*/*")):
        for copy in range(1, copies):
            os.link(path, path.with_stem(f"{path.stem}-{copy}"))


def measure(folder: Path, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    write_data(data := folder / "data", 1 if options.tiny else options.images // PHOTOS, options.tiny)
    network = TINY if options.tiny else ["--backbone", "resnet50"]
    for label, flags in list(FLAGS.items())[: 1 if options.tiny else None]:
        for model in ("fsel",) if options.tiny else ("fsel", "owincanet"):
            run, masks = folder / f"{model} {label}", folder / f"{model} {label} masks"
            recipe = ["--no-pretrained", "--epochs", 2, "--val-fraction", 0]
            said = owinca("train", model, "--data", data, "--out", run, *network, *recipe, *flags)
            rate = json.loads((run / "scores.json").read_bytes())["epochs"][-1]["images_per_second"]
            graphs = [line for line in said.splitlines() if "CUDA graph" in line]
            yield {"name": f"train {model}", "flags": label, "images_per_second": rate, "graphs": graphs}
            owinca("predict", run / "model.safetensors", data / "images", "--out", masks, *flags)
            times = sorted(path.stat().st_mtime for path in masks.iterdir())
            times = times[len(times) // 2 :]
            rate = (len(times) - 1) / max(times[-1] - times[0], 1e-3)
            yield {"name": f"predict {model}", "flags": label, "images_per_second": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=320, help="in an epoch")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal at tiny sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(Path(folder), options):
            rows.append(row)
            print(
                f"{row['name']}, {row['flags']}: {row['images_per_second']:.1f} images/s",
                *row.get("graphs", ()),
                sep="; ",
                flush=True,
            )
            if options.json:  # after each row, so that a run cut short keeps what it has
                options.json.write_text(json.dumps({"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
