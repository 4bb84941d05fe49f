"""Writes a run's files on a thread of its own, from copies, while training goes on."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from owinca_models import Detector, save
from owinca_train.errors import UserError
from owinca_train.images import read_image
from owinca_train.sheets import save_figure
from owinca_train.training import checkpoint
from owinca_train.training.config import Config
from owinca_train.training.folder import RunFolder, write_json
from owinca_train.training.history import History
from owinca_train.training.reporting import Samples, draw_samples


class Writer:
    """One write is under way at a time. Its failure is raised by the next `start`, or by `wait`."""

    def __init__(
        self, model: Detector, config: Config, fingerprint: str, folder: RunFolder, board: SummaryWriter
    ) -> None:
        self.config, self.fingerprint, self.folder, self.board = config, fingerprint, folder, board
        self._twin = copy.deepcopy(model).cpu()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.owes_weights = False  # a later checkpoint would make --resume skip them

    @property
    def failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def start(self, state: dict[str, Any], publish: bool, samples: Samples | None = None) -> None:
        """Writes the checkpoint and, with `publish`, all that follows from it at an epoch's end."""
        self.wait()
        self._writing = self._thread.submit(self._write, state, publish, samples)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, state: dict[str, Any], publish: bool, samples: Samples | None) -> None:
        self.owes_weights = publish
        checkpoint.write(self.folder.checkpoint, self.config, self.fingerprint, state)
        if not publish:
            return
        history = History(**state["history"])
        self._twin.load_state_dict(state["trainer"]["result"])
        latest, best = history.epochs[-1], history.best(self.config.recipe.best_by)
        self._twin.training_record |= {"epoch": latest["epoch"], "scores": latest["validation"]}
        save(self._twin, self.folder.last)
        if best is latest:
            save(self._twin, self.folder.best)
        write_json(self.folder.scores, {"best_epoch": best["epoch"], "epochs": history.epochs})
        self.owes_weights = False
        if samples:
            with suppress(
                UserError
            ):  # a damaged photo stops the run where it is needed, and not for a picture
                save_figure(draw_samples(samples), self.folder.samples)
                picture = read_image(self.folder.samples)
                self.board.add_image("samples", picture, state["trainer"]["step"], dataformats="HWC")
        self.board.flush()
