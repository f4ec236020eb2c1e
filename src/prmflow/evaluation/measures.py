"""How well problems are answered: by reranking their samples, and by searches set beside voting at the same cost."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from prmflow.config.model_stages import SearchParams
from prmflow.core.completions import Policy
from prmflow.core.concurrency import for_each
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import ROOT, Tree
from prmflow.evaluation.figures import VOTES, AnswerFigures, Curve, Estimate, MethodFigures
from prmflow.evaluation.held_out import score_trees, set_name
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import METHODS, Outcomes, accuracies, outcomes, wins
from prmflow.model.scores import ScoringConfig, longer_than_context
from prmflow.search.explorer import SearchModels, metric_name, run_search

GREEDY = "greedy_decoding"
BINS = 10


class Graded(NamedTuple):
    """How a search, or greedy decoding, did on one problem."""

    is_right: bool
    tokens: int
    past_context: int = 0


Solver = Callable[[Problem], Awaitable[Graded]]


def measure_reranking(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> tuple[AnswerFigures, Curve]:
    """The figures with all samples, and those with 1, 2, 4, ... of them."""
    total = max(map(len, problems))
    counts = sorted({1 << power for power in range(total.bit_length())} | {total})
    curve = {n: measure_methods(problems, n, scoring) for n in counts}
    figures = AnswerFigures(problems=len(problems), samples=total, methods=curve[total])
    if ranks := outcomes(problems, "ranking", scoring):
        figures.ranking_problems, figures.ranking = len(ranks), ranks.estimate()
    if len(scores := np.concatenate([each.scores(scoring)[each.is_read] for each in problems])):
        truths = np.concatenate([each.correct[each.is_read] for each in problems])
        figures.calibration_error, figures.brier = calibration_errors(scores, truths)
    figures.past_context = sum(problem.past_context for problem in problems) or None
    if bias := Outcomes(problems, [length_bias(each, scoring) for each in problems]):
        figures.shorter_preferred = bias.estimate()
    return figures, curve


def measure_methods(
    problems: Sequence[ProblemSamples], n: int, scoring: ScoringConfig, methods: Sequence[str] = METHODS
) -> dict[str, MethodFigures]:
    results, tokens = _outcomes_at(problems, n, scoring, methods), _tokens_per_sample(problems)
    majority = results["majority_vote"]
    return {
        name: MethodFigures(
            accuracy=own.estimate(),
            gain=Estimate(0.0, 0.0, 0.0) if own is majority else (own - majority).estimate(),
            tokens=tokens if name == "pass_at_1" else tokens * n,
        )
        for name, own in results.items()
    }


def _outcomes_at(
    problems: Sequence[ProblemSamples], n: int, scoring: ScoringConfig, methods: Sequence[str]
) -> dict[str, Outcomes]:
    rows = [accuracies(problem, methods, n, scoring) for problem in problems]
    return {method: Outcomes(problems, [row[method] for row in rows]) for method in methods}


def _tokens_per_sample(problems: Sequence[ProblemSamples]) -> float:
    return sum(int(problem.tokens.sum()) for problem in problems) / sum(map(len, problems))


def calibration_errors(scores: ArrayLike, truths: ArrayLike) -> tuple[float, float]:
    """The expected calibration error over bins of equal width, and the Brier score. Both are 0 at best."""
    errors = np.subtract(scores, truths)
    bins = np.minimum(np.multiply(scores, BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, errors)).sum() / len(errors)), float(np.mean(errors**2))


def length_bias(problem: ProblemSamples, scoring: ScoringConfig) -> float | None:
    """How often the solution with fewer steps wins, among two that are both right or both wrong. No bias is 0.5."""
    scores, won, pairs = problem.scores(scoring), 0.0, 0
    for alike in (problem.is_scored & problem.correct, problem.is_scored & ~problem.correct):
        for steps in np.unique(problem.steps[alike]):
            short, long = scores[alike & (problem.steps == steps)], scores[alike & (problem.steps > steps)]
            won, pairs = won + wins(short, long), pairs + len(short) * len(long)
    return won / pairs if pairs else None


async def evaluate_searches(
    trees: Iterable[Tree], models: SearchModels, params: SearchParams, concurrency: int
) -> dict[str, tuple[AnswerFigures, Curve]]:
    """By the name of each held-out set, on its first `params.problems` problems. The curve is of votes on those."""
    sets = defaultdict[str, list[Tree]](list)
    for tree in trees:
        if tree.rollouts and len(own := sets[set_name(params.split, tree.problem)]) != params.problems:
            own.append(tree)
    return {name: await _search_set(own, models, params, concurrency) for name, own in sets.items()}


async def _search_set(
    trees: Sequence[Tree], models: SearchModels, params: SearchParams, concurrency: int
) -> tuple[AnswerFigures, Curve]:
    scored = await score_trees(trees, len(trees), models.domain, models.reranker, "score the votes")
    problems, samples, scoring = [each for each, _ in scored], [own for _, own in scored], models.reranker.scoring
    solvers: dict[str, Solver] = {GREEDY: partial(_decoded, models.greedy)} if params.greedy else {}
    for method in params.methods:
        solvers[metric_name(method)] = partial(searched, models, params.model_copy(update={"method": method}))
    results = {name: await _on_each(problems, solver, name, concurrency) for name, solver in solvers.items()}
    figures = measure_searches(samples, results, scoring)
    if past_context := sum(each.past_context for own in results.values() for each in own):
        note(f"warning: search: {longer_than_context(past_context, 'candidates')} Such a beam is not continued.")
        figures.past_context = past_context
    return figures, measure_reranking(samples, scoring)[1]


async def searched(models: SearchModels, params: SearchParams, problem: Problem) -> Graded:
    found = await run_search(problem, models.policy, models.scorer, params)
    answer = found.best.answer if found.best else None
    is_right = bool(answer and await asyncio.to_thread(models.domain.grade, problem.answer, answer))
    return Graded(is_right, found.tokens, found.past_context)


async def _decoded(policy: Policy, problem: Problem) -> Graded:
    [rollout] = await policy.sample(problem, ROOT, range(1))
    return Graded(bool(rollout.correct), rollout.tokens)


async def _on_each(problems: Sequence[Problem], solver: Solver, name: str, concurrency: int) -> list[Graded]:
    async def attempt(problem: Problem) -> Graded:
        result = await solver(problem)
        progress.advance()
        return result

    attempts: list[Graded] = []
    with Progress(name.replace("_", " "), len(problems), "problems") as progress:
        await for_each(problems, attempt, attempts.append, concurrency)
    return attempts


def measure_searches(
    problems: Sequence[ProblemSamples], results: Mapping[str, Sequence[Graded]], scoring: ScoringConfig
) -> AnswerFigures:
    """Sets each search beside one sample, any greedy decoding, and both votes on the fewest samples that cost as much
    as it does, or on all if none do. The votes that are listed are the dearest search's."""
    solved = {name: Outcomes(problems, [each.is_right for each in own]) for name, own in results.items()}
    tokens = {name: fmean(each.tokens for each in own) for name, own in results.items()}
    counts, each_costs = range(1, max(map(len, problems)) + 1), _tokens_per_sample(problems)
    votes = {name: next((n for n in counts if n * each_costs >= tokens[name]), counts[-1]) for name in results}
    baselines = ("pass_at_1", *VOTES)
    methods = measure_methods(problems, max(votes.values()), scoring, (*baselines, "pass_at_n"))
    for name, own in solved.items():
        single, majority, weighted = _outcomes_at(problems, votes[name], scoring, baselines).values()
        methods[name] = MethodFigures(
            accuracy=own.estimate(),
            gain=(own - majority).estimate(),
            tokens=tokens[name],
            over_sampling=(own - single).estimate(),
            over_greedy=(own - solved[GREEDY]).estimate() if GREEDY in solved and name != GREEDY else None,
            over_weighted_vote=(own - weighted).estimate() if name != GREEDY else None,
            votes=votes[name],
        )
    return AnswerFigures(problems=len(problems), samples=max(votes.values()), methods=methods)
