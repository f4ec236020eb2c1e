"""Labels the steps of the training trees, and of training logs, with the chosen annotator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from prmflow.annotators.annotator import get_annotator
from prmflow.annotators.budget import BudgetedJudge, LastRun
from prmflow.annotators.run import annotate_trees, count_eligible, logs_to_label, tell_judge
from prmflow.config.params import Params
from prmflow.core.files import write_json
from prmflow.core.progress import listed, note
from prmflow.core.tree import Tree, read_trees, tree_writer
from prmflow.sampling.judge import judge_identity
from prmflow.workspace.dvc.lock_file import last_trees, refill_journal
from prmflow.workspace.folder import Workspace
from prmflow.workspace.migration import carry_over_samples
from prmflow.workspace.models import open_annotation_models
from prmflow.workspace.needs import has_own_labels

from .entry import run_stage


async def annotate(workspace: Workspace, params: Params) -> None:
    annotator, concurrency, last = get_annotator(params.annotate), params.runtime.concurrency, LastRun()
    if annotator.needs_judge:
        problems = (tree.problem for tree in last_trees(workspace, workspace.labels))
        last = LastRun.of(problems, judge_identity(params.annotate.judge))

    is_needed, logs = has_own_labels(params), partial(logs_to_label, workspace.imported("train"), last.has_reply)
    if annotator.labels_logs and not is_needed and any(logs()):
        note(f"warning: {params.annotate.method} labels no log here. Set prepare.prefer_outcomes to true for that.")

    def trees() -> Iterator[Tree]:
        yield from read_trees(workspace.samples("train"))
        if annotator.labels_logs and is_needed:
            yield from logs()

    eligible = count_eligible(trees(), params.annotate, must_label=is_needed)
    async with open_annotation_models(params, workspace.journals, bool(eligible)) as (models, policy, judge):
        carry_over_samples(workspace, params, policy, workspace.labels)
        refill_journal(policy.journal, workspace, workspace.labels)
        budgeted = BudgetedJudge(judge, last) if judge and annotator.needs_judge and eligible else None
        if budgeted:
            await tell_judge(budgeted, trees(), models, params.annotate, concurrency)
            budgeted.plan(workspace.state / "judge.json")
            models = replace(models, judge=budgeted)
        with tree_writer(workspace.labels) as write:
            counts = await annotate_trees(trees(), eligible, models, params.annotate, write, concurrency, budgeted)
    counts.update(judge_tokens=judge.tokens if judge else 0, grader_timeouts=policy.timeouts.count)
    write_json(workspace.metrics("annotate"), dict(sorted(counts.items())))
    if eligible:
        note(f"annotate: {listed(counts)}.")


if __name__ == "__main__":
    run_stage(annotate)
