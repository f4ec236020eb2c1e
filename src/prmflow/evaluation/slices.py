"""Cutting held-out evidence by the values of a column, and measuring each slice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from prmflow.core.steps import without_mark
from prmflow.data.rows import normalize_name, other_columns
from prmflow.evaluation.comparison import LABEL_METRICS, Scores, evidence_for, paired
from prmflow.evaluation.figures import SliceFigures
from prmflow.evaluation.held_out import ScoredSolution
from prmflow.evaluation.measures import measure_methods
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import outcomes
from prmflow.model.scores import ScoringConfig

MAX_SLICES = 20
MIN_FAMILIES = 5
"""With fewer, a bootstrap has too little to resample, and its interval would mislead."""
NO_VALUE, OTHERS = "(no value)", "(all others)"

Evidence = TypeVar("Evidence", ProblemSamples, ScoredSolution)


class Slice(NamedTuple):
    column: str
    value: str
    places: list[int]
    """Of its rows. Another model's scores on the same rows are in the same order."""

    def of(self, rows: Sequence[Evidence]) -> list[Evidence]:
        return [rows[place] for place in self.places]


def cells(columns: Mapping[str, Any]) -> dict[str, str]:
    """A row's columns that can slice, as text: the short ones that hold one value."""
    own = {name: cell for name, cell in columns.items() if not name.startswith("prmflow.")}
    known = {name: cell for name, cell in own.items() if not (isinstance(cell, float) and math.isnan(cell))}
    return {name: text for name, cell in other_columns(known).items() if (text := without_mark(str(cell)).strip())}


def column_names(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(normalize_name, names)))


def slices_of(rows: Sequence[Evidence], names: Sequence[str]) -> Iterator[Slice]:
    """A column that none of the rows has gives none. Rare values, and all but the commonest, are pooled."""
    for column in column_names(names):
        groups = defaultdict(list)
        for place, row in enumerate(rows):
            groups[cells(row.columns).get(column, NO_VALUE)].append(place)
        if set(groups) == {NO_VALUE}:
            continue
        sizes = {value: len({rows[place].family for place in places}) for value, places in groups.items()}
        # A rare value gives no figure, and may be a person's. Its name would reach the registry.
        common = [value for value in groups if value == NO_VALUE or (sizes[value] >= MIN_FAMILIES and value != OTHERS)]
        kept = sorted(common, key=lambda value: (-sizes[value], value))[: MAX_SLICES - (len(groups) > MAX_SLICES)]
        for value in sorted(kept, key=lambda value: (value == NO_VALUE, _natural(value))):
            yield Slice(column, value, groups.pop(value))
        if groups:
            yield Slice(column, OTHERS, sorted(place for places in groups.values() for place in places))


def _natural(value: str) -> list[str]:
    """Sorts `Level 2` before `Level 10`."""
    return [word.zfill(20) if word.isdigit() else word for word in value.casefold().split()]


def is_measurable(rows: Sequence[Evidence]) -> bool:
    return len({row.family for row in rows}) >= MIN_FAMILIES


def slice_answers(
    problems: Sequence[ProblemSamples], names: Sequence[str], scoring: ScoringConfig, selection: str
) -> Iterator[SliceFigures]:
    for part in slices_of(problems, names):
        own = part.of(problems)
        figures = SliceFigures(column=part.column, value=part.value, problems=len(own), solutions=sum(map(len, own)))
        if is_measurable(own):
            methods = measure_methods(own, max(map(len, own)), scoring, ("majority_vote", selection))
            figures.majority_vote = methods["majority_vote"].accuracy
            figures.accuracy, figures.gain = methods[selection].accuracy, methods[selection].gain
        if is_measurable((ranks := outcomes(own, "ranking", scoring)).problems):
            figures.ranking = ranks.estimate()
        yield figures


def slice_steps(model: Scores, baseline: Scores, names: Sequence[str]) -> Iterator[SliceFigures]:
    for part in slices_of(model[0], names):
        own = part.of(model[0])
        ours, theirs = (own, model[1]), (part.of(baseline[0]), baseline[1])
        problems = len({each.problem_id for each in own})
        figures = SliceFigures(column=part.column, value=part.value, problems=problems, solutions=len(own))
        for metric in LABEL_METRICS:
            if is_measurable(evidence_for(metric, own)) and (pair := paired(metric, ours, theirs)):
                setattr(figures, metric, pair[0].estimate())
                setattr(figures, f"{metric}_lead", (pair[0] - pair[1]).estimate())
        yield figures
