"""The checks of what a stage hands to the next. They shape no output, so they make no stage stale."""

from collections.abc import Iterable

from prmflow.config.conflicts import DataSummary, data_conflicts
from prmflow.config.params import Params
from prmflow.config.registry import MORE_VALIDATION
from prmflow.core.errors import InputError
from prmflow.core.files import read_json
from prmflow.core.progress import counted, note
from prmflow.core.tree import Tree
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.counts import SampleCounts


def check_data(workspace: Workspace, params: Params) -> None:
    """Refuses a way of training, or of judging, that the prepared data cannot feed."""
    if not workspace.metrics("prepare").exists():
        return
    prepared = read_json(workspace.metrics("prepare"))
    reasons = list(data_conflicts(params, DataSummary(**prepared["for_training"])))
    if not _has_samples(prepared["problems"]["validation"], params) and not prepared["imported_labels"]["validation"]:
        reasons.append(
            "Validation has no samples and no step labels, so the model could not be judged. Put a file of step labels "
            "into the data folder, or raise generate.samples.validation."
        )
    if reasons:
        raise InputError("\n".join(reasons))


def check_right_solutions(counts: SampleCounts, params: Params, finished: bool) -> None:
    if params.annotate.needs_right_solutions:
        counts.require_some_right(finished)


def warn_of_unused_samples(params: Params) -> None:
    if params.annotate.method == "mutation" and params.annotate.filter != "mixed":
        note("warning: mutation does not use the training samples. generate.samples.train: 0 would save their time.")


def warn_of_few(problems: int, labelled: Iterable[Tree], params: Params) -> None:
    """Says before the sampling what the gate would say after the training. Both arguments are of validation."""
    if params.registry.judges_steps or not _has_samples(problems, params):
        if params.registry.guards.labels:
            return
        problems = len({tree.problem.id for tree in labelled})
    if problems * (1 - params.evaluate.tuning_share) < params.registry.min_problems:
        note(
            f"warning: validation has {counted(problems, 'problems')}. Less those for tuning, that is under "
            f"registry.min_problems ({params.registry.min_problems}), so expect the gate to refuse. {MORE_VALIDATION}"
        )


def _has_samples(problems: int, params: Params) -> bool:
    return bool(problems and (params.generate.samples.validation or params.generate.logged.validation))
