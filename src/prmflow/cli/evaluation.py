"""`prmflow evaluate`."""

import asyncio
import json
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.cli.conversion import report_skipped
from prmflow.cli.scoring import ModelChoice, beside
from prmflow.config.params import Params
from prmflow.config.sampling import Samples
from prmflow.core.concurrency import for_each
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, read_sources
from prmflow.data.sources import read_file
from prmflow.domains import get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.classes import measure_steps
from prmflow.evaluation.first_errors import first_error_threshold
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.scoring import score_trees
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.report.summary import HEADER, STEPS_HEADER, error_table, table
from prmflow.reward.protocol import BatchScorer
from prmflow.reward.scores import ScoringConfig
from prmflow.rollout.sampler import open_policy
from prmflow.rollout.solutions import logged_tree, sampled_tree

if TYPE_CHECKING:
    from prmflow.reward.network import Network


@dataclass(frozen=True)
class Options:
    limit: int | None
    samples: int | None
    threshold: float | None
    tune_on: Path | None
    as_json: bool


def evaluate(file: Path, choice: ModelChoice, options: Options) -> None:
    if options.tune_on and options.threshold is not None:
        raise InputError("--threshold and --tune-on both set the threshold. Give one.")
    workspace = Workspace.find()
    params = params_of(workspace)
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
    network = replace(choice.load(), stops_at_context=True)
    scoring = _tuned(network, network.scoring, tuning_trees) if tuning_trees else network.scoring
    scoring = scoring if options.threshold is None else replace(scoring, threshold=options.threshold)

    if whole.labelled:
        labelled = [tree for tree in whole.labelled if tree.problem.id in kept]
        others = [tree for tree in whole.labelled if tree.problem.id not in kept]
        figures = measure_steps(score_cases(labelled, network, "evaluate"), scoring, word_baseline(labelled, others))
        lines = [STEPS_HEADER, *error_table(f"First errors in {file.name}", figures)]
    else:
        problems = [problem for problem in whole.problems if problem.id in kept]
        with chdir(workspace.root if workspace else "."):
            trees = asyncio.run(_solutions(problems, options.samples, params, workspace, network))
        scored = score_trees(trees, len(trees), get_domain(params), network, "evaluate")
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


def _tuned(model: BatchScorer, scoring: ScoringConfig, trees: list[Tree]) -> ScoringConfig:
    if (threshold := first_error_threshold(score_cases(trees, model, "tune the threshold"), scoring)) is None:
        raise InputError("--tune-on needs solutions with an error and solutions with none. Give a larger file.")
    return replace(scoring, threshold=threshold)


async def _solutions(
    problems: list[Problem], samples: int | None, params: Params, workspace: Workspace | None, network: "Network"
) -> list[Tree]:
    own = params.generate.samples
    count, trees = samples or own.test or own.validation or Samples().test, list[Tree]()
    async with open_policy(params, workspace.store if workspace else None, beside(network)) as policy:
        if samples is None and (logged := [problem for problem in problems if LOGGED in problem.extra]):
            note(f"Using the file's own solutions, which {len(logged)} of {len(problems)} problems have.")
            return [await logged_tree(problem, policy) for problem in logged]
        with Progress(f"sample {params.policy.model}", count * len(problems), "solutions") as progress:
            policy.on_rollouts = progress.advance
            await for_each(
                problems, lambda each: sampled_tree(each, policy, count), trees.append, params.runtime.concurrency
            )
        policy.faults.require_few(of=count * len(problems))
    return trees
