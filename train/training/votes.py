"""What a step reports to the host: its loss, and whether any process wants to stop or to save."""

from typing import NamedTuple

import torch
from torch import Tensor

from owinca_train.training.team import Team


class Outcome(NamedTuple):
    loss: float
    stop: float
    save: float


class Vote:
    """One exchange settles all three, so that the processes stop and save at the same step.

    It is only queued on the device. `read` waits for it, and for no later step.
    """

    def __init__(self, team: Team, loss: Tensor, save: bool, stop: bool = False) -> None:
        votes = torch.stack([loss, loss.new_full((), team.signal or stop), loss.new_full((), save)])
        team.add_up(votes)
        self._votes = votes.to("cpu", non_blocking=votes.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if votes.is_cuda else None

    def read(self) -> Outcome:
        if self._arrival:
            self._arrival.synchronize()
        return Outcome(*self._votes.tolist())
