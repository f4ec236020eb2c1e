"""The weights, held-out samples and held-out step labels in; the calibrated model and how good it is out."""

from prmflow.config.params import Params
from prmflow.core.files import atomic_write, copy_folder, remove
from prmflow.data.near_duplicates import Fingerprints
from prmflow.workspace.folder import Workspace
from prmflow.workspace.parents import INHERITED, inherited
from prmflow.workspace.results import evaluate_model

from .entry import run_stage


async def evaluate(workspace: Workspace, params: Params) -> None:
    remove(workspace.trained)  # DVC has the weights by now.
    calibration = await evaluate_model(workspace, params)
    with atomic_write(workspace.model) as draft:
        copy_folder(workspace.weights, draft, without=[INHERITED])
        calibration.scoring.save(draft)
        own = Fingerprints.of(tree.problem for tree in workspace.training_trees())
        (own | inherited(workspace, params.train)).save(draft)
    calibration.save(workspace.calibration)


if __name__ == "__main__":
    run_stage(evaluate)
