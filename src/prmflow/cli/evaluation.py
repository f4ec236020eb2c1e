"""`prmflow evaluate`: any model, on the problems or the step labels of a file."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prmflow.cli.data import report_skipped
from prmflow.config.data_stages import Samples
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.core.splitter import BY_LINE, Splitter
from prmflow.core.tree import Tree
from prmflow.data.collection import read_sources
from prmflow.data.near_duplicates import Fingerprints
from prmflow.data.sources import read_file
from prmflow.domains.domain import get_domain
from prmflow.evaluation.figures import Figures
from prmflow.evaluation.first_errors import measure_steps, word_baseline
from prmflow.evaluation.held_out import HeldOut, score_solutions, score_trees
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.step_metrics import first_error_threshold
from prmflow.evaluation.tables import Table, results_table
from prmflow.model.batcher import UNMERGED, Batcher
from prmflow.model.scores import Backend, ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.registry.parents import trained_on
from prmflow.sampling.sampler import generate_trees
from prmflow.workspace.folder import params_of
from prmflow.workspace.gpu_plan import serving_beside
from prmflow.workspace.models import open_sampler
from prmflow.workspace.needs import refuse_conflicts
from prmflow.workspace.sizing import are_logs


@dataclass(frozen=True)
class EvaluationOptions:
    limit: int | None
    samples: int | None
    threshold: float | None
    tune_on: Path | None
    as_json: bool


def evaluate(file: Path, choice: ModelChoice, options: EvaluationOptions) -> None:
    if options.tune_on and options.threshold is not None:
        raise InputError("--threshold and --tune-on both set the threshold. Give one.")
    figures, table = asyncio.run(_evaluate(file, choice, options))
    print(json.dumps(figures.to_record(), indent=2) if options.as_json else table.text())


async def _evaluate(file: Path, choice: ModelChoice, options: EvaluationOptions) -> tuple[Figures, Table]:
    params = refuse_conflicts(params_of(choice.workspace))
    # Only the model knows how to cut logs into steps. A fault in any other file shows before the wait for it.
    has_logs = any(are_logs([each], params.prepare.for_other_files()) for each in (file, options.tune_on) if each)
    early = None if has_logs else _read_both(file, options.tune_on, params, BY_LINE)
    seen = trained_on(choice)
    async with choice.open_backend() as backend:
        whole, tuning = early or _read_both(file, options.tune_on, params, backend.scoring.splitter)
        judged = _unseen(whole, seen, file, params.prepare.near_duplicate).first(options.limit)
        scorer = Batcher(backend, batch_size=UNMERGED)
        threshold = await _tuned_threshold(tuning, scorer) if tuning else options.threshold
        scoring = scorer.scoring if threshold is None else replace(scorer.scoring, threshold=threshold)
        if whole.labelled:
            solutions = await score_solutions(judged.labelled, scorer, "evaluate")
            baseline = word_baseline(judged.labelled, whole.without(judged.ids).labelled)
            steps = measure_steps(solutions, scoring, baseline)
            return steps, results_table(steps={file.name: steps})
        journals = choice.workspace.journals if choice.workspace else None
        trees = await _solutions(judged.problems, options.samples, params, backend, journals)
        scored = await score_trees(trees, len(trees), get_domain(params), scorer, "evaluate")
        answers, _ = measure_reranking([each for _, each in scored], scoring)
        return answers, results_table({file.name: answers})


async def _tuned_threshold(tuning: HeldOut, scorer: Batcher) -> float:
    solutions = await score_solutions(tuning.labelled, scorer, "tune the threshold")
    if (threshold := first_error_threshold(solutions, scorer.scoring)) is None:
        raise InputError("--tune-on needs solutions with an error and solutions with none. Give a larger file.")
    return threshold


async def _solutions(
    problems: Sequence[Problem], samples: int | None, params: Params, backend: Backend, journals: Path | None
) -> list[Tree]:
    """The file's own, graded, unless it has none or `samples` asks for new ones."""
    own, trees, serving = params.generate.samples, list[Tree](), None
    if samples is None and (logged := [problem for problem in problems if LOGGED in problem.extra]):
        note(f"Using the file's own solutions, which {len(logged)} of {len(problems)} problems have.")
        problems, title, params = logged, "grade", _splitting_as(backend.scoring, params)
    else:
        samples, title = samples or own.test or own.validation or Samples().test, f"sample {params.policy.model}"
        serving = serving_beside(backend, params)
    concurrency = params.runtime.concurrency
    async with open_sampler(params, journals, serving) as policy:
        await generate_trees(problems, samples, policy, trees.append, concurrency=concurrency, title=title)
    return trees


def _splitting_as(scoring: ScoringConfig, params: Params) -> Params:
    """The parameters with the model's own rule for cutting steps, if it saved one that a policy can have."""
    if scoring.steps in (None, "statement"):
        return params
    pattern = scoring.step_pattern or params.policy.step_pattern
    rule = {"steps": scoring.steps, "step_pattern": pattern, "thinking": scoring.thinking}
    return params.model_copy(update={"policy": params.policy.model_copy(update=rule)})


def _unseen(whole: HeldOut, trained_on: Fingerprints, file: Path, similarity: float) -> HeldOut:
    unseen = whole.unseen(trained_on, similarity)
    if not (unseen.labelled if whole.labelled else unseen.problems):
        raise InputError(
            f"The model was trained on every problem in {file}, or on near-duplicates. Give other problems."
        )
    if seen := len(whole.ids - unseen.ids):
        note(f"Left out {seen} of {len(whole.ids)} problems: the model was trained on them, or on near-duplicates.")
    return unseen


def _read_both(file: Path, tune_on: Path | None, params: Params, splitter: Splitter) -> tuple[HeldOut, HeldOut | None]:
    if not (whole := _read(file, params, splitter)).ids:
        raise InputError(
            f"{file} has no gold answers, no outcomes and no step labels. Add an `answer` to each problem, or `passed` "
            "to each log."
        )
    if not tune_on:
        return whole, None
    tuning = _read(tune_on, params, splitter)
    if not (kept := tuning.without(whole.ids)).labelled:
        raise InputError(
            f"{tune_on} has no step labels on problems other than those evaluated. Give another --tune-on."
        )
    if shared := len(tuning.labelled) - len(kept.labelled):
        note(f"Left {shared} records out of tuning, since their problems are evaluated.")
    return whole, kept


def _read(file: Path, params: Params, splitter: Splitter) -> HeldOut:
    reading = params.prepare.for_other_files()
    found = read_sources([read_file(file, reading)], reading, get_domain(params), file, splitter)
    report_skipped(found.skipped)
    trees = (*found.labelled, *found.reviews)
    labelled = [tree for tree in trees if tree.labels or any(log.correct is not None for log in tree.logs)]
    return HeldOut([each for each in found.problems if each.answer or labelled], labelled=labelled)
