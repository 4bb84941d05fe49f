import os
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest

# Workers that share the cores must not spin while they wait. OpenMP reads this when torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

# A checkout that is not installed can be tested too.
ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / ".ci" / "packages")]

# Without a GPU the Triton kernels are interpreted. Triton reads this once, and timm and Dynamo import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves

# The dev extra installs ONNX Runtime on Python 3.14, so its absence there must fail the tests, not skip them.
SKIP_ONNX = sys.version_info[:2] != (3, 14) and not find_spec("onnxruntime")


@pytest.fixture
def skip_onnx():
    """For a test with one ONNX step among others. A test that is all ONNX takes the `onnx` marker."""
    return SKIP_ONNX


@pytest.fixture(autouse=True)
def autotune_cache(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's cache, or inherits another test's backends."""
    from owinca_kernels.dispatch import OPS

    directory = tmp_path_factory.getbasetemp() / f"autotune-{uuid.uuid4().hex}"
    monkeypatch.setenv("OWINCA_CACHE_DIR", str(directory))
    yield directory
    for op in OPS.values():
        op.rejections.clear()
        op.slower_calls.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("onnx") and SKIP_ONNX:
        pytest.skip("needs ONNX Runtime")
