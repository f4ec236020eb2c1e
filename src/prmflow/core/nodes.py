"""Nodes of a tree of steps. They share prefixes, so a path of n steps takes O(n) memory and not O(n^2)."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Node = tuple[str, ...]
"""The steps from the question down to a node. Each keeps its separator, so joining them gives the sampled text."""

ROOT: Node = ()


class Link:
    """A node as its last step and its parent, which is None for the root."""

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
