"""The tree of steps: everything that was sampled and labelled for one problem, and the files that hold trees."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

from prmflow.core.files import Record, digest, parse_record, read_lines, record_writer
from prmflow.core.problem import SOURCE, Problem
from prmflow.core.steps import without_mark

Node = tuple[str, ...]
"""The steps from the question down to a node. Each keeps its separator, so joining them gives the sampled text."""

ROOT: Node = ()

End = Literal["finished", "cut", "step"]
"""Why sampling ended: the solution was complete, the token limit came first, or only one step was asked for."""

TEACHER_OUTCOME = "teacher_outcome"
"""The source of a label that judges a whole solution, and does not say which step is wrong."""

MUTATION = "mutation"
"""The source of the labels of a right solution and of the errors that were planted in it."""

ADAPTIVE = "adaptive"
"""The source of a label that is a posterior estimate, and not the fraction of rollouts that were correct."""

LOG = "log"
"""The policy of a rollout that a team logged, and the source of the step labels that came with it."""

OUTCOME = "outcome"
"""The source of the labels that a log's pass or fail gives its steps. Any other label of a step replaces it."""

REVIEW = "review"
"""The source of a label that a person gave in review. It replaces all other labels of its step."""

DECOY = "decoy"
"""The source of the labels of replies that training makes up to game a reward. They are never stored."""

ROLLOUT_FIELDS = ("end", "tokens", "policy", "visit", "answer", "correct", "one_step")
LABEL_FIELDS = ("value", "visits", "source", "neutral")


class Link:
    """A node as its last step and its parent, which is None for the root.

    Links share prefixes, so the nodes of a path of n steps take O(n) memory and not O(n^2).
    """

    __slots__ = ("parent", "step")

    def __init__(self, parent: "Link | None", step: str) -> None:
        self.parent, self.step = parent, step

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying and pickling would otherwise recurse once for each step."""
        return tuple, (node_of(self),)


def node_of(link: Link | None) -> Node:
    steps = []
    while link is not None:
        steps.append(link.step)
        link = link.parent
    return tuple(reversed(steps))


class NodeField:
    """A dataclass field that stores a node or a link, and always returns a node."""

    def __get__(self, holder: Any, owner: type | None = None) -> Node:
        held = holder.held_node
        return node_of(held) if isinstance(held, Link) else held

    def __set__(self, holder: Any, node: Node | Link) -> None:
        object.__setattr__(holder, "held_node", node)


class Trie:
    """Numbers nodes in the order that they are added. The root is 0."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, str], int] = {}
        """Each node's number, keyed by its parent's number and its step."""
        self._linked: dict[Link, int] = {}

    def walk(self, path: Iterable[str]) -> Iterator[int]:
        """Adds `path`, and yields the number of the root and of each node below it."""
        yield (number := 0)
        for step in path:
            yield (number := self._child(number, step))

    def add(self, node: Node | Link) -> int:
        if not isinstance(node, Link):
            *_, number = self.walk(node)
            return number
        new: list[Link] = []
        link: Link | None = node
        while link is not None and link not in self._linked:
            new.append(link)
            link = link.parent
        number = 0 if link is None else self._linked[link]
        for each in reversed(new):
            number = self._linked[each] = self._child(number, each.step)
        return number

    def find(self, node: Node) -> int | None:
        number = 0
        for step in node:
            if not (number := self.numbers.get((number, step), 0)):
                return None
        return number

    def _child(self, parent: int, step: str) -> int:
        return self.numbers.setdefault((parent, step), len(self.numbers) + 1)


class StoredNodes:
    """Looks up nodes by number in a stored tree, which has a (parent's number, step) entry for each but the root.

    Most entries follow their parent's, so a node is a few slices of the steps, and needs no walk up through each.
    """

    def __init__(self, entries: Sequence[tuple[int, str]]) -> None:
        self._entries, self._steps = entries, tuple([step for _, step in entries])
        self._run_starts = [index for index, (parent, _) in enumerate(entries) if parent != index or not index]

    def __getitem__(self, number: int) -> Node:
        node, limit = ROOT, len(self._steps)
        while number:
            if not 0 < number <= limit:
                raise IndexError(f"There is no node {number} before its child.")
            start = limit = self._run_starts[bisect_left(self._run_starts, number) - 1]
            node, number = self._steps[start:number] + node, self._entries[start][0]
        return node


