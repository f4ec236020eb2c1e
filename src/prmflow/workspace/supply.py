"""The checks between reading the data and sampling. They shape no output, so they make no stage stale."""

from prmflow.config.conflicts import Supply, shortages
from prmflow.config.params import Params
from prmflow.config.registry import MORE_VALIDATION
from prmflow.errors import InputError
from prmflow.files import read_json
from prmflow.progress import note
from prmflow.workspace.layout import Workspace


def check_supply(workspace: Workspace, params: Params) -> None:
    """Refuses a way of training that the prepared data cannot feed."""
    if workspace.metrics("prepare").exists():
        supply = Supply(**read_json(workspace.metrics("prepare"))["for_training"])
        if reasons := list(shortages(params, supply)):
            raise InputError("\n".join(reasons))


def warn_of_few(validation_problems: int, params: Params) -> None:
    """Says before the sampling what the gate would say after the training."""
    if validation_problems * (1 - params.evaluate.tuning_share) < params.registry.min_problems:
        note(
            f"warning: {validation_problems} validation problems, less those for tuning, are under "
            f"registry.min_problems ({params.registry.min_problems}), so expect the gate to refuse. {MORE_VALIDATION}"
        )
