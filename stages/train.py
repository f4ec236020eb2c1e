"""Trains the reward model on annotated and imported labels, and writes a Hugging Face checkpoint."""

from prmflow.config.params import Params
from prmflow.core.files import write_json
from prmflow.core.progress import note
from prmflow.pipeline.scoring_config import initial_scoring
from prmflow.pipeline.workspace import Workspace
from prmflow.training.terms import warn_of_unknown_sources
from prmflow.training.warm_start import train_from_backbone

from .entry import run_stage


def train(workspace: Workspace, params: Params) -> None:
    if unused := params.train.unused:
        note(f"warning: a frozen backbone has no use for {', '.join(unused)}. Set train.mode to fine_tune to use that.")
    warn_of_unknown_sources(workspace.training_trees(), params.train)
    scoring = initial_scoring(params)
    trees, model = workspace.training_files, workspace.model
    stores = workspace.checkpoints, workspace.features
    report = train_from_backbone(params.train, trees, model, scoring, params.runtime, *stores)
    write_json(workspace.metrics("train"), report["metrics"])
    write_json(workspace.plot("loss"), {"points": report["curve"]})


if __name__ == "__main__":
    run_stage(train)
