"""The model, held-out samples and held-out step labels in; how well it picks answers and finds errors out."""

from collections import defaultdict

from prmflow.config.params import Params
from prmflow.core.files import count_records, write_json
from prmflow.core.problem import Problem
from prmflow.core.tree import read_trees
from prmflow.domains.domain import Domain
from prmflow.domains.loading import get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.calibration import calibrate, tuning_ids
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.classes import measure_steps
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.samples import ProblemSamples, write_samples
from prmflow.evaluation.scoring import score_trees, set_name, sets_of
from prmflow.pipeline.mutants import mutated_trees
from prmflow.pipeline.scorer import own_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.batcher import Batcher
from prmflow.reward.scores import ScoringConfig
from prmflow.training.objective import get_objective

from .entry import run_stage

HELD_OUT = ("validation", "test", "extra")


async def evaluate(workspace: Workspace, params: Params) -> None:
    domain, settings = get_domain(params), params.evaluate
    labelled = {
        name: trees
        for split in HELD_OUT
        for name, trees in sets_of(split, read_trees(workspace.imported(split))).items()
    }
    for split in ("validation", "test"):
        if mutated := await mutated_trees(workspace, params, domain, split):
            labelled[split] = [*labelled.get(split, []), *mutated]
    async with own_scorer(workspace, params) as model:
        problems, scored = await _scored(workspace, domain, model)
        cases = {name: await score_cases(trees, model, f"find errors in {name}") for name, trees in labelled.items()}

    ids = tuning_ids(problems["validation"], settings.tuning_share)
    case_ids = tuning_ids([tree.problem for tree in labelled.get("validation", [])], settings.tuning_share)
    if settings.aggregation == "auto" and (aggregation := get_objective(params.train).aggregation):
        settings = settings.model_copy(update={"aggregation": aggregation})
    tuned_on = [problem for problem in scored.get("validation", []) if problem.id in ids]
    tuning_cases = [case for case in cases.get("validation", []) if case.id in case_ids]
    calibration = calibrate(tuned_on, tuning_cases, ScoringConfig.load(workspace.model), settings)
    calibration.save(workspace.calibration)

    reported = {name: calibration.untouched(own) if name == "validation" else own for name, own in scored.items()}
    reranking = {name: measure_reranking(problems, calibration.scoring) for name, problems in reported.items()}
    write_json(workspace.metrics("evaluate"), {name: figures for name, (figures, _) in reranking.items()})
    for split in ("validation", "test"):
        write_samples(workspace.scores(split), scored.get(split, []))
        write_json(workspace.plot(split), {"points": reranking[split][1] if split in reranking else []})

    cases["validation"] = [case for case in cases.get("validation", []) if case.id not in case_ids]
    labelled["validation"] = [tree for tree in labelled.get("validation", []) if tree.problem.id not in case_ids]
    first_errors = {
        name: measure_steps(own, calibration.scoring, word_baseline(labelled[name], workspace.training_trees()))
        for name, own in cases.items()
        if own
    }
    write_json(workspace.metrics("steps"), first_errors)


async def _scored(
    workspace: Workspace, domain: Domain, model: Batcher
) -> tuple[dict[str, list[Problem]], dict[str, list[ProblemSamples]]]:
    """The problems that have samples, and those samples, by their set's name."""
    problems, scored = defaultdict(list), defaultdict(list)
    for split in HELD_OUT:
        file = workspace.samples(split)
        for problem, samples in await score_trees(
            read_trees(file), count_records(file), domain, model, f"evaluate on {split}"
        ):
            problems[set_name(split, problem)].append(problem)
            scored[set_name(split, problem)].append(samples)
    return problems, scored


if __name__ == "__main__":
    run_stage(evaluate)
