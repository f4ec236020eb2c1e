"""The words that an application puts around each user's question, which say nothing of which question it is."""

from collections import Counter
from collections.abc import Sequence

from prmflow.core.problem import FROM_LOG, Problem

RUN = 8
"""A template is made of runs of this many words that many logged questions share."""
MIN_QUESTIONS, MIN_SHARE = 5, 0.1
MAX_QUESTIONS = 1000

Run = tuple[str, ...]


def template_of(problems: Sequence[Problem]) -> set[Run]:
    logged = [problem for problem in problems if FROM_LOG in problem.extra]
    wordings = {tuple(problem.wording) for problem in logged[:: len(logged) // MAX_QUESTIONS + 1]}
    counts = Counter(run for wording in wordings for run in set(_runs(wording)))
    return {run for run, count in counts.items() if count >= max(MIN_QUESTIONS, MIN_SHARE * len(wordings))}


def outside(template: set[Run], wording: list[str]) -> list[str]:
    """The words that are not part of the template, or all of them if none would be left."""
    if not template:
        return wording
    covered = {start + offset for start, run in enumerate(_runs(wording)) if run in template for offset in range(RUN)}
    return [word for place, word in enumerate(wording) if place not in covered] or wording


def _runs(wording: Sequence[str]) -> list[Run]:
    return [tuple(wording[start : start + RUN]) for start in range(len(wording) - RUN + 1)]
