"""The processes of one run, on Accelerate, and how they agree on results and errors."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object

from owinca_train.errors import UserError, handling, say
from owinca_train.predictor import usable_device

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def disband() -> None:
    """Leaves the group of processes, after their last run."""
    PartialState().destroy_process_group()


class Team:
    def __init__(self, device: str = "auto") -> None:
        asked = None if device == "auto" else usable_device(device)
        cpu = bool(asked and asked.type == "cpu")
        if not torch.distributed.is_initialized():  # or else an earlier run's device would hold for this one
            AcceleratorState._reset_state(reset_partial_state=True)
        try:
            # Accelerate joins torchrun's processes on a machine with no GPU only if it is told cpu=True.
            self.accelerator = Accelerator(
                cpu=cpu or not torch.accelerator.is_available(), mixed_precision="no"
            )
        except NotImplementedError as error:  # it names the NCCL settings that some cards need
            raise UserError(str(error)) from error
        self.device: torch.device = self.accelerator.device
        self.size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main = self.rank == 0
        if asked and not cpu and ":" in device:
            if self.size > 1:
                raise UserError(
                    f"--device {device} is one device, for {self.size} processes; drop it, and choose their"
                    " devices with CUDA_VISIBLE_DEVICES"
                )
            self.device = asked
            torch.accelerator.set_device_index(asked)
        self.signal = 0  # the one that asked this process to stop

    def say(self, *lines: str) -> None:
        if self.is_main:
            say(*lines)

    def add_up(self, x: torch.Tensor) -> None:
        """Makes x its sum over the processes. On a GPU this is queued, and the host goes on."""
        if self.size > 1:
            torch.distributed.all_reduce(x)

    def on_each[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Every process's result. Bad input or a failed write in one is raised in all, so that none hangs."""
        outcome: Any
        try:
            outcome = function()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = gather_object([outcome])
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_main[Result](self, function: Callable[[], Result]) -> Result:
        outcomes: list[Any] = self.on_each(function if self.is_main else lambda: None)
        return outcomes[0]

    def noting_signals(self) -> AbstractContextManager[None]:
        """Ctrl-C, SIGTERM and a closed terminal only set `signal`, so that the run can stop between steps."""
        return handling(STOPPING, lambda number, _: setattr(self, "signal", number))
