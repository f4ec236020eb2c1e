"""The model, held-out samples and held-out step labels in; how well it picks answers and finds errors out."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable

from prmflow.annotate.mutation import mutation_labels
from prmflow.config.params import Params
from prmflow.domains import CodeDomain, Domain, get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.classes import measure_steps
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.samples import ProblemSamples, write_samples
from prmflow.evaluation.scoring import score_trees, set_name, sets_of
from prmflow.evaluation.tuning import tune, tuning_ids
from prmflow.files import count_records, write_json
from prmflow.policy.concurrency import for_each
from prmflow.problem import Problem
from prmflow.programs.sandbox import Sandbox
from prmflow.progress import Progress
from prmflow.reward.card import Card
from prmflow.reward.protocol import BatchScorer
from prmflow.tree import Tree, read_trees
from prmflow.workspace.layout import Workspace
from prmflow.workspace.scorer import own_scorer

from .entry import run_stage

HELD_OUT = ("validation", "test", "extra")


def evaluate(workspace: Workspace, params: Params) -> None:
    domain, settings = get_domain(params), params.evaluate
    labelled = {
        name: trees
        for split in HELD_OUT
        for name, trees in sets_of(split, read_trees(workspace.imported(split))).items()
    }
    sandbox = domain.sandbox if isinstance(domain, CodeDomain) else None
    if sandbox or params.annotate.method == "mutation":
        for split in ("validation", "test"):
            # Math that was given no samples is to stay unseen.
            trees = (tree for tree in read_trees(workspace.samples(split)) if sandbox or tree.rollouts)
            mutated = _mutated(trees, sandbox, params, f"mutate {split}")
            labelled[split] = [*labelled.get(split, []), *asyncio.run(mutated)]
    with own_scorer(workspace, params) as model:
        problems, scored = _scored(workspace, domain, model)
        cases = {name: score_cases(trees, model, f"find errors in {name}") for name, trees in labelled.items()}

    ids = tuning_ids(problems["validation"], settings.tuning_share)
    case_ids = tuning_ids([tree.problem for tree in labelled.get("validation", [])], settings.tuning_share)
    if params.train.loss == "outcome":
        settings = settings.model_copy(update={"aggregation": "last"})
    tuned_on = [problem for problem in scored.get("validation", []) if problem.id in ids]
    tuning_cases = [case for case in cases.get("validation", []) if case.id in case_ids]
    tuning = tune(tuned_on, tuning_cases, Card.load(workspace.model), settings)
    tuning.save(workspace.tuning)

    reported = {name: tuning.untouched(own) if name == "validation" else own for name, own in scored.items()}
    reranking = {name: measure_reranking(problems, tuning.card) for name, problems in reported.items()}
    write_json(workspace.metrics("evaluate"), {name: figures for name, (figures, _) in reranking.items()})
    for split in ("validation", "test"):
        write_samples(workspace.scores(split), scored.get(split, []))
        write_json(workspace.plot(split), {"points": reranking[split][1] if split in reranking else []})

    cases["validation"] = [case for case in cases.get("validation", []) if case.id not in case_ids]
    labelled["validation"] = [tree for tree in labelled.get("validation", []) if tree.problem.id not in case_ids]
    first_errors = {
        name: measure_steps(own, tuning.card, word_baseline(labelled[name], workspace.training_trees()))
        for name, own in cases.items()
        if own
    }
    write_json(workspace.metrics("steps"), first_errors)


def _scored(
    workspace: Workspace, domain: Domain, model: BatchScorer
) -> tuple[dict[str, list[Problem]], dict[str, list[ProblemSamples]]]:
    """The problems that have samples, and those samples, by their set's name."""
    problems, scored = defaultdict(list), defaultdict(list)
    for split in HELD_OUT:
        file = workspace.samples(split)
        for problem, samples in score_trees(
            read_trees(file), count_records(file), domain, model, f"evaluate on {split}"
        ):
            problems[set_name(split, problem)].append(problem)
            scored[set_name(split, problem)].append(samples)
    return problems, scored


async def _mutated(trees: Iterable[Tree], sandbox: Sandbox | None, params: Params, title: str) -> list[Tree]:
    """Held-out references give step labels at no cost in sampling."""
    problems, labelled = [tree.problem for tree in trees if tree.problem.worked_solution], list[Tree]()

    async def label(problem: Problem) -> Tree:
        labels = await mutation_labels(problem, sandbox, params.annotate.mutation, Counter())
        progress.advance()
        return Tree(problem, labels=labels)

    with Progress(title, len(problems), "references") as progress:
        await for_each(problems, label, labelled.append, params.runtime.concurrency)
    return [tree for tree in labelled if tree.labels]


if __name__ == "__main__":
    run_stage(evaluate)
