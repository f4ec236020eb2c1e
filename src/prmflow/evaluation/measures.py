"""The figures in metrics/: each beside majority vote at the same budget, and the pass@N ceiling."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from prmflow.core.files import Record
from prmflow.evaluation.diagnostics import calibration_errors, length_bias
from prmflow.evaluation.intervals import compare, named_interval, paired_gain
from prmflow.evaluation.samples import ProblemSamples, families_of
from prmflow.evaluation.votes import METHODS, accuracies, accuracy, mixed, ranking
from prmflow.reward.scores import ScoringConfig

GREEDY = "greedy_decoding"

Attempt = tuple[bool, int]
"""Whether one problem was solved, and the tokens that it cost."""


def sample_counts(problems: Sequence[ProblemSamples]) -> list[int]:
    """1, 2, 4, ... and all."""
    total = max(map(len, problems))
    return sorted({1 << power for power in range(total.bit_length())} | {total})


def measure(
    problems: Sequence[ProblemSamples], n: int, scoring: ScoringConfig, methods: Sequence[str] = METHODS
) -> Record:
    rows, tokens = [accuracies(problem, methods, n, scoring) for problem in problems], _tokens_per_sample(problems)
    outcomes = {method: [row[method] for row in rows] for method in methods}
    return {
        method: compare(outcomes[method], outcomes["majority_vote"], families_of(problems))
        | {"tokens": tokens * (1 if method == "pass_at_1" else n)}
        for method in methods
    }


def measure_reranking(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> tuple[Record, list[Record]]:
    """The figures with all samples, and a curve of them over N."""
    by_count = {n: measure(problems, n, scoring) for n in sample_counts(problems)}
    figures = {"problems": len(problems), "samples": max(by_count)} | by_count[max(by_count)]
    if ranks := [rank for problem in problems if (rank := ranking(problem, scoring)) is not None]:
        figures["ranking_problems"] = len(ranks)
        figures |= named_interval("ranking", ranks, families=families_of(mixed(problems)))
    scores = np.concatenate([problem.scores(scoring)[problem.is_scored] for problem in problems])
    figures |= calibration_errors(scores, np.concatenate([problem.correct[problem.is_scored] for problem in problems]))
    if past_context := sum(problem.past_context for problem in problems):
        figures["past_context"] = past_context
    return figures | length_bias(problems, scoring), [_point(n, rows) for n, rows in by_count.items()]


def measure_searches(problems: Sequence[ProblemSamples], attempts: Mapping[str, Sequence[Attempt]]) -> Record:
    """Sets searches beside one sample, any greedy decoding, and voting on the fewest samples that cost as much as
    the dearest search, or on all if none do."""
    correct = {name: [right for right, _ in own] for name, own in attempts.items()}
    tokens = {name: fmean(spent for _, spent in own) for name, own in attempts.items()}
    counts, each_costs = range(1, sample_counts(problems)[-1] + 1), _tokens_per_sample(problems)
    n = next((n for n in counts if n * each_costs >= max(tokens.values())), counts[-1])
    majority, single = (
        [accuracy(each, name, n, ScoringConfig()) for each in problems] for name in ("majority_vote", "pass_at_1")
    )
    figures: Record = {"problems": len(problems), "samples": n} | measure(
        problems, n, ScoringConfig(), ("pass_at_1", "majority_vote", "pass_at_n")
    )
    families = families_of(problems)
    for name, own in correct.items():
        figures[name] = compare(own, majority, families) | {"tokens": tokens[name]}
        figures[name] |= paired_gain("over_sampling", own, single, families)
        if GREEDY in correct and name != GREEDY:
            figures[name] |= paired_gain("over_greedy", own, correct[GREEDY], families)
    return figures


def _point(n: int, rows: Record) -> Record:
    """Flat, with each method's accuracy under its own name, since DVC draws one line per column."""
    point = {"samples": n, "tokens": rows["majority_vote"]["tokens"]}
    for method, row in rows.items():
        point[method] = row["accuracy"]
        point |= {f"{method}_{name}": value for name, value in row.items() if name not in ("accuracy", "tokens")}
    return point


def _tokens_per_sample(problems: Sequence[ProblemSamples]) -> float:
    return sum(int(problem.tokens.sum()) for problem in problems) / sum(map(len, problems))
