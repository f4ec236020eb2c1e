"""What the design asks of the source as a whole. `make lint` checks the order of the packages."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import prmflow


def test_no_import_runs_in_a_circle():
    """Not inside a function or under TYPE_CHECKING either."""
    graph = grimp.build_graph("prmflow", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_share_a_name():
    modules = (ast.parse(file.read_bytes()) for file in Path(prmflow.__file__).parent.rglob("*.py"))
    names = Counter(each.name for module in modules for each in module.body if isinstance(each, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
