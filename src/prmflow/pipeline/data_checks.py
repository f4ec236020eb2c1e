"""Whether the prepared data suits the parameters. These checks shape no output, so they make no stage stale."""

from collections.abc import Iterable, Iterator, Sequence

from prmflow.annotators.annotator import get_annotator
from prmflow.config.params import Params
from prmflow.config.registry import MORE_VALIDATION
from prmflow.core.errors import InputError
from prmflow.core.files import read_json
from prmflow.core.problem import Problem, count_logged
from prmflow.core.progress import counted, note
from prmflow.core.tree import Tree
from prmflow.data.sources import problem_files
from prmflow.data.summary import TrainingData
from prmflow.domains.loading import get_domain
from prmflow.pipeline.dvc.internals import unignored_files
from prmflow.pipeline.needs import has_own_labels
from prmflow.pipeline.placement import refusals
from prmflow.pipeline.slice_columns import missing_slices
from prmflow.pipeline.workspace import Workspace
from prmflow.training.objective import get_objective


def check_data_files(workspace: Workspace, params: Params) -> None:
    """Raises if prepare would read a file that DVC does not hash, since a change to it would start no run."""
    files = problem_files(data := workspace.root / params.prepare.data)
    hashed = {str(data), *unignored_files(workspace.root, data)}
    if hidden := next((file for file in files if str(file) not in hashed), None):
        raise InputError(
            f"DVC ignores {hidden}, so no run would notice a change to it. Take its rule out of .dvcignore, or move "
            f"it out of {params.prepare.data}."
        )


def check_data(workspace: Workspace, params: Params) -> None:
    """Raises if the prepared data lacks what the chosen training or evaluation needs."""
    if not workspace.metrics("prepare").exists():
        return
    prepared = read_json(workspace.metrics("prepare"))
    reasons = list(data_conflicts(params, TrainingData(**prepared["for_training"])))
    has_labels = prepared["imported_labels"]["validation"] or prepared.get("outcomes", {}).get("validation")
    if not _has_samples(prepared["problems"]["validation"], params) and not has_labels:
        remedy = "Put a file of step labels into the data folder, or raise generate.samples.validation."
        if any(prepared.get("logs", {}).values()):
            remedy = "Give the logs a column `passed`, or step labels. A judge labels only those for training."
        reasons.append(f"Validation has no samples and no step labels, so the model could not be judged. {remedy}")
    reasons += missing_slices(workspace, params)
    if reasons:
        raise InputError("\n".join(reasons))


def data_conflicts(params: Params, data: TrainingData) -> Iterator[str]:
    train, annotator, objective = params.train, get_annotator(params.annotate), get_objective(params.train)
    annotates, import_some = has_own_labels(params), "Put a file of step labels, such as PRM800K, into the data folder"
    gives_neutral = annotator.gives_neutral or (annotator.needs_reference and get_domain(params).grades_mutants)
    gives_pairs = annotator.gives_pairs or params.annotate.mutation.right_solutions
    if not annotates and not data.imported_labels and data.logs:
        yield (
            f"None of the {counted(data.logs, 'training logs')} has an outcome or a step label. Add a column `passed`, "
            "rate some steps with `prmflow review`, or set annotate.method to judge."
        )
    elif not annotates and not data.imported_labels:
        yield f"generate.samples.train is 0, and no imported label is left for training. {import_some}, or raise it."
    elif objective.classes == 3 and not (data.neutral_labels or (annotates and gives_neutral)):
        yield f"train.loss is {train.loss}, and no training label is neutral. {import_some}, or use the hard loss."
    if objective.steps_per_term > 1 and not (annotates and gives_pairs) and data.widest_pair_gap <= train.pair_gap:
        yield (
            f"train.loss is {train.loss}, and nothing gives pairs: no imported sibling steps differ by more than "
            "train.pair_gap, and no annotator values alternatives to a step. Set annotate.method to mcts or omegaprm, "
            "or use another loss."
        )
    if train.tune_epochs and train.mode == "fine_tune" and not data.worked_solutions:
        yield (
            f"train.tune_epochs is {train.tune_epochs}, and no training problem has a worked solution. Add a "
            "`solution` column, or set it to 0."
        )
    if annotator.needs_reference and not data.worked_solutions and not data.imported_labels:
        yield (
            f"annotate.method is {params.annotate.method}, and no training problem has a solution to mutate. Add a "
            "`solution` column, or set it to omegaprm and raise generate.samples.train."
        )
    if params.search.methods and params.search.split == "extra" and not data.extra_problems:
        yield "search.split is extra, and there is no such set. Put problems into data/held_out, or set it to test."


def check_generation(problems: Sequence[Problem], split: str, params: Params) -> bool:
    """Checks a split before it is sampled. Returns whether the annotator needs some samples to be correct."""
    logged, takes_logged = count_logged(problems), getattr(params.generate.logged, split)
    # Responses with an outcome and no gold answer are logs, which a judge or a teacher reads from the imported trees.
    may_be_logs = split == "train" and get_annotator(params.annotate).labels_logs
    if takes_logged and problems and not logged and not may_be_logs:
        raise InputError(
            f"generate.logged.{split} is true, and no {split} problem has a logged solution. Put rows with a "
            "`response` into the data folder, or set it to false."
        )
    if logged and not takes_logged:
        note(f"generate@{split}: {logged} logged solutions are not used. generate.logged.{split} would take them.")
    if split != "train":
        return False
    # `prmflow run` has refused by now. Plain DVC may be meant to run only some stages on this machine.
    for reason in refusals(params, ["generate@train"]):
        note(f"warning: {reason}")
    annotate, annotator = params.annotate, get_annotator(params.annotate)
    if params.generate.samples.train and annotator.needs_reference and not annotator.filters_problems(annotate):
        note(
            f"warning: {annotate.method} does not use the training samples. generate.samples.train: 0 would save their "
            "time."
        )
    return annotator.needs_right_solutions(annotate)


def warn_if_validation_is_small(problems: int, labelled: Iterable[Tree], params: Params) -> None:
    """Warns before sampling if validation, whose problems and labels are given, is too small for the gate."""
    if params.registry.judges_steps or not _has_samples(problems, params):
        if params.registry.guards.labels:
            return
        problems = len({tree.problem.family for tree in labelled})
    if problems * (1 - params.evaluate.tuning_share) < params.registry.min_problems:
        note(
            f"warning: validation has {counted(problems, 'problems')}. Less those for tuning, that is under "
            f"registry.min_problems ({params.registry.min_problems}), so expect the gate to refuse. {MORE_VALIDATION}"
        )


def _has_samples(problems: int, params: Params) -> bool:
    return bool(problems and (params.generate.samples.validation or params.generate.logged.validation))
