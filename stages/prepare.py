"""Reads the problems and step labels, and splits them into train, validation, test and extra."""

from prmflow.config.params import Params
from prmflow.core.files import record_writer, write_json
from prmflow.core.problem import write_problems
from prmflow.core.progress import note
from prmflow.core.tree import tree_writer
from prmflow.data.collection import collect
from prmflow.data.splits import split, summarise
from prmflow.domains.domain import get_domain
from prmflow.workspace.folder import Workspace
from prmflow.workspace.inputs import copying_sources, extending_splits
from prmflow.workspace.preflight import check_data_files

from .entry import run_stage


def prepare(workspace: Workspace, params: Params) -> None:
    check_data_files(workspace, params.prepare.data)
    with copying_sources(workspace, params.prepare.data):
        domain = get_domain(params)
        collection = collect(params.prepare, domain, domain.prompt(params.policy).splitter)
    collection.marks.report()
    with extending_splits(workspace, collection, params.prepare) as lock:
        splits = split(collection, params.prepare, lock)
    for name, problems in splits.problems.items():
        write_problems(workspace.problems(name), problems)
        with tree_writer(workspace.imported(name)) as write_tree:
            for tree in splits.labelled[name]:
                write_tree(tree)
    with record_writer(workspace.skipped, "skipped rows") as write:
        for row in collection.skipped:
            write(row)
    write_json(workspace.metrics("prepare"), summarise(collection, splits, params.prepare.data))
    if collection.skipped:
        note("prepare: {where} has {reason}. ".format(**collection.skipped[0]) + f"{workspace.skipped} lists all.")


if __name__ == "__main__":
    run_stage(prepare)
