"""The weights, held-out samples and held-out step labels in; the calibrated model and how good it is out."""

from prmflow.config.params import Params
from prmflow.core.files import atomic_write, copy_folder, remove
from prmflow.data.near_duplicates import Fingerprints
from prmflow.evaluation.figures import write_curve, write_figures
from prmflow.evaluation.samples import write_samples
from prmflow.workspace.folder import Workspace
from prmflow.workspace.parents import INHERITED, inherited
from prmflow.workspace.results import evaluate_model

from .entry import run_stage


async def evaluate(workspace: Workspace, params: Params) -> None:
    remove(workspace.trained)  # DVC has the weights by now.
    found = await evaluate_model(workspace, params)
    with atomic_write(workspace.model) as draft:
        copy_folder(workspace.weights, draft, without=[INHERITED])
        found.calibration.scoring.save(draft)
        own = Fingerprints.of(tree.problem for tree in workspace.training_trees())
        (own | inherited(workspace, params.train)).save(draft)
    found.calibration.save(workspace.calibration)
    write_figures(workspace.metrics("evaluate"), found.reranking, found.answer_slices)
    write_figures(workspace.metrics("steps"), found.steps, found.step_slices, found.corrections)
    write_figures(workspace.metrics("robustness"), found.robustness)
    for split in ("validation", "test"):
        write_samples(workspace.scores(split), found.samples.get(split, []))
        write_curve(workspace.plot(split), found.curves.get(split, {}))


if __name__ == "__main__":
    run_stage(evaluate)
