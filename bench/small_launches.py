"""Launches every Triton kernel on small, awkward cases, for compute-sanitizer to watch."""

import argparse
import os
import sys

import checkout
import pytest
import torch

from owinca_kernels import cases, use_backend

TRANSFORMS = [*cases.transforms(1, 3, 104, 13, hidden=2), *cases.transforms(1, 2, 128, 128, hidden=1)]
CASES = [
    *cases.SMALL,
    *cases.LAYERS,
    cases.REVERSE,
    cases.batch_norm(3, 40, 31, 24, last=(True, False)),
    *cases.NETWORK_OPS,
    cases.block(1, 128, 3, 3, scale=6, heads=8, window=2),
    cases.loss(2, 40, 72, outputs=5, void=True),
    cases.window(1, 9, 5, 32, scale=8, heads=2, window=8),
    cases.window(1, 3, 4, 128, scale=2, heads=8, window=2),
    cases.window(1, 17, 9, 8, scale=1, heads=1, window=16, partition="shifted"),
    cases.pyramid(1, 8, 5, 32, fine=(35, 17), heads=2, window=8),
    cases.pyramid(2, 6, 7, 32, fine=(13, 13), masked=True, heads=2, window=4),
    *cases.channel_ops(1, 1, 16, 24, 40, hidden=8),
    *TRANSFORMS,
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one case, in the interpreter if there is no GPU")
    chosen = CASES[1:2] if parser.parse_args().tiny else CASES
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        sys.path.append(str(checkout.ROOT / "tests/kernels"))
        import interpreter_guards  # they stand in for the sanitizer

        interpreter_guards.install(pytest.MonkeyPatch())
    with use_backend("triton"):
        for case in chosen:
            # The small cases run in float32, and those with the papers' heads in half precision.
            dtype = torch.float32 if case in cases.SMALL else torch.float16
            if case in TRANSFORMS and (device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)):
                dtype = torch.bfloat16  # in which the flattened inverse takes no FFT either
            results = cases.differentiate(*case.make(device, dtype), torch.ones_like)
            assert results["output"].isfinite().all(), case.name
    print(f"{len(chosen)} cases ran")
