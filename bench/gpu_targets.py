"""The project's GPU targets, judged from the benchmarks' rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Row = dict[str, Any]
Rows = list[Row]

BACKWARD, STEP, GRAPHED = "with backward", "training step", " graphed"
COMPILED_CASES = (
    "window all levels",
    "OWinCA F1",
    "fft_attention spatial 104",
    "fft_attention flattened 104",
    "channel_attention complex 104",
)
OP_CASES = (*COMPILED_CASES, "window F", "104×104")


def find(rows: Rows, start: str, which: str) -> Row:
    """Raises LookupError if that was not measured."""
    return [row for row in rows if row["name"].startswith(start) and row.get("pass") == which][0]  # noqa: RUF015


def replayed(row: Row, label: str) -> float:
    """A form's time as a CUDA graph, if it could be captured."""
    return (row["forms"].get(label + GRAPHED) or row["forms"][label])["ms"]


def speedup(start: str, which: str, rows: Rows) -> float:
    """Against the faster of the baseline's plain and compiled forms, with every form replayed."""
    row = find(rows, start, which)
    labels = [label for label in (row["baseline"], f"{row['baseline']} compiled") if label in row["forms"]]
    return min(replayed(row, label) for label in labels) / replayed(row, "ours")


def over_eager(start: str, which: str, rival: str, rows: Rows) -> float:
    row = find(rows, start, which)
    return row["forms"][rival]["ms"] / replayed(row, "ours")


def run_over_eager(model: str, rival: str, rows: Rows) -> float:
    """The real command, loading included, against the rival's bare steps."""
    step = find(rows, model, STEP)
    runs = [row for row in rows if row["name"] == f"train {model}" and row["flags"] == "default"]
    batch = int(step["name"].rpartition(" ")[2])
    return runs[0]["images_per_second"] * step["forms"][rival]["ms"] / 1e3 / batch


def over_floor(rows: Rows) -> float:
    row = find(rows, "window F1", "forward")
    return replayed(row, "ours") / row["floor_ms"]


def memory_share(rows: Rows) -> float:
    forms = find(rows, "OWinCA F1", BACKWARD)["forms"]
    return forms["ours"]["peak_mb"] / forms["reference"]["peak_mb"]


class Target(NamedTuple):
    work: str
    measure: Callable[[Rows], float]
    goal: float


def _op(work: str, start: str, goal: float) -> Target:
    return Target(f"{work}: speed-up", partial(speedup, start, BACKWARD), goal)


TARGETS = (
    *(
        Target(f"{model}, {work}: over the literal in eager {precision}", measure, goal)
        for model in ("FSEL", "OWinCANet")
        for precision, rival, goal in (("fp32", "literal fp32", 3), ("bf16", "literal", 2))
        for work, measure in (
            ("default training run", partial(run_over_eager, model.lower(), rival)),
            ("replayed step alone", partial(over_eager, model.lower(), STEP, rival)),
        )
    ),
    Target("FSEL inference: over the literal, eager", partial(over_eager, "fsel", "forward", "literal"), 2),
    _op("FSEL's decoder, against the compiled literal", "decoder", 2),
    _op("Window attention, three levels", "window all", 3),
    Target("Window attention, F1 forward: time over floor", over_floor, 3),
    _op("OWinCA", "OWinCA F1", 5),
    Target("OWinCA: share of peak memory", memory_share, 0.25),
    _op("FFT attention, spatial", "fft_attention spatial", 8),
    _op("FFT attention, flattened", "fft_attention flattened", 3),
    _op("Complex channel attention", "channel_attention complex", 3),
    _op("SpectralFilter", "SpectralFilter", 5),
    _op("Paired conv, against cuDNN", "paired conv", 3),
)


def judge(rows: Rows) -> Rows:
    verdicts = []
    for work, measure, goal in TARGETS:
        at_most = measure in (over_floor, memory_share)
        try:
            measured = measure(rows)
            result = "met" if (measured <= goal if at_most else measured >= goal) else "missed"
        except LookupError:
            measured, result = None, "not measured"
        goal_text = f"{'<=' if at_most else '>='} {goal}"
        verdicts.append({"work": work, "goal": goal_text, "measured": measured, "result": result})
    return verdicts


def losers(rows: Rows) -> list[str]:
    """The work on which our kernels are slower than the torch backend."""
    found = {}
    for row in rows:
        if {"torch", "torch" + GRAPHED} & row.get("forms", {}).keys():
            found.setdefault(f"{row['name']}, {row['pass']}", replayed(row, "torch") / replayed(row, "ours"))
    return [f"{name} ({ratio:.2f}x)" for name, ratio in found.items() if ratio < 1]
