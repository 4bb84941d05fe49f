"""What graphs and a device that runs ahead of the host need of a run. Recordings stand in for the graphs."""

import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import recorded_graphs
import torch
from test_train_resume import EVERYTHING, assert_same_run, on_call
from test_train_step import prepare
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_helpers import resolve, saved_state, train

from owinca_kernels import backend, use_backend
from owinca_models import create_model, graphs
from owinca_train.data.loader import MicroBatch
from owinca_train.errors import UserError
from owinca_train.predictor import Predictor
from owinca_train.training import gradients, loop, session, writer
from owinca_train.training.trainer import Trainer

PLAIN = ("--backend", "torch", "--precision", "fp32")


@pytest.fixture
def recordings(monkeypatch):
    with use_backend("torch"):
        yield recorded_graphs.install(monkeypatch)


class NothingFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        assert op is not torch.ops.aten.lift_fresh.default, "a tensor is made from the host's values"
        assert all(x.is_meta or x.shape in ((), (0,)) for x in tensors), f"{op} takes a tensor from the host"
        return op(*arguments, **options or {})


@pytest.mark.parametrize(("line", "void"), [("--preset authors", True), ("--grad-checkpointing", False)])
@pytest.mark.parametrize("model", ["fsel", "owincanet"])
def test_a_step_reads_no_value_on_the_host(model, line, void, monkeypatch):
    """A meta tensor has no value, so reading one raises. The Triton ops take part, through their shapes."""
    monkeypatch.setattr(backend, "_missing", lambda *_: "")
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None
    )
    config = resolve(
        model, f"--data x --backbone pvt_v2_b0 --size 64 --width 16 --precision fp32 {line}".split()
    )[1]
    team = SimpleNamespace(device=torch.device("meta"), size=1, add_up=lambda x: None)
    trainer = Trainer(create_model(model, **vars(config.network)), config, team, steps_per_epoch=4)
    batch = MicroBatch(
        tuple(
            torch.empty(2, 64, 64, *rest, dtype=torch.uint8, device="meta")
            for rest in [[3], [], []][: 2 + void]
        ),
        0,
    )
    gradients.normalize(batch.tensors[0])  # its constants go to the device once
    with use_backend("triton"), NothingFromTheHost():
        assert trainer.accumulate([batch]).is_meta
        trainer.update()
    assert len(trainer.optimizer.state) == len(list(trainer.model.parameters()))


@pytest.mark.parametrize("model", ["fsel", "owincanet"])
def test_a_replayed_run_has_an_eager_runs_bits(data, tmp_path, recordings, model, capsys):
    """So the comparison left no trace. Micro-batches of 2 and 3 images have a graph each."""
    more = (*EVERYTHING, *PLAIN, "--batch-size", 5, "--micro-batch-size", 3)
    eager = train(data, tmp_path / "eager", *more, "--no-graphs", model=model)
    assert not recordings
    assert_same_run(train(data, tmp_path / "replayed", *more, model=model), eager)
    # One comparison and four steps; then validation and the picture, twice.
    assert [recording.replays for recording in recordings] == [5, 5, 4]
    assert "replayed as a CUDA graph" in capsys.readouterr().out


def stale_input(monkeypatch):
    monkeypatch.setattr(graphs.Graph, "__call__", lambda graph, *_: graph.replay())


def lost_gradient(monkeypatch):
    replay = recorded_graphs.Recording.replay

    def faulty(recording):
        replay(recording)
        (sums,) = (step[1][0] for step in recording.steps if "foreach_add" in step[0].name())
        sums[-2].zero_()

    monkeypatch.setattr(recorded_graphs.Recording, "replay", faulty)


def waiting_loss(monkeypatch):
    real = gradients.structure_loss
    monkeypatch.setattr(gradients, "structure_loss", lambda maps, mask: real(maps, mask * bool(mask.any())))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (stale_input, "the graph's loss is"),
        (lost_gradient, "gradient of classifier.logits.weight differs"),
        (waiting_loss, "a value is read on the host"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_reason(data, recordings, monkeypatch, capsys, fault, reason):
    fault(monkeypatch)
    states = []
    for line in ("", "--no-graphs"):
        trainer, batches = prepare(data, "owincanet", line)
        trainer.accumulate(batches)
        trainer.update()
        states.append(trainer.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    (said,) = capsys.readouterr().out.splitlines()
    assert "trains eagerly" in said
    assert reason in said


def test_prediction_replays_one_graph_for_a_short_last_batch_too(recordings):
    model = create_model("fsel", "test_resnet", size=64, width=16, heads=2)
    photos = list(np.random.default_rng(0).integers(0, 256, (7, 40, 50, 3), np.uint8))
    found, expected = (
        np.stack(list(Predictor(model, device="cpu", batch_size=3, flip=True, graphs=on).masks(photos)))
        for on in (True, False)
    )
    assert [recording.replays for recording in recordings] == [6]
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_a_model_that_cannot_be_captured_still_predicts(recordings):
    model = torch.nn.ReLU().eval()
    model.register_forward_hook(lambda _module, _inputs, out: out / out.max().item())
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: a value is read"):
        assert graphs.GraphedModel(model)(torch.tensor([-1.0, 4])).tolist() == [0, 1]


def test_a_late_vote_stops_a_step_later_and_resumes_to_the_same_bits(data, tmp_path, monkeypatch):
    whole = train(data, tmp_path / "whole")
    monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", 1)
    on_call(monkeypatch, Trainer, "accumulate", 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        train(data, tmp_path / "out")
    assert saved_state(tmp_path / "out")["trainer"]["step"] == 2
    assert_same_run(train(data, tmp_path / "out", "--resume"), whole)


def test_a_loss_that_is_read_late_is_still_never_saved(data, tmp_path, monkeypatch):
    """The fifth step is queued when a save falls due. Its gradients are sound, so only its loss can tell."""
    real, calls = gradients.structure_loss, iter(range(1, 99))
    monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", 1)
    monkeypatch.setattr(
        gradients, "structure_loss", lambda *a: real(*a) + (torch.inf if next(calls) == 5 else 0)
    )
    with pytest.raises(UserError, match="loss is not finite after 4 steps"):
        train(data, tmp_path, "--checkpoint-minutes", 0)
    assert saved_state(tmp_path)["trainer"]["step"] == 3


def test_the_next_epoch_runs_while_the_last_one_is_saved(data, tmp_path, monkeypatch):
    """The first save cannot end before the second epoch's last step begins, yet it holds the first epoch."""
    reached, saved, write = threading.Event(), [], writer.checkpoint.write

    def held(*arguments):
        assert reached.wait(60)
        write(*arguments)
        saved.append(saved_state(tmp_path / "two")["trainer"])

    one = saved_state(train(data, tmp_path / "one", "--epochs", 1))["trainer"]
    monkeypatch.setattr(writer.checkpoint, "write", held)
    on_call(monkeypatch, Trainer, "accumulate", 6, reached.set)
    train(data, tmp_path / "two")
    torch.testing.assert_close(saved[0], one, rtol=0, atol=0)


@pytest.mark.parametrize(("first", "precision"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_follows_the_hardware_and_a_resumed_run_keeps_it(
    data, tmp_path, monkeypatch, first, precision
):
    for hardware, more in ((first, (1,)), (not first, (2, "--precision", "auto"))):
        monkeypatch.setattr(session, "has_bf16", lambda _, hardware=hardware: hardware)
        train(data, tmp_path, "--batch-size", 9, "--resume", "--epochs", *more)
        assert saved_state(tmp_path)["settings"]["precision"] == precision
