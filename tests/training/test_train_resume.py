import errno
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from training_helpers import flags, same_threads, same_weights, saved_state, scores, script, train, write_set

from owinca_train.errors import UserError
from owinca_train.training import checkpoint, loop, writer
from owinca_train.training.command import main
from owinca_train.training.trainer import Trainer

EVERYTHING = ("--preset", "authors", "--mosaic", 0.5, "--micro-batch-size", 2, "--schedule", "cosine")
EVERYTHING += ("--warmup", 0.5, "--backbone-lr-scale", 0.3)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("runs") / "whole", *EVERYTHING)


def assert_same_run(out, whole):
    for name in ("model.safetensors", "last.safetensors"):
        assert same_weights(out / name, whole / name)
    found, wanted = ([(e["loss"], e["validation"]) for e in scores(run)["epochs"]] for run in (out, whole))
    assert found == wanted


def on_call(monkeypatch, owner, name, number, action):
    real, calls = getattr(owner, name), iter(range(1, 999))

    def wrapped(*args):
        if next(calls) == number:
            action()
        return real(*args)

    monkeypatch.setattr(owner, name, wrapped)


def kill():
    raise Killed


def start_and_signal(command, out, number):
    """Signals the whole process group, as a terminal or a scheduler does, once a checkpoint is there."""
    with subprocess.Popen(command, env=same_threads(), start_new_session=True) as process:
        while not (out / "checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, number)
    return process.returncode


@pytest.mark.parametrize(
    ("model", "number", "status"),
    [
        ("fsel", signal.SIGKILL, -signal.SIGKILL),
        pytest.param("owincanet", signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("fsel", signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param("fsel", signal.SIGINT, 130, marks=pytest.mark.slow),
    ],
)
def test_a_killed_process_resumes_to_the_same_bits(data, tmp_path, model, number, status):
    out = tmp_path / "killed"
    args = flags(data, out, *EVERYTHING, "--checkpoint-minutes", 0, "--resume")
    assert start_and_signal([*script(model), *args], out, number) == status
    assert saved_state(out)["trainer"]["step"] < 6
    main(model, args)
    assert_same_run(out, train(data, tmp_path / "whole", *EVERYTHING, model=model))
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [(Trainer, "update", 2), (writer, "save", 1), (writer, "save", 3), (loop, "validate", 2)],
    ids=["before any save", "before the first weights", "between the weights files", "in validation"],
)
def test_a_death_at_an_awkward_moment(data, whole, tmp_path, monkeypatch, owner, name, number):
    on_call(monkeypatch, owner, name, number, kill)
    with pytest.raises(Killed):
        train(data, tmp_path, *EVERYTHING)
    monkeypatch.undo()
    main("owincanet", ["--resume", "--out", str(tmp_path), "--workers", "3"])
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize(
    ("number", "owner", "name", "call", "step"),
    [(signal.SIGINT, Trainer, "accumulate", 2, 2), (signal.SIGTERM, loop, "validate", 1, 3)],
)
def test_ctrl_c_and_sigterm_save_first(data, whole, tmp_path, monkeypatch, number, owner, name, call, step):
    handler = signal.getsignal(number)
    on_call(monkeypatch, owner, name, call, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as caught:
        train(data, tmp_path, *EVERYTHING)
    assert (caught.value.code, saved_state(tmp_path)["trainer"]["step"]) == (128 + number, step)
    assert signal.getsignal(number) is handler
    assert_same_run(train(data, tmp_path, *EVERYTHING, "--resume"), whole)


def test_the_gradient_scaler_resumes(data, tmp_path, monkeypatch):
    more = ("--precision", "fp16", "--epochs", 1, "--size", 32)
    wanted = train(data, tmp_path / "whole", *more)
    on_call(monkeypatch, Trainer, "accumulate", 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(data, tmp_path / "out", *more)
    out = train(data, tmp_path / "out", *more, "--resume")
    assert_same_run(out, wanted)
    assert saved_state(out)["trainer"]["scaler"] == saved_state(wanted)["trainer"]["scaler"] != {}


def test_a_failed_write_leaves_the_last_checkpoint_whole(data, whole, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    on_call(
        monkeypatch,
        loop,
        "validate",
        2,
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1])),
    )
    try:
        with pytest.raises(UserError, match=r"cannot write .*checkpoint.pt.*File too large.*--resume"):
            train(data, tmp_path, *EVERYTHING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_state(tmp_path)["trainer"]["step"] == 3
    assert not list(tmp_path.glob(".*"))
    assert_same_run(train(data, tmp_path, *EVERYTHING, "--resume"), whole)


def test_a_disk_that_fills_after_the_checkpoint(data, whole, tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, writer, "save", 1, full)
    with pytest.raises(UserError, match=r"No space left.*--resume"):
        train(data, tmp_path, *EVERYTHING)
    assert_same_run(train(data, tmp_path, *EVERYTHING, "--resume"), whole)


def test_resume_alone_finds_the_latest_run_and_can_lengthen_it(whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/owincanet-9").mkdir(parents=True)
    out = shutil.copytree(whole, tmp_path / "runs/owincanet-10")
    (out / "last.safetensors").unlink()
    main("owincanet", ["--resume"])
    assert_same_run(out, whole)
    main("owincanet", ["--resume", "--out", str(out), "--epochs", "3"])
    assert len(scores(out)["epochs"]) == 3


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_cannot_be_resumed_is_refused_and_left_alone(data, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")

    def refused(message, *more, model="owincanet"):
        before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        with pytest.raises(UserError, match=message):
            main(model, ["--resume", "--out", str(out), *map(str, more)])
        assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before

    refused("--lr was 0.0001, not 0.5", "--lr", 0.5)
    refused("images or their split have changed", "--data", write_set(tmp_path / "other", 10))
    refused("past --epochs 1", "--epochs", 1)
    refused("for owincanet, not fsel", model="fsel")
    torch.save({"format_version": checkpoint.FORMAT_VERSION + 1}, out / "checkpoint.pt")
    refused("upgrade")
    torch.save({"format_version": Payload(tmp_path / "ran")}, out / "checkpoint.pt")
    refused("not a training checkpoint")
    assert not (tmp_path / "ran").exists()
    (out / "checkpoint.pt").write_bytes((whole / "checkpoint.pt").read_bytes()[:1000])
    refused("damaged")
    (out / "checkpoint.pt").unlink()
    refused("no checkpoint.pt")
