"""Two real processes on this machine's loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time

import observed_run
import pytest
import torch
from training_helpers import flags, same_weights, saved_state, scores, script, write_set

from owinca_train.data.layouts import find_sets
from owinca_train.predictor import Predictor
from owinca_train.training.team import Team
from owinca_train.training.validation import validate

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}


def torchrun(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, *args]


@pytest.mark.parametrize(
    ("model", "held", "recipe"),
    [
        ("fsel", 3, ""),
        pytest.param(
            "owincanet", 1, "--backbone test_vit --frozen-blocks 2 --ema 0.9", marks=pytest.mark.slow
        ),
    ],
)
def test_two_processes_match_one(data, tmp_path, model, held, recipe):
    val = write_set(tmp_path / "val", held, prefix="v")
    more = ("--batch-size", 11, "--micro-batch-size", 3, "--val-data", val, "--epochs", 1)
    more += ("--precision", "fp32", *recipe.split())
    # One process and two both cut the batch into 2 + 3 + 3 + 3 images.
    command = torchrun(observed_run.__file__, model, *flags(data, tmp_path / "two", *more))
    subprocess.run(command, env=ENVIRONMENT, check=True)
    alone = observed_run.observe(model, flags(data, tmp_path / "one", *more))

    ranks = [torch.load(tmp_path / "two" / f"rank{rank}.pt") for rank in range(2)]
    for rank in ranks:
        torch.testing.assert_close(rank["gradients"], alone["gradients"], rtol=1e-4, atol=1e-6)
    assert sorted(ranks[0]["scored"] + ranks[1]["scored"]) == [f"v{index}.jpg" for index in range(held)]
    assert len(ranks[1]["scored"]) == held // 2
    predictor = Predictor(tmp_path / "two/model.safetensors", device="cpu")
    wanted = validate(predictor, find_sets(val, "val")[0].pairs, Team("cpu"), threads=1)
    assert scores(tmp_path / "two")["epochs"][0]["validation"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_two_processes_stop_together_and_resume_to_the_same_bits(data, tmp_path):
    def command(name):
        return torchrun(script("fsel")[1], *flags(data, tmp_path / name, "--epochs", 4, "--resume"))

    subprocess.run(command("whole"), env=ENVIRONMENT, check=True)
    with subprocess.Popen(command("stopped"), env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as launcher:
        while not (tmp_path / "stopped/checkpoint.pt").exists():
            assert launcher.poll() is None
            time.sleep(0.005)
        launcher.send_signal(signal.SIGTERM)
        assert "Stopped and saved" in launcher.communicate()[0]
    assert saved_state(tmp_path / "stopped")["trainer"]["step"] < 12
    subprocess.run(command("stopped"), env=ENVIRONMENT, check=True)
    assert same_weights(tmp_path / "stopped/last.safetensors", tmp_path / "whole/last.safetensors")
