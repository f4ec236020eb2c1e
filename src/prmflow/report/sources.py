"""Where the training labels come from, and on which steps their sources conflict."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from prmflow.config.training import Train
from prmflow.core.problem import SOURCE, Problem
from prmflow.core.tree import REVIEW, Tree, parse_tree, step_id
from prmflow.evaluation.scoring import rating_of
from prmflow.training.objective import label_weight

SOURCE_FIELD = re.compile(rb'"source": ?"(.*?)"')


@dataclass
class Conflicts:
    replaced: Counter[str] = field(default_factory=Counter)
    """The labels that reviews replaced, by their source."""
    opposed: Counter[str] = field(default_factory=Counter)
    """Those of them that called a step wrong where the review did not, or the reverse."""
    shared: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The steps with no review that two sources both label."""
    disputed: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Those of them that one calls wrong and the other does not."""


def count_sources(tree: Tree, params: Train, counts: Counter[tuple[str, float]]) -> None:
    """By source and weight. A weight that the data's `source` column sets has a row of its own."""
    own = Counter(label.source for label in tree.labels)
    for source, label in {label.source: label for label in tree.labels}.items():
        weight = label_weight(tree, label, params)
        name = source if weight == params.weight_of(source) else f"{tree.problem.extra.get(SOURCE)} ({source})"
        counts[name, weight] += own[source]


def count_conflicts(files: Sequence[Path]) -> Conflicts:
    conflicts = Conflicts()
    for trees in _problems_of_several_sources(files):
        steps = defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list))
        for tree in trees:
            for label in tree.labels:
                steps[step_id(tree.problem, label.node)][label.source].append(rating_of(label) < 0)
        for is_wrong in steps.values():
            if review := is_wrong.pop(REVIEW, None):
                for source, own in is_wrong.items():
                    conflicts.replaced[source] += len(own)
                    conflicts.opposed[source] += own.count(not review[-1])
                continue
            for first, second in combinations(sorted(is_wrong), 2):
                conflicts.shared[first, second] += 1
                conflicts.disputed[first, second] += len({*is_wrong[first], *is_wrong[second]}) > 1
    return conflicts


def _problems_of_several_sources(files: Sequence[Path]) -> Iterator[list[Tree]]:
    """One problem's trees at a time, from all files. Of the others, only the places of their lines are in memory."""
    places, sources = defaultdict(list), defaultdict[str, set[bytes]](set)
    with ExitStack() as stack:
        for file in (stack.enter_context(path.open("rb")) for path in files):
            offset = len(file.readline())  # The first line gives the format.
            for line in file:
                if found := set(SOURCE_FIELD.findall(line)):
                    problem, _ = json.JSONDecoder().raw_decode(line.decode(), line.index(b"{", 1))
                    places[key := Problem(**problem).id].append((file, offset))
                    sources[key] |= found
                offset += len(line)
        for key in (key for key, own in sources.items() if len(own) > 1):
            trees = []
            for file, offset in places[key]:
                file.seek(offset)
                trees.append(parse_tree(file.readline()))
            yield trees
