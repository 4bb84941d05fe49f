"""Rewrites a page's tables and its chart from the benchmarks' JSON files.

NAME.json fills the space between the page's <!-- NAME --> and <!-- end -->, or is added at its end.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import checkout
from matplotlib.figure import Figure

Row = dict[str, Any]
HEADER = ("Case", "Pass", "Ours, ms", "Baseline", "Fastest rival", "Peak MB", "Saved MB", "Over floor")
CHARTED = re.compile(r"(window|OWinCA) F\d$|(attention .+|SpectralFilter) 104×104$|resnet50")


def cells(row: Row) -> list[str]:
    forms = row["forms"]
    ours, baseline = forms["ours"], forms[row["baseline"]]
    return [
        row["name"],
        row["pass"],
        f"{ours['ms']:.0f}" if ours["ms"] >= 100 else f"{ours['ms']:.3g}",
        *(f"{forms[label]['ratio']:.2f}x {label}" for label in (row["baseline"], row["best_rival"])),
        *(
            f"{ours[key]:.0f} / {baseline[key]:.0f}" if baseline[key] else ""
            for key in ("peak_mb", "saved_mb")
        ),
        f"{ours['ms'] / row['floor_ms']:.1f}x" if "floor_ms" in row else "",
    ]


def table(result: dict[str, Any]) -> str:
    rows = [HEADER, ["---"] * len(HEADER), *map(cells, result["rows"])]
    columns = [column for column in zip(*rows, strict=True) if any(column[2:])]
    setting = "{hardware}; torch {torch}; {dtype}; allocator: {allocator}.".format(**result)
    return "\n".join([setting, "", *(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))])


def chart(rows: list[Row], title: str) -> Figure:
    figure = Figure((8, 1.3 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, key, label in ((-0.2, "baseline", "the baseline"), (0.2, "best_rival", "the fastest rival")):
        ratios = [row["forms"][row[key]]["ratio"] for row in rows]
        bars = axes.barh([index + shift for index in range(len(rows))], ratios, 0.4, label=f"over {label}")
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel="Speed-up, forward with backward", title=title, ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.12)
    axes.legend(loc="lower right")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from a benchmark's --json")
    parser.add_argument("--page", type=Path, default=checkout.ROOT / "docs/benchmarks.md")
    options = parser.parse_args(arguments)
    text = options.page.read_text("utf-8") if options.page.exists() else ""
    results = {file.stem: json.loads(file.read_bytes()) for file in options.files}
    for name, result in results.items():
        start, end = f"<!-- {name} -->\n", "\n<!-- end -->"
        before, _, rest = (text if start in text else f"{text}\n{start}{end}\n").partition(start)
        text = before + start + table(result) + end + rest.partition(end)[2]
    options.page.write_text(text, "utf-8")
    first = next(iter(results.values()))
    rows = [
        row
        for result in results.values()
        if all(result[key] == first[key] for key in ("hardware", "dtype", "allocator"))
        for row in result["rows"]
        if row["pass"] != "forward" and CHARTED.search(row["name"])
    ]
    if rows:
        chart(rows, f"{first['hardware']}, {first['dtype']}").savefig(options.page.with_suffix(".png"))


if __name__ == "__main__":
    main()
