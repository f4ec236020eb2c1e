"""The table that a sweep ends in."""

from collections.abc import Sequence

from prmflow.core.files import Record
from prmflow.report.summary import interval

COLUMNS = {
    "problems": "problems",
    "ranking": "right over wrong",
    "ranking_lead": "lead over first row",
    "majority_vote": "majority",
    "weighted_vote_gain": "weighted vote, gain",
    "best_of_n_gain": "best of N, gain",
    "f1": "first-error F1",
    "step_auc": "step AUC",
    "label_tokens": "label tokens",
    "search_gain": "search, gain",
    "search_tokens": "search tokens",
}


def comparison(rows: Sequence[Record], keys: Sequence[str]) -> list[str]:
    shown = [name for name in COLUMNS if any(name in row for row in rows)]
    cells = [[*keys, *(COLUMNS[name] for name in shown)]]
    cells += [[*(row[key] for key in keys), *(_cell(row, name) for name in shown)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    lines = [
        f"{line}  failed: {row['error']}" if "error" in row else line for line, row in zip(lines, rows, strict=True)
    ]
    return ["On validation, in percent, with 95% intervals", header, *lines]


def _cell(row: Record, name: str) -> str:
    if name not in row:
        return ""
    if f"{name}_low" in row:
        return interval(row, name, "+" if name.endswith(("gain", "lead")) else "")
    return f"{100 * row[name]:.1f}" if name == "majority_vote" else f"{row[name]:.0f}"
