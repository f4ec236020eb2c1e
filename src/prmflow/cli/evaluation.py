"""`prmflow evaluate`."""

import asyncio
import json
from dataclasses import dataclass, replace
from pathlib import Path

from prmflow.cli.conversion import report_skipped
from prmflow.config.params import Params
from prmflow.config.sampling import Samples
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, read_sources
from prmflow.data.sources import read_file
from prmflow.domains.loading import get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.classes import measure_steps
from prmflow.evaluation.first_errors import first_error_threshold
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.scoring import score_trees
from prmflow.pipeline.conflicts import refuse_conflicts
from prmflow.pipeline.models import open_sampler
from prmflow.pipeline.placement import serving_beside
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry.choice import ModelChoice
from prmflow.report.summary import HEADER, STEPS_HEADER, error_table, table
from prmflow.reward.batcher import UNMERGED, Batcher
from prmflow.reward.protocol import Backend
from prmflow.reward.scores import ScoringConfig
from prmflow.rollout.solutions import generate_trees


@dataclass(frozen=True)
class Options:
    limit: int | None
    samples: int | None
    threshold: float | None
    tune_on: Path | None
    as_json: bool


def evaluate(file: Path, choice: ModelChoice, options: Options) -> None:
    asyncio.run(_evaluate(file, choice, options))


async def _evaluate(file: Path, choice: ModelChoice, options: Options) -> None:
    if options.tune_on and options.threshold is not None:
        raise InputError("--threshold and --tune-on both set the threshold. Give one.")
    workspace = choice.workspace
    params = refuse_conflicts(params_of(workspace))
    whole = _read(file, params)
    ids = {
        each.id
        for each in (*whole.problems, *(tree.problem for tree in whole.labelled))
        if each.answer or whole.labelled
    }
    if not ids:
        raise InputError(f"{file} has no gold answers and no step labels. Add an `answer` to each problem.")
    tuning_trees = _tuning_trees(options.tune_on, ids, params) if options.tune_on else []
    kept = set(sorted(ids)[: options.limit])
    async with choice.open_backend(stops_at_context=True) as backend:
        scorer = Batcher(backend, batch_size=UNMERGED)
        scoring = await _tuned(scorer, scorer.scoring, tuning_trees) if tuning_trees else scorer.scoring
        scoring = scoring if options.threshold is None else replace(scoring, threshold=options.threshold)
        if whole.labelled:
            labelled = [tree for tree in whole.labelled if tree.problem.id in kept]
            others = [tree for tree in whole.labelled if tree.problem.id not in kept]
            cases = await score_cases(labelled, scorer, "evaluate")
            figures = measure_steps(cases, scoring, word_baseline(labelled, others))
            lines = [STEPS_HEADER, *error_table(f"First errors in {file.name}", figures)]
        else:
            problems = [problem for problem in whole.problems if problem.id in kept]
            trees = await _solutions(problems, options.samples, params, workspace, backend)
            scored = await score_trees(trees, len(trees), get_domain(params), scorer, "evaluate")
            figures, _ = measure_reranking([samples for _, samples in scored], scoring)
            lines = [HEADER, *table(f"Reranking on {file.name}", figures)]
    print(json.dumps(figures, indent=2) if options.as_json else "\n".join(lines))


def _read(file: Path, params: Params) -> Collection:
    reading = params.prepare.for_other_files()
    collection = read_sources([read_file(file, reading)], reading, get_domain(params), file)
    report_skipped(collection.skipped)
    return collection


def _tuning_trees(file: Path, tested: set[str], params: Params) -> list[Tree]:
    labelled = _read(file, params).labelled
    trees = [tree for tree in labelled if tree.problem.id not in tested]
    if not trees:
        raise InputError(f"{file} has no step labels on problems other than those evaluated. Give another --tune-on.")
    if shared := len(labelled) - len(trees):
        note(f"Left {shared} records out of tuning, since their problems are evaluated.")
    return trees


async def _tuned(model: Batcher, scoring: ScoringConfig, trees: list[Tree]) -> ScoringConfig:
    if (threshold := first_error_threshold(await score_cases(trees, model, "tune the threshold"), scoring)) is None:
        raise InputError("--tune-on needs solutions with an error and solutions with none. Give a larger file.")
    return replace(scoring, threshold=threshold)


async def _solutions(
    problems: list[Problem], samples: int | None, params: Params, workspace: Workspace | None, backend: Backend
) -> list[Tree]:
    own, trees, serving = params.generate.samples, list[Tree](), None
    if samples is None and (logged := [problem for problem in problems if LOGGED in problem.extra]):
        note(f"Using the file's own solutions, which {len(logged)} of {len(problems)} problems have.")
        problems, title = logged, "grade"
    else:
        samples, title = samples or own.test or own.validation or Samples().test, f"sample {params.policy.model}"
        serving = serving_beside(backend, params)
    journals = workspace.journals if workspace else None
    async with open_sampler(params, journals, serving) as policy:
        await generate_trees(
            problems, samples, policy, trees.append, concurrency=params.runtime.concurrency, title=title
        )
    return trees