def linked(entries: Iterable[tuple[int, str]]) -> list[Link | None]:
    """The link of each node by number, given a (parent's number, step) entry for each but the root."""
    links: list[Link | None] = [None]
    for parent, step in entries:
        links.append(Link(links[parent], step))
    return links


@dataclass(frozen=True, slots=True)
class Rollout:
    start: Node
    steps: tuple[str, ...]
    end: End
    tokens: int
    policy: str
    visit: int
    """Its index among the samples from `start`, which sets its seed."""
    answer: str | None = None
    correct: bool | None = None
    """None if unknown: the rollout is not finished, the problem has no gold answer, or the grader timed out."""
    one_step: bool = False
    """Whether a single step was asked for. Such draws have visits and seeds of their own."""

    @property
    def path(self) -> Node:
        return self.start + self.steps

    @property
    def is_log(self) -> bool:
        return self.policy == LOG and not self.tokens

    @property
    def is_empty(self) -> bool:
        """Whether the policy wrote nothing, because its request failed or its prefix filled the context."""
        return self.end == "cut" and not self.tokens


@dataclass(frozen=True)
class Label:
    node: Node
    value: float
    """The step's quality, from 0 (wrong) to 1 (correct)."""
    visits: int
    """The number of rollouts behind the value, or 0 for a label that does not come from rollouts."""
    source: str
    neutral: bool = False
    """The step is valid and makes no progress. Its value is 1."""
    held_node: ClassVar[Node | Link]

    @property
    def is_outcome(self) -> bool:
        """Whether it only says how one solution ended, and so does not locate an error."""
        return self.visits == 1 and self.source != ADAPTIVE


# Lets a deep tree's labels share prefixes. In the class body, dataclass would take it for a default value.
Label.node = NodeField()  # type: ignore[assignment]


def step_id(problem: Problem, node: Node) -> str:
    """Names a step across files and runs, whatever white space a file keeps around each step."""
    return digest(problem.question_id, [without_mark(step).strip() for step in node])


def nodes_on(path: Node) -> list[Node]:
    """The nodes from the first step of `path` down to its last."""
    return [path[:depth] for depth in range(1, len(path) + 1)]


def labels_up_to(path: Node, first_error: int, source: str) -> list[Label]:
    """The labels of a solution whose first error is known, or -1. The steps after an error get none."""
    nodes = nodes_on(path[: first_error + 1] if first_error >= 0 else path)
    return [Label(node, float(index != first_error), 0, source) for index, node in enumerate(nodes)]


@dataclass(slots=True)
class Tally:
    wins: int = 0
    visits: int = 0

    @property
    def value(self) -> float:
        return self.wins / self.visits


