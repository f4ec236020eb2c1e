"""Whether the held-out rows have the columns that results are to be sliced by."""

from collections.abc import Iterator, Sequence

from prmflow.config.params import Params
from prmflow.core.problem import Problem, read_problems
from prmflow.core.tree import read_trees
from prmflow.evaluation.slices import cells, column_names
from prmflow.pipeline.workspace import Workspace


def missing_slices(workspace: Workspace, params: Params) -> Iterator[str]:
    """A reason for each parameter that names a column which no row has."""
    yield from _missing(workspace, "evaluate.slices", params.evaluate.slices, ("validation", "test", "extra"))
    if not params.registry.guards.labels:  # That file has columns of its own, and the gate checks them.
        yield from _missing(workspace, "registry.guards.slices", params.registry.guards.slices, ("validation",))


def _missing(workspace: Workspace, parameter: str, names: Sequence[str], splits: Sequence[str]) -> Iterator[str]:
    if not (wanted := set(column_names(names))):
        return
    found = set[str]()
    for problem in _rows(workspace, splits):
        found.update(cells(problem.extra))
        if wanted <= found:
            return
    rows = "held-out" if len(splits) > 1 else splits[0]
    there_are = f"The columns there are {', '.join(sorted(found)):.300}" if found else "They have no other columns"
    yield (
        f"{parameter} names {', '.join(map(repr, sorted(wanted - found)))}, which no {rows} row has as a column of "
        f"short, single values. {there_are}. Add it to the data, or change {parameter}."
    )


def _rows(workspace: Workspace, splits: Sequence[str]) -> Iterator[Problem]:
    for split in splits:
        yield from read_problems(workspace.problems(split))
        yield from (tree.problem for tree in read_trees(workspace.imported(split)))
