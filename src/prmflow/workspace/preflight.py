"""The checks before a run and before each stage: of parameters, models and prepared data. None shapes an output."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from prmflow.annotators.annotator import get_annotator
from prmflow.config.document import read_document, validate, write_document
from prmflow.config.hub import awaits_parent, pinned, pinned_backbone, start_lock
from prmflow.config.params import MORE_VALIDATION, Algorithms, Params
from prmflow.core.errors import InputError
from prmflow.core.files import read_json
from prmflow.core.problem import Problem, count_logged
from prmflow.core.progress import counted, note
from prmflow.core.tree import ROOT, Tree
from prmflow.data.sources import problem_files
from prmflow.data.splits import TrainingData
from prmflow.domains.domain import get_domain
from prmflow.evaluation.slices import cells, column_names
from prmflow.search.explorer import get_search
from prmflow.training.launch import launcher_words
from prmflow.training.objective import get_objective
from prmflow.workspace.dvc.internals import unignored_files
from prmflow.workspace.folder import HELD_OUT_SPLITS, Workspace
from prmflow.workspace.gpu_plan import refusals
from prmflow.workspace.needs import has_own_labels, local_models, needs_policy, refuse_conflicts


def update_params(workspace: Workspace, assignments: Sequence[str] = ()) -> Params:
    """Applies `KEY=VALUE` changes and this release's algorithm versions. Writes nothing unless all is valid."""
    document = read_document(workspace.params_file)
    outdated = [
        f"algorithms.{stage}={version}"
        for stage, version in Algorithms()
        if (document.get("algorithms") or {}).get(stage) != version
    ]
    params = refuse_conflicts(validate(document, workspace.root, [*assignments, *outdated]))
    if params.prepare.data == "data":  # Git keeps no empty folder, and DVC wants each dependency to exist.
        (workspace.root / "data").mkdir(exist_ok=True)
    check_data_files(workspace, params.prepare.data)
    if assignments:
        check_models(workspace, params)
    if assignments or outdated:
        write_document(workspace.params_file, document)
    return params


def check_models(workspace: Workspace, params: Params) -> None:
    """Checks models, plugins and the sandbox now, so that a typo does not surface after hours of sampling."""
    from prmflow.training.backbone import check_backbone  # It imports torch, which a run with nothing to do skips.

    pin_models(workspace, refuse_conflicts(params))
    if not awaits_parent(params.train):  # The flow checks again once it has the version.
        check_backbone(pinned_backbone(params.train))
    (domain := get_domain(params)).check_machine()
    if params.policy.chat_template_kwargs and needs_policy(params):
        domain.prompt(params.policy).render("", ROOT)  # The template refuses an option that it does not have.
    for method in params.search.methods:
        get_search(method, params.search)
    if params.runtime.launcher:
        launcher_words(params.runtime)


def pin_models(workspace: Workspace, params: Params) -> None:
    """Pins the run's models. It runs even if no stage is stale, since DVC cannot see a model's folder change."""
    start_lock(workspace.root)
    for source in local_models(params):
        if source.folder:  # Checked before pinning, so that repairing the folder does not count as a new model.
            source.check()
        pinned(source)


def check_data_files(workspace: Workspace, folder: str) -> None:
    """Raises if prepare would read a file that DVC does not hash, since a change to it would start no run."""
    files = problem_files(data := workspace.root / folder)
    hashed = {str(data), *unignored_files(workspace.root, data)}
    if hidden := next((file for file in files if str(file) not in hashed), None):
        raise InputError(
            f"DVC ignores {hidden}, so no run would notice a change to it. Take its rule out of .dvcignore, or move "
            f"it out of {folder}."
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


def missing_slices(workspace: Workspace, params: Params) -> Iterator[str]:
    """A reason for each parameter that names a column which no row has."""
    yield from _missing(workspace, "evaluate.slices", params.evaluate.slices, HELD_OUT_SPLITS)
    if not params.registry.guards.labels:  # That file has columns of its own, and the gate checks them.
        yield from _missing(workspace, "registry.guards.slices", params.registry.guards.slices, ("validation",))


def _missing(workspace: Workspace, parameter: str, names: Sequence[str], splits: Sequence[str]) -> Iterator[str]:
    if not (wanted := set(column_names(names))):
        return
    found = set[str]()
    for problem in chain.from_iterable(map(workspace.all_problems, splits)):
        found.update(cells(problem.extra))
        if wanted <= found:
            return
    rows = "held-out" if len(splits) > 1 else splits[0]
    there_are = f"The columns there are {', '.join(sorted(found)):.300}" if found else "They have no other columns"
    yield (
        f"{parameter} names {', '.join(map(repr, sorted(wanted - found)))}, which no {rows} row has as a column of "
        f"short, single values. {there_are}. Add it to the data, or change {parameter}."
    )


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
