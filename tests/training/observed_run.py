"""A training run that records its first gradients and the images that it scores.

As a script, for torchrun: observed_run.py MODEL FLAG...
"""

import os
import sys
from pathlib import Path
from unittest import mock

import torch

from owinca_train.training import validation
from owinca_train.training.command import main
from owinca_train.training.trainer import Trainer


def observe(model, args):
    seen = {"scored": []}
    update, score = Trainer.update, validation._score

    def recording_update(trainer):
        if trainer.step == 0:  # a parameter that is not in use has no gradient to clone
            seen["gradients"] = {name: p.grad.clone() for name, p in trainer.model.named_parameters()}
        update(trainer)

    def recording_score(predicted):
        seen["scored"].append(predicted[0].image.name)
        return score(predicted)

    with (
        mock.patch.object(Trainer, "update", recording_update),
        mock.patch.object(validation, "_score", recording_score),
    ):
        main(model, args)
    return seen


if __name__ == "__main__":
    out = Path(sys.argv[sys.argv.index("--out") + 1])
    torch.save(observe(sys.argv[1], sys.argv[2:]), out / f"rank{os.environ['RANK']}.pt")
