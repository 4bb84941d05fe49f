"""Rows of text as a table for a terminal, Markdown or LaTeX. Users' text stays text in each."""

import re

Rows = list[list[str]]  # the first holds the headings

HEADINGS = {
    **{"mae": "MAE", "s_measure": "S", "weighted_f": "wF"},
    **{"adaptive_e": "adp E", "mean_e": "mean E", "max_e": "max E"},
    **{"adaptive_f": "adp F", "mean_f": "mean F", "max_f": "max F"},
    **{"dice": "Dice", "iou": "IoU", "mean_dice": "mDice", "boundary_iou": "BIoU", "ms_iou": "MSIoU"},
}
LATEX_ESCAPES = {
    **{ord(sign): f"\\{sign}" for sign in "&%$#_{}"},
    **{ord("\\"): r"\textbackslash{}", ord("~"): r"\textasciitilde{}", ord("^"): r"\textasciicircum{}"},
    **{ord("<"): r"\textless{}", ord(">"): r"\textgreater{}", ord("|"): r"\textbar{}"},
    **{ord("["): "{[}", ord("*"): "{*}"},  # these would extend the \\ of the row above
    **{ord("±"): r"$\pm$"},
}


def printable(name: str) -> str:
    return "".join(sign if sign.isprintable() else "?" for sign in name)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text).strip())


def plain(rows: Rows, labels: int = 1) -> str:
    """Columns that a narrow terminal wraps and never cuts short. The first `labels` are aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            printable(cell).ljust(width) if index < labels else printable(cell).rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def markdown(rows: Rows, labels: int = 1) -> str:
    head, *body = (list(map(markdown_text, row)) for row in rows)
    rule = ["---"] * labels + ["---:"] * (len(head) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def latex(rows: Rows, labels: int = 1) -> str:
    head, *body = (
        " & ".join(printable(cell).translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(rows[0]) - labels)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
