"""A run's losses, times and scores."""

from dataclasses import dataclass, field
from typing import Any

from owinca_train.score_names import LOWER_IS_BETTER


@dataclass
class History:
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the finished ones
    loss_sum: float = 0.0  # of the epoch under way
    seconds: float = 0.0

    def best(self, score: str) -> dict[str, Any]:
        """The epoch with the best validation `score`, or the latest if none was validated."""
        choose = min if score in LOWER_IS_BETTER else max
        scored = [epoch for epoch in self.epochs if epoch["validation"]]
        return choose(scored, key=lambda epoch: epoch["validation"][score], default=self.epochs[-1])
