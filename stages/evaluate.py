"""The model, held-out samples and held-out step labels in; how well it picks answers and finds errors out."""

from prmflow.config.params import Params
from prmflow.evaluation.figures import write_curve, write_figures
from prmflow.evaluation.samples import write_samples
from prmflow.pipeline.evaluation import evaluate_model
from prmflow.pipeline.workspace import Workspace

from .entry import run_stage


async def evaluate(workspace: Workspace, params: Params) -> None:
    found = await evaluate_model(workspace, params)
    found.calibration.save(workspace.calibration)
    write_figures(workspace.metrics("evaluate"), found.reranking, found.answer_slices)
    write_figures(workspace.metrics("steps"), found.steps, found.step_slices, found.corrections)
    write_figures(workspace.metrics("robustness"), found.robustness)
    for split in ("validation", "test"):
        write_samples(workspace.scores(split), found.samples.get(split, []))
        write_curve(workspace.plot(split), found.curves.get(split, {}))


if __name__ == "__main__":
    run_stage(evaluate)
