"""The table that a sweep ends in."""

from collections.abc import Sequence

from prmflow.pipeline.sweep import SweepRow


def comparison(rows: Sequence[SweepRow], keys: Sequence[str]) -> list[str]:
    figures = list(map(_cells, rows))
    shown = [title for title in figures[0] if any(own[title] for own in figures)]
    cells = [[*keys, *shown]]
    cells += [[*row.values.values(), *(own[title] for title in shown)] for row, own in zip(rows, figures, strict=True)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    lines = [f"{line}  failed: {row.error}" if row.error else line for line, row in zip(lines, rows, strict=True)]
    return ["On validation, in percent, with 95% intervals", header, *lines]


def _cells(row: SweepRow) -> dict[str, str]:
    return {
        "problems": "" if row.problems is None else str(row.problems),
        "right over wrong": row.ranking.percent() if row.ranking else "",
        "lead over first row": row.ranking_lead.percent("+") if row.ranking_lead else "",
        "majority": "" if row.majority_vote is None else f"{100 * row.majority_vote:.1f}",
        "weighted vote, gain": row.weighted_vote.gain.percent("+") if row.weighted_vote else "",
        "best of N, gain": row.best_of_n.gain.percent("+") if row.best_of_n else "",
        "first-error F1": row.f1.percent() if row.f1 else "",
        "step AUC": row.step_auc.percent() if row.step_auc else "",
        "outcome AUC": row.outcome_auc.percent() if row.outcome_auc else "",
        "label tokens": "" if row.label_tokens is None else str(row.label_tokens),
        "search, gain": row.search.gain.percent("+") if row.search else "",
        "search tokens": f"{row.search.tokens:.0f}" if row.search else "",
    }
