"""The epochs of a run: stepping, validating, saving and stopping."""

import math
import shlex
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NoReturn

from owinca_train.data.loader import Loader
from owinca_train.data.splits import Splits
from owinca_train.errors import UserError
from owinca_train.predictor import Predictor
from owinca_train.progress import progress
from owinca_train.training.config import Config
from owinca_train.training.folder import RunFolder
from owinca_train.training.history import History
from owinca_train.training.reporting import Samples, headline, predict_samples, tensorboard
from owinca_train.training.supply import Supply
from owinca_train.training.trainer import Trainer
from owinca_train.training.validation import validate
from owinca_train.training.votes import Outcome, Vote
from owinca_train.training.writer import Writer
from owinca_train.tuning import should_autotune

# Steps queued on a device before the host reads an earlier one's loss. A CPU has no queue to keep full.
STEPS_AHEAD = {"cuda": 1}


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        loader: Loader,
        splits: Splits,
        config: Config,
        folder: RunFolder,
        origin: dict[str, Any],
    ) -> None:
        self.trainer, self.loader, self.splits, self.config, self.folder = (
            trainer,
            loader,
            splits,
            config,
            folder,
        )
        self.team = trainer.team
        self.history = History()
        self.writer: Writer | None = None  # on the main process
        self.unread: deque[tuple[int, float, Vote]] = deque()  # with each one's step and learning rate
        # In fp32, so that the scores are those that `owinca eval` gives the saved weights.
        self.predictor = Predictor(trainer.result, device=str(self.team.device), graphs=config.running.graphs)
        self.origin = origin  # what a checkpoint keeps of the run's start
        self.saved_at = time.monotonic()
        self.sound = True  # the weights are those of a whole number of steps with finite losses
        self._board_works = True

    def restore(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.history = History(**state["history"])
        # Changed data changes the length of an epoch, and the run keeps its place within the current one.
        steps, done = self.loader.steps_per_epoch, len(self.history.epochs)
        within = self.trainer.step - done * state.get("steps_per_epoch", steps)
        self.trainer.step = done * steps + min(max(within, 0), steps)

    def run(self) -> None:
        trainer, steps = self.trainer, self.loader.steps_per_epoch
        with ExitStack() as stack:
            stack.enter_context(self.team.noting_signals())
            if self.team.is_main:
                board = stack.enter_context(tensorboard(self.folder.tensorboard, trainer.step))
                writer = Writer(trainer.model, self.config, self.splits.fingerprint, self.folder, board)
                self.writer = stack.enter_context(closing(writer))
            batches = stack.enter_context(
                closing(self.loader.steps(trainer.step, self.config.recipe.epochs * steps))
            )
            self.supply = Supply(batches, 1 + STEPS_AHEAD.get(self.team.device.type, 0))
            try:
                self._run_epochs()
            except Exception as error:
                if self._rescue():
                    error.add_note(self._advice(error))
                raise

    def _run_epochs(self) -> None:
        trainer, steps = self.trainer, self.loader.steps_per_epoch
        if self.history.epochs and trainer.step == len(self.history.epochs) * steps:
            self._save(publish=True)  # a kill may have come between the checkpoint and the weights
        self.supply.refill()
        self.team.on_each(self.supply.raise_failure)
        if should_autotune(self.team.device) and trainer.step < self.config.recipe.epochs * steps:
            self._autotune()
        for epoch in range(len(self.history.epochs) + 1, self.config.recipe.epochs + 1):
            started, first = time.monotonic(), trainer.step
            self._train(epoch)
            self._finish(epoch)
            pace = (time.monotonic() - started) / (trainer.step - first or steps)
            self._announce(timedelta(seconds=round(pace * (self.config.recipe.epochs - epoch) * steps)))
        self._await_files()

    def _autotune(self) -> None:
        """Both passes are tuned before either is captured, so that a rejected kernel enters no graph."""
        validation = self.predictor.autotune(
            self.predictor.batch_size, shown=self.team.is_main, synchronize_ranks=True
        )
        training = self.trainer.autotune(self.supply.peek())
        self.team.say(
            f"{training.format_summary()} (training)", f"{validation.format_summary()} (validation)"
        )

    def _train(self, epoch: int) -> None:
        trainer, steps, size = self.trainer, self.loader.steps_per_epoch, self.loader.batch_size
        label = f"Epoch {epoch}/{self.config.recipe.epochs}"
        total = self.config.recipe.epochs * steps * size
        with progress(total, f"{label}, run", done=trainer.step * size, shown=self.team.is_main) as advance:
            while trainer.step < epoch * steps:
                started = time.monotonic()
                loss = trainer.accumulate(self.supply.take())
                self.supply.refill()
                due = started - self.saved_at >= 60 * self.config.running.checkpoint_minutes
                failed = bool(self.writer and self.writer.failed)
                vote = Vote(self.team, loss, save=due or failed, stop=bool(self.supply.failure))
                self.sound = False
                trainer.update()
                self.sound = True
                self.unread.append((trainer.step, trainer.lr, vote))
                last = trainer.step == epoch * steps
                outcomes = self._read_votes(keep=0 if last else STEPS_AHEAD.get(self.team.device.type, 0))
                self.history.seconds += time.monotonic() - started
                read = trainer.step - len(self.unread) - (epoch - 1) * steps
                advance(size, f"loss {self.history.loss_sum / read:.3f}" if read else "")
                if any(outcome.stop for outcome in outcomes):
                    self._stop()
                if any(outcome.save for outcome in outcomes) and not last:
                    self._save()

    def _read_votes(self, keep: int) -> list[Outcome]:
        """Takes in all but the latest `keep` steps. Nothing is saved before every loss has been seen."""
        outcomes = []
        while len(self.unread) > keep:
            step, lr, vote = self.unread.popleft()
            outcomes.append(outcome := vote.read())
            if not math.isfinite(outcome.loss):
                self._diverged("loss", step - 1)
            self.history.loss_sum += outcome.loss
            self._log({"train/loss": outcome.loss, "train/lr": lr}, step)
        return outcomes

    def _finish(self, epoch: int) -> None:
        recipe, history = self.config.recipe, self.history
        self.trainer.share_statistics()
        self._require_finite()
        scores = None
        if self.splits.val and (epoch % self.config.running.val_every == 0 or epoch == recipe.epochs):
            scores = validate(self.predictor, self.splits.val, self.team, self.loader.threads)
            if scores is None:
                self._stop()
            self._log({f"validation/{key}": value for key, value in scores.items() if key != "images"})
        loss, seconds = history.loss_sum / self.loader.steps_per_epoch, history.seconds
        rate = self.loader.steps_per_epoch * recipe.batch_size / seconds
        self._log({"train/epoch_loss": loss, "train/images_per_second": rate})
        record = {"epoch": epoch, "loss": loss, "seconds": seconds, "images_per_second": rate}
        self.history = History([*history.epochs, record | {"validation": scores}])
        self._save(publish=True)

    def _announce(self, left: timedelta) -> None:
        latest = self.history.epochs[-1]
        self.team.say(
            f"Epoch {latest['epoch']}/{self.config.recipe.epochs}: loss {latest['loss']:.3f}, "
            f"{latest['seconds']:.0f} s at {latest['images_per_second']:.1f} images/s, {left} left"
        )
        if latest["validation"]:
            score = self.config.recipe.best_by
            mark = "  (best)" if latest is self.history.best(score) else ""
            self.team.say(f"  validation  {headline(latest['validation'], score)}{mark}")

    def _samples(self) -> Samples | None:
        kind = "Synthetic validation scenes" if self.config.data.is_demo else "Validation images"
        title = f"{kind if self.splits.val else 'Training images'}, after epoch {len(self.history.epochs)}"
        with suppress(UserError):  # the epoch's weights matter more than its picture
            return predict_samples(self.predictor, self.splits.val or self.splits.train, title)
        return None

    def _log(self, values: dict[str, float], step: int | None = None) -> None:
        for tag, value in values.items():
            if self.writer and self._board_works:
                self.writer.board.add_scalar(tag, value, step or self.trainer.step)

    def _save(self, publish: bool = False) -> None:
        """Starts to write a checkpoint and, with `publish`, an epoch's weights, scores and picture."""
        self._read_votes(keep=0)
        self._require_finite()

        self.team.on_main(lambda: self._start_writing(publish))
        self.saved_at = time.monotonic()

    def _start_writing(self, publish: bool) -> None:
        assert self.writer
        state = {
            "trainer": self.trainer.state_dict(),
            "history": asdict(self.history),
            "origin": self.origin,
            "steps_per_epoch": self.loader.steps_per_epoch,
        }
        self.writer.start(state, publish, self._samples() if publish else None)

    def _rescue(self) -> bool:
        """Saves after a failure, if it can. The other processes may be gone, so it asks nothing of them."""
        if not (self.writer and self.sound and self.trainer.step):
            return False
        self._board_works = False
        with suppress(Exception):  # the first failure is the one to report
            self.writer.wait()
        try:
            self._read_votes(keep=0)
            if self.writer.owes_weights or not self.trainer.is_finite():
                return False
            self._start_writing(
                publish=self.trainer.step == len(self.history.epochs) * self.loader.steps_per_epoch
            )
            self.writer.wait()
        except Exception:
            return False
        return True

    def _advice(self, error: Exception | None = None) -> str:
        resume = shlex.join(["--resume", "--out", str(self.folder.out)])
        advice = f"Stopped and saved at step {self.trainer.step}. Continue with {resume}"
        if isinstance(error, UserError):
            advice += ", and if you remove or change an image or a mask, add --accept-changed-data"
        return advice

    def _await_files(self) -> None:
        self.team.on_each(lambda: self.writer.wait() if self.writer else None)

    def _stop(self) -> NoReturn:
        self._save()
        self._await_files()
        self.team.on_each(self.supply.raise_failure)
        self.team.say(self._advice())
        raise SystemExit(128 + max(self.team.on_each(lambda: self.team.signal)))

    def _require_finite(self) -> None:
        if not self.team.on_main(self.trainer.is_finite):
            self._diverged("model", self.trainer.step)

    def _diverged(self, what: str, steps: int) -> NoReturn:
        self.sound = False
        if self.writer:
            self.writer.wait()
        kept = (
            f"{self.folder.checkpoint} is the last good state"
            if self.folder.checkpoint.exists()
            else "nothing was saved"
        )
        cure = "lower --lr" + ("" if self.config.running.precision == "fp32" else ", or use --precision fp32")
        raise UserError(f"the {what} is not finite after {steps} steps, and {kept}; {cure}")
