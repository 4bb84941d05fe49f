import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import owinca, photo, write

from owinca_models import WeightsError
from owinca_train.errors import UserError, advising_on_memory, run


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    code = """
import contextlib
from owinca_train.cli import SUMMARIES, main
for args in ([], *([name] for name in SUMMARIES)):
    with contextlib.suppress(SystemExit):
        main([*args, "--help"])
"""
    assert not loaded_by(code) & {"torch", "numpy", "cv2", "matplotlib"}


def test_the_models_options_load_no_torch():
    assert "torch" not in loaded_by("from owinca_models import FSELConfig; FSELConfig(size=(64, 96))")


def test_the_kernels_load_only_torch():
    assert not loaded_by("import owinca_kernels, owinca_kernels.nn") & {"timm", "cv2", "triton"}


def test_predicting_on_images_does_not_import_pyav(weights, tmp_path):
    args = ["predict", weights, write(tmp_path / "a.png", photo()), "--out", tmp_path / "out"]
    assert "av" not in loaded_by(f"from owinca_train.cli import dispatch; dispatch({list(map(str, args))})")
    assert (tmp_path / "out/a.png").exists()


def test_train_and_eval_modules_do_not_import_pyav():
    modules = ("training.api", "training.session", "scoring.report", "scoring.comparison")
    assert "av" not in loaded_by("\n".join(f"import owinca_train.{module}" for module in modules))


def test_without_pyav_a_video_fails_and_images_are_written(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "owinca_train.deploy.video", raising=False)
    write(tmp_path / "in/a.png", photo())
    (tmp_path / "in/b.mp4").write_bytes(b"never decoded")
    assert owinca("predict", weights, tmp_path / "in", "--out", tmp_path / "out") == 1
    assert "b.mp4 is a video, which needs PyAV: pip install av" in capsys.readouterr().err
    assert (tmp_path / "out/a.png").exists()


def test_usage(capsys):
    assert owinca("--help") == 0
    assert "visualize" in capsys.readouterr().out
    assert owinca("train", "fsel", "--help") == 0
    assert "--backbone" in capsys.readouterr().out
    assert [owinca(*args) for args in ([], ["guess"], ["train", "unet"], ["predict"])] == [2] * 4


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("error", "status"),
    [(UserError("why"), 1), (WeightsError("why"), 1), (OSError("why"), 1), (KeyboardInterrupt(), 130)],
)
def test_expected_failures_become_messages(error, status, capsys):
    with pytest.raises(SystemExit) as stop:
        run(lambda: fail(error))
    assert (stop.value.code, capsys.readouterr().err) == (
        status,
        "error: why\n" if status == 1 else "interrupted\n",
    )


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**58)])
def test_a_cpu_out_of_memory_gets_advice(allocate):
    with pytest.raises(UserError, match="out of memory; use less"), advising_on_memory("use less"):
        allocate()


@pytest.mark.onnx
def test_export_turns_telemetry_off_before_the_runtime_loads():
    code = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, Watcher())
import owinca_train.deploy.export
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b"1\n"


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="bug"):
        run(lambda: fail(ValueError("bug")))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_example_pyramid_learns_and_its_adapters_take_effect(compiler):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/third_model.py"))["main"]
    trained, swapped, adapted = main(compiler).values()
    assert min(trained, adapted) > 0.8
    assert swapped < 0.3
