"""Batches taken early, so that a file that cannot be read is known while there is still time to stop."""

from collections import deque
from collections.abc import Iterator

from owinca_train.data.loader import MicroBatch


class Supply:
    """Processes stop together only by a vote, so each needs batches for the steps until that is read."""

    def __init__(self, batches: Iterator[list[MicroBatch]], reserve: int) -> None:
        self._batches, self._reserve = batches, reserve
        self._ready: deque[list[MicroBatch]] = deque()
        self.failure: Exception | None = None

    def refill(self) -> None:
        try:
            while len(self._ready) < self._reserve and (batch := next(self._batches, None)):
                self._ready.append(batch)
        except Exception as error:
            self.failure = error

    def peek(self) -> list[MicroBatch]:
        return self._ready[0]

    def take(self) -> list[MicroBatch]:
        return self._ready.popleft()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure
