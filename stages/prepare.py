"""Files of problems and step labels in; train, validation, test and extra splits out."""

from dataclasses import asdict

from prmflow.config.conflicts import DataSummary
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.files import record_writer, write_json
from prmflow.core.problem import LOGGED, SPLITS, write_problems
from prmflow.core.progress import listed, note
from prmflow.core.tree import tree_writer
from prmflow.data.collection import collect
from prmflow.data.sources import problem_files
from prmflow.data.splits import Splits, split
from prmflow.domains import get_domain
from prmflow.pipeline.sources import copying_sources
from prmflow.pipeline.workspace import Workspace

from .entry import run_stage


def prepare(workspace: Workspace, params: Params) -> None:
    if len(problem_files(workspace.root / params.prepare.data)) < len(
        problem_files(workspace.home / params.prepare.data)
    ):
        raise InputError(f"DVC left untracked files out of this experiment. Run `git add {params.prepare.data}` first.")
    with copying_sources(workspace.root / params.prepare.data, workspace.sources):
        _prepare(workspace, params)


def _prepare(workspace: Workspace, params: Params) -> None:
    collection = collect(params.prepare, get_domain(params))
    splits = split(collection, params.prepare)

    for name, problems in splits.problems.items():
        write_problems(workspace.problems(name), problems)
        with tree_writer(workspace.imported(name)) as write_tree:
            for tree in splits.labelled[name]:
                write_tree(tree)
    with record_writer(workspace.skipped, "skipped rows") as write:
        for row in collection.skipped:
            write(row)
    counts = {
        "problems": {name: len(problems) for name, problems in splits.problems.items()},
        "logged_solutions": {
            name: sum(len(each.extra.get(LOGGED, [])) for each in own) for name, own in splits.problems.items()
        },
        "imported_labels": {name: sum(len(tree.labels) for tree in trees) for name, trees in splits.labelled.items()},
        "left_out": {"duplicates": collection.duplicates, **splits.left_out, "unusable_rows": len(collection.skipped)},
    }
    builtin = sum(len(splits.problems[name]) for name in SPLITS) if collection.is_builtin else 0
    write_json(
        workspace.metrics("prepare"), counts | {"builtin_problems": builtin, "for_training": asdict(_summary(splits))}
    )

    for title, figures in counts.items():
        if any(figures.values()):
            note(f"prepare: {title.replace('_', ' ')}: {listed(figures)}.")
    if builtin:
        note(f"prepare: these are prmflow's built-in problems. To use your own, put them into {params.prepare.data}.")
    if not collection.problems:
        note(
            "prepare: the data holds only step labels, so nothing is sampled, and the model is judged on held-out "
            "labels. prepare.builtin_with_labels would add built-in problems."
        )
    if collection.skipped:
        note("prepare: {where} has {reason}. ".format(**collection.skipped[0]) + f"{workspace.skipped} lists all.")


def _summary(splits: Splits) -> DataSummary:
    trees = splits.labelled["train"]
    values = [{label.value for label in siblings} for tree in trees for siblings in tree.siblings()]
    problems = {
        problem.id
        for problem in (*splits.problems["train"], *(tree.problem for tree in trees))
        if problem.worked_solution
    }
    return DataSummary(
        imported_labels=sum(len(tree.labels) for tree in trees),
        neutral_labels=sum(label.neutral for tree in trees for label in tree.labels),
        widest_pair_gap=max((max(each) - min(each) for each in values), default=0),
        worked_solutions=len(problems),
        extra_problems=len(splits.problems["extra"]),
    )


if __name__ == "__main__":
    run_stage(prepare)
