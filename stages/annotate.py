"""Labels the steps of the training trees with the chosen annotator."""

from prmflow.annotators.run import annotate_trees, count_eligible
from prmflow.config.params import Params
from prmflow.core.files import write_json
from prmflow.core.progress import listed, note
from prmflow.core.tree import read_trees, tree_writer
from prmflow.pipeline.dvc.refill import refill_journal
from prmflow.pipeline.models import open_annotation_models
from prmflow.pipeline.needs import has_own_labels
from prmflow.pipeline.workspace import Workspace

from .entry import run_stage


async def annotate(workspace: Workspace, params: Params) -> None:
    samples, concurrency = workspace.samples("train"), params.runtime.concurrency
    eligible = count_eligible(read_trees(samples), params.annotate, must_label=has_own_labels(params))
    async with open_annotation_models(params, workspace.journals, bool(eligible)) as (models, policy, judge):
        refill_journal(policy.journal, workspace, workspace.labels)
        with tree_writer(workspace.labels) as write:
            counts = await annotate_trees(read_trees(samples), eligible, models, params.annotate, write, concurrency)
    counts.update(judge_tokens=judge.tokens if judge else 0, grader_timeouts=policy.timeouts.count)
    write_json(workspace.metrics("annotate"), dict(sorted(counts.items())))
    if eligible:
        note(f"annotate: {listed(counts)}.")


if __name__ == "__main__":
    run_stage(annotate)
