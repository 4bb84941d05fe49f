"""The flags that say which mask values are the object, and how values are written in them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from owinca_train.errors import UserError

COLOUR = 1 << 40  # a colour's value is this plus its three bytes, which keeps it apart from every grey level
LISTED_VALUES = 12
NUMBER = r"-?\d+(?:\.\d+)?"

Spans = tuple[tuple[float, float], ...]  # of values, with both ends included


def colour(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def channels(value: float) -> bytes:
    return int(value - COLOUR).to_bytes(3)


def level(value: float) -> float:
    """A colour's brightest channel."""
    return max(channels(value)) if value >= COLOUR else value


def spell(value: float) -> str:
    return ",".join(map(str, channels(value))) if value >= COLOUR else f"{value:.10g}"


def spell_all(values: Iterable[float]) -> str:
    words = [spell(value) for value in sorted(values)]
    if len(words) > LISTED_VALUES:
        words[LISTED_VALUES - 2 : -1] = [f"({len(words) - LISTED_VALUES + 1} more)"]
    return " ".join(words) or "none"


def within(value: float, spans: Spans) -> bool:
    return any(low <= value <= high for low, high in spans)


def _span(word: str, flag: str) -> tuple[float, float]:
    if (match := re.fullmatch(rf"({NUMBER})(?:-({NUMBER}))?", word)) and (
        (low := float(match[1])) <= (high := float(match[2] or match[1]))
    ):
        return low, high
    if re.fullmatch(r"\d+,\d+,\d+", word) and max(parts := [int(part) for part in word.split(",")]) < 256:
        return colour(*parts), colour(*parts)
    raise UserError(
        f"{flag} takes values such as 2, ranges such as 129-255 or colours such as 128,0,0, with spaces"
        f" between them; got {word!r}"
    )


@dataclass(frozen=True)
class Choice:
    object: Spans = ()
    void: Spans | None = None  # None leaves it to the convention

    @classmethod
    def parse(cls, objects: Sequence[str], voids: Sequence[str]) -> "Choice":
        if voids and not objects:
            raise UserError("--mask-void goes with --mask-object; name the object's values too")
        void = tuple(_span(word, "--mask-void") for word in voids if word.lower() != "none")
        chosen = tuple(_span(word, "--mask-object") for word in objects)
        if any(low <= end and start <= high for low, high in chosen for start, end in void):
            raise UserError("--mask-object and --mask-void share a value; give it to one of them")
        return cls(chosen, void if voids else None)