class Tree:
    def __init__(self, problem: Problem, rollouts: Iterable[Rollout] = (), labels: Iterable[Label] = ()) -> None:
        self.problem = problem
        self.rollouts: list[Rollout] = []
        self.labels = list(labels)
        self._trie, self._counted = Trie(), 0
        self._tallies: dict[int, Tally] = defaultdict(Tally)
        self.add(rollouts)

    @property
    def source(self) -> str:
        """Where the labels come from: prmflow's sampling, else the data's `source` column, else the labels' format."""
        if self.rollouts and self.rollouts[0].tokens:
            return "sampling"
        own = LOG if self.logs else self.labels[0].source if self.labels else ""
        return str(self.problem.extra.get(SOURCE) or own)

    @property
    def logs(self) -> list[Rollout]:
        """The solutions that a team logged. Their outcome is `correct`, and any of their steps may lack a label."""
        return [rollout for rollout in self.rollouts if rollout.is_log]

    def add(self, rollouts: Iterable[Rollout]) -> None:
        self.rollouts += rollouts

    def tally(self, node: Node) -> Tally:
        self._count()
        number = self._trie.find(node)
        return Tally() if number is None else self._tallies.get(number) or Tally()

    def _count(self) -> None:
        """Counts each new rollout at its start and below, never above.

        Probes are aimed at wrong solutions, so counting them at their ancestors would bias those down.
        """
        for rollout in self.rollouts[self._counted :]:
            if rollout.correct is None:
                continue
            # A single-step sample has an outcome only if it is final, so it is a biased sample of its start.
            for number in islice(self._trie.walk(rollout.path), len(rollout.start) + rollout.one_step, None):
                tally = self._tallies[number]
                tally.visits += 1
                tally.wins += rollout.correct
        self._counted = len(self.rollouts)

    def is_mixed(self, node: Node) -> bool:
        tally = self.tally(node)
        return 0 < tally.wins < tally.visits

    def started_at(self, node: Node) -> list[Rollout]:
        """The full rollouts from `node`, without single-step samples."""
        return [rollout for rollout in self.rollouts if rollout.start == node and not rollout.one_step]

    def siblings(self) -> list[list[Label]]:
        """The labels, grouped by the prefix that their steps follow."""
        groups = defaultdict(list)
        for label in self.labels:
            groups[label.node[:-1]].append(label)
        return list(groups.values())

    def rollout_labels(self) -> list[Label]:
        """Monte Carlo labels: for each step, the fraction of rollouts through it that are correct."""
        self._count()
        links = linked(self._trie.numbers)
        return [
            Label(cast(Node, link), tally.value, tally.visits, "rollouts")
            for number, tally in self._tallies.items()
            if (link := links[number])
        ]

    def to_record(self) -> Record:
        """Stores each step once, as `[parent, text]`. Node 0 is the root, and node n is entry n - 1."""
        trie = Trie()
        rollouts = [
            {"start": trie.add(rollout.start), "leaf": trie.add(rollout.path)}
            | {name: getattr(rollout, name) for name in ROLLOUT_FIELDS}
            for rollout in self.rollouts
        ]
        labels = [
            {"node": trie.add(label.held_node)} | {name: getattr(label, name) for name in LABEL_FIELDS}
            for label in self.labels
        ]
        nodes = [list(entry) for entry in trie.numbers]
        # The problem comes first, for `read_trees_of`.
        return {"problem": asdict(self.problem), "nodes": nodes, "rollouts": rollouts, "labels": labels}

    @classmethod
    def from_record(cls, record: Record) -> "Tree":
        nodes, rollouts = StoredNodes(record["nodes"]), []
        for fields in map(dict, record["rollouts"]):
            start, leaf = nodes[fields.pop("start")], nodes[fields.pop("leaf")]
            rollouts.append(Rollout(start, leaf[len(start) :], **fields))
        links = linked(record["nodes"]) if record["labels"] else []
        labels = [Label(**fields | {"node": links[fields["node"]] or ROOT}) for fields in record["labels"]]
        return cls(Problem(**record["problem"]), rollouts, labels)


@contextmanager
def tree_writer(path: Path) -> Iterator[Callable[[Tree], object]]:
    with record_writer(path, "trees") as write:
        yield lambda tree: write(tree.to_record())


def read_trees(path: Path) -> Iterator[Tree]:
    return read_lines(path, "trees", parse_tree)


def parse_tree(line: str | bytes) -> Tree:
    return Tree.from_record(parse_record(line))


def read_trees_of(path: Path, ids: Container[str]) -> Iterator[Tree]:
    """Reads the trees of the given problems. Others are skipped after parsing only the problem, which is first."""

    def parse(line: str) -> Tree | None:
        problem, _ = json.JSONDecoder().raw_decode(line, line.index("{", 1))
        return parse_tree(line) if Problem(**problem).id in ids else None

    return filter(None, read_lines(path, "trees", parse))
