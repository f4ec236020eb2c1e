"""What evaluation measures, as records, and the flat JSON that they are stored as."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from prmflow.core.files import Record, digest, read_json, write_json

FIGURES_FORMAT = 3
SEARCH_PLOT_FORMAT = 2
VOTES = ("majority_vote", "weighted_vote")
CORRECTIONS, SLICES = "corrections", "slices"
"""The keys that format 2 added, which stand beside the held-out sets."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float
    count: int | None = field(default=None, compare=False)
    """The independent families of problems that it rests on. Files do not keep it."""

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def percent(self, sign: str = "") -> str:
        value, low, high = (format(100 * each, f"{sign}z.1f") for each in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


class Figures(BaseModel):
    """Stored in the order of its fields. An estimate is three keys, a dict gives its own, and None is left out."""

    def to_record(self) -> Record:
        record: Record = {}
        for name, own in self:
            for key, value in (own if isinstance(own, dict) else {name: own}).items():
                if isinstance(value, Estimate):
                    record |= value.named(key)
                elif value is not None:
                    record[key] = value.to_record() if isinstance(value, Figures) else value
        return record

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls.model_validate(_fields(record))

    @classmethod
    def read(cls, path: Path) -> dict[str, Self]:
        """By the name of each held-out set."""
        records = read_json(path, FIGURES_FORMAT)
        return {name: cls.from_record(own) for name, own in records.items() if name not in (CORRECTIONS, SLICES)}


class MethodFigures(Figures):
    """One way to answer. Gains are paired, and `gain` is the one over majority vote."""

    accuracy: Estimate
    gain: Estimate
    tokens: float
    over_sampling: Estimate | None = None
    """Only a search or greedy decoding has it."""
    over_greedy: Estimate | None = None
    over_weighted_vote: Estimate | None = None
    """Only a search has it, from format 3 on."""
    votes: int | None = None
    """The samples of the votes that a search's gains are over. Before format 3, they were those of its set."""


Curve = dict[int, dict[str, MethodFigures]]
"""By the number of samples."""


class AnswerFigures(Figures):
    """How well reranking, or search, answers a set's problems. Only reranking has the figures of the scores."""

    problems: int
    samples: int
    methods: dict[str, MethodFigures]
    ranking_problems: int | None = None
    ranking: Estimate | None = None
    calibration_error: float | None = None
    brier: float | None = None
    past_context: int | None = None
    shorter_preferred: Estimate | None = None

    @property
    def searches(self) -> dict[str, MethodFigures]:
        """Without the baselines that stand beside them."""
        return {name: method for name, method in self.methods.items() if method.over_sampling}


class ClassAccuracy(Figures):
    steps: int
    accuracy: Estimate


class ClassFigures(Figures):
    """How well the three classes of steps are told apart, beside always naming the commonest."""

    negative: ClassAccuracy | None = None
    neutral: ClassAccuracy | None = None
    positive: ClassAccuracy | None = None
    accuracy: Estimate
    majority_class: Estimate
    gain: Estimate
    sibling_ranking: Estimate | None = None


class StepFigures(Figures):
    """How well first errors are found, and outcomes told apart. A lead is the paired difference from the baseline."""

    problems: int
    solutions: int
    with_error: int
    threshold: float
    past_context: int | None = None
    error_accuracy: float | None = None
    correct_accuracy: float | None = None
    f1: Estimate | None = None
    step_auc: Estimate | None = None
    steps: int
    step_accuracy: float | None = None
    majority_class_accuracy: float | None = None
    calibration_error: float | None = None
    brier: float | None = None
    baseline_f1: Estimate | None = None
    f1_lead: Estimate | None = None
    baseline_step_auc: Estimate | None = None
    step_auc_lead: Estimate | None = None
    classes: ClassFigures | None = None
    unread_steps: int | None = None
    """The labelled steps that lie past the model's context, which `steps` leaves out."""
    logs: int | None = None
    """How many of the solutions are logs. Only a set that has some has the fields below."""
    step_problems: int | None = None
    step_solutions: int | None = None
    """The solutions with a step label."""
    outcome_problems: int | None = None
    passed: int | None = None
    failed: int | None = None
    outcome_auc: Estimate | None = None
    baseline_outcome_auc: Estimate | None = None
    outcome_auc_lead: Estimate | None = None


class SliceFigures(Figures):
    """The results on the rows that have one value in one column. A slice that is too small has only its counts."""

    column: str
    value: str
    problems: int
    solutions: int
    ranking: Estimate | None = None
    majority_vote: Estimate | None = None
    accuracy: Estimate | None = None
    """Of the way to pick answers that calibration chose."""
    gain: Estimate | None = None
    f1: Estimate | None = None
    f1_lead: Estimate | None = None
    step_auc: Estimate | None = None
    step_auc_lead: Estimate | None = None
    outcome_auc: Estimate | None = None
    outcome_auc_lead: Estimate | None = None


class CorrectionFigures(Figures):
    """Counts of reviewed steps. All but `held_out` are of those in the training data."""

    reviewed: int
    agreed: int
    past_context: int
    held_out: int


class CurvePoint(NamedTuple):
    samples: int
    tokens: float
    accuracies: dict[str, Estimate]


def search_tokens(sets: Iterable[AnswerFigures]) -> int:
    """What all searches on all problems cost together."""
    return round(sum(each.problems * search.tokens for each in sets for search in each.searches.values()))


def write_figures(
    path: Path,
    sets: Mapping[str, Figures],
    slices: Mapping[str, Sequence[SliceFigures]] | None = None,
    corrections: CorrectionFigures | None = None,
) -> None:
    """`slices` is by the name of each set."""
    added: Record = {CORRECTIONS: corrections.to_record()} if corrections else {}
    for name, own in (slices or {}).items():
        for each in own:
            column = added.setdefault(SLICES, {}).setdefault(name, {}).setdefault(_key(each.column), {})
            column[_key(each.value)] = each.to_record()
    records = {name: figures.to_record() for name, figures in sets.items()}
    write_json(path, records | added, FIGURES_FORMAT)


def read_slices(path: Path) -> dict[str, list[SliceFigures]]:
    return {
        name: [SliceFigures.from_record(record) for column in columns.values() for record in column.values()]
        for name, columns in read_json(path, FIGURES_FORMAT).get(SLICES, {}).items()
    }


def read_corrections(path: Path) -> CorrectionFigures | None:
    record = read_json(path, FIGURES_FORMAT).get(CORRECTIONS)
    return CorrectionFigures.from_record(record) if record else None


def _key(text: str) -> str:
    """MLflow refuses most punctuation in a metric's name, and it and DVC both join keys with dots."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:40]
    return text if plain == text else f"{plain.strip('_')}-{digest(text)[:6]}".lstrip("-")


def write_curve(path: Path, curve: Curve) -> None:
    """A method's accuracy stands under its bare name, since DVC names each line after its column."""
    points = []
    for samples, methods in curve.items():
        points.append({"samples": samples, "tokens": methods["majority_vote"].tokens})
        for name, method in methods.items():
            points[-1] |= {name: method.accuracy.value, f"{name}_accuracy_low": method.accuracy.low}
            points[-1] |= {f"{name}_accuracy_high": method.accuracy.high} | method.gain.named(f"{name}_gain")
    write_json(path, {"points": points})


def read_curve(path: Path) -> Iterator[CurvePoint]:
    for point in read_json(path)["points"]:
        yield CurvePoint(point["samples"], point["tokens"], _estimates(point, "_accuracy"))


def write_search_plot(path: Path, sets: Mapping[str, tuple[AnswerFigures, Curve]]) -> None:
    """The searches, and the votes at each number of samples. DVC draws only points that all have the same fields."""
    points = []
    for name, (figures, curve) in sets.items():
        rows = [(f"{vote} of {n}", vote, methods[vote]) for vote in VOTES for n, methods in curve.items()]
        for title, series, own in [*rows, *((method, method, own) for method, own in figures.searches.items())]:
            labels = {"method": title if len(sets) == 1 else f"{name}: {title}", "set": name, "series": series}
            points.append(labels | {"tokens": own.tokens} | own.accuracy.named("accuracy"))
    write_json(path, {"points": points}, SEARCH_PLOT_FORMAT)


def read_votes(path: Path, name: str) -> dict[str, dict[float, Estimate]]:
    """From a search's plot: each vote's accuracy by its tokens, on the set `name`. Format 1 has none."""
    votes = defaultdict[str, dict[float, Estimate]](dict)
    for point in read_json(path, SEARCH_PLOT_FORMAT)["points"]:
        if point.get("set") == name and point["series"] in VOTES:
            votes[point["series"]][point["tokens"]] = _estimates(point)["accuracy"]
    return votes


def flatten(record: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{name}{separator}")
        else:
            yield f"{prefix}{name}", value


def _fields(record: Record) -> Record:
    nested = {name: _fields(value) for name, value in record.items() if isinstance(value, dict)}
    return record | _estimates(record) | nested | {"methods": nested}


def _estimates(record: Record, infix: str = "") -> dict[str, Estimate]:
    return {
        name: Estimate(value, record[f"{name}{infix}_low"], record[f"{name}{infix}_high"])
        for name, value in record.items()
        if f"{name}{infix}_low" in record
    }
