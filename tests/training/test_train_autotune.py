"""When the commands autotune. The CPU stands in for a GPU, with the recorded graphs of `recorded_graphs`."""

import json
import warnings

import pytest
import recorded_graphs
import torch
from training_helpers import same_weights, train

from owinca_kernels import backend, native
from owinca_kernels.dispatch import OPS, record_backends
from owinca_kernels.gpu import table
from owinca_kernels.tuning import autotune as tuner
from owinca_kernels.upsample import cpu_backend
from owinca_models import create_model, graphs, save
from owinca_train import predictor, tuning
from owinca_train.cli import dispatch
from owinca_train.errors import UserError
from owinca_train.training import loop

pytestmark = pytest.mark.skipif(bool(native.UNAVAILABLE), reason="needs the C++ kernels")


@pytest.fixture
def weights(tmp_path):
    model = create_model("owincanet", "test_resnet", pretrained=False, size=64, width=16, heads=2)
    save(model, path := tmp_path / "model.safetensors")
    return str(path)


@pytest.fixture
def autotune_on_cpu(monkeypatch):
    """Every correct kernel wins, so that no result depends on the clock."""
    for module in (tuning, predictor, loop):
        monkeypatch.setattr(module, "should_autotune", lambda device: True)
    monkeypatch.setattr(tuner, "MIN_TORCH_SPEEDUP", float("inf"))
    monkeypatch.setattr(backend, "_warned", set())


def list_inference_commands(weights, data, tmp_path):
    return [
        ["predict", weights, str(data / "images"), "--out", str(tmp_path / "masks"), "--device", "cpu"],
        ["eval", "--weights", weights, "--data", str(data), "--device", "cpu"],
    ]


def test_cpu_commands_do_not_autotune(data, weights, tmp_path, autotune_cache):
    train(data, tmp_path / "run", "--epochs", 1)
    for command in list_inference_commands(weights, data, tmp_path):
        dispatch(command)
    assert not autotune_cache.exists()
    assert tuning.should_autotune(torch.device("cuda", 0))


def test_autotuning_does_not_change_a_runs_bits(data, tmp_path, request, capsys):
    flags = ("--batch-size", 5, "--micro-batch-size", 3, "--ema", 0.9)
    expected = train(data, tmp_path / "untuned", *flags)
    request.getfixturevalue("autotune_on_cpu")
    actual = train(data, tmp_path / "tuned", *flags)
    assert capsys.readouterr().out.count("Autotuning: ") == 2
    assert same_weights(actual / "last.safetensors", expected / "last.safetensors")


@pytest.mark.parametrize("model", ["fsel", "owincanet"])
@pytest.mark.parametrize("flags", [("--precision", "bf16"), ("--grad-checkpointing",)], ids=" ".join)
def test_the_recorded_calls_are_the_runs_calls(data, tmp_path, monkeypatch, autotune_on_cpu, model, flags):
    """If every kernel is slower, a call that autotuning missed would still run one."""
    monkeypatch.setattr(tuner, "MIN_TORCH_SPEEDUP", 0)
    monkeypatch.setattr(tuner, "time_alternately", lambda *_: [1, 1])
    run_epoch, backends = loop.Loop._train, set()

    def run_and_record(*arguments):
        with record_backends() as recorded:
            run_epoch(*arguments)
        backends.update(selection.backend for selections in recorded.values() for selection in selections)

    monkeypatch.setattr(loop.Loop, "_train", run_and_record)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "owinca_kernels")
        train(data, tmp_path / "run", "--epochs", 1, *flags, model=model)
    assert backends == {"torch"}


@pytest.mark.parametrize("command", ["train", "predict", "eval", "Predictor"])
def test_a_wrong_kernel_is_rejected_before_the_first_capture(
    data, weights, tmp_path, monkeypatch, autotune_on_cpu, command
):
    monkeypatch.setattr(cpu_backend, "forward", lambda maps, x, out: out.copy_(x))
    recorded_graphs.install(monkeypatch)
    capture, rejections_at_capture = graphs.capture, []

    def record_and_capture(*arguments):
        rejections_at_capture.append(len(OPS["upsample_add"].rejections))
        return capture(*arguments)

    monkeypatch.setattr(graphs, "capture", record_and_capture)
    predict, evaluate = list_inference_commands(weights, data, tmp_path)
    run_command = {
        "train": lambda: train(data, tmp_path / "run", "--epochs", 1),
        "predict": lambda: dispatch(predict),
        "eval": lambda: dispatch(evaluate),
        "Predictor": lambda: predictor.Predictor(weights, device="cpu")(next(data.glob("images/*"))),
    }[command]
    with pytest.warns(RuntimeWarning, match="the cpu kernel of upsample_add is wrong") as caught:
        run_command()
    assert sum("upsample_add" in str(warning.message) for warning in caught) == 1
    assert set(rejections_at_capture) == {1}


def test_tune_fills_the_cache_for_train_and_predict(data, weights, tmp_path, autotune_on_cpu, capsys):
    launch_table = tmp_path / "table.json"
    dispatch(["tune", weights, "--device", "cpu", "--batch-size", "4", "--launch-table", str(launch_table)])
    assert {"batch_norm", "upsample_add", "window_block", "structure_loss"} <= set(
        capsys.readouterr().out.split()
    )
    assert json.loads(launch_table.read_text()) == table.entries
    train(data, tmp_path / "run", "--epochs", 1)
    dispatch(list_inference_commands(weights, data, tmp_path)[0])
    assert capsys.readouterr().out.count("; 0 measured in") == 3


@pytest.mark.parametrize(
    ("flag", "value"), [("--batch-size", "0"), ("--minutes", "nan"), ("--launch-table", str(table.PATH))]
)
def test_tune_rejects_a_bad_flag_by_name(flag, value):
    with pytest.raises(UserError, match=flag):
        dispatch(["tune", flag, value])
