"""Nodes of a tree of steps, held so that a path of n steps costs n, and not n prefixes of up to n steps."""

from collections.abc import Iterable, Iterator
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
    """A dataclass's field that takes a node or a link, and always gives a node."""

    def __get__(self, holder: Any, owner: type | None = None) -> Node:
        held = holder.held_node
        return node_of(held) if isinstance(held, Link) else held

    def __set__(self, holder: Any, node: Node | Link) -> None:
        object.__setattr__(holder, "held_node", node)


class Trie:
    """Numbers nodes in the order that they are added. The root is 0."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, str], int] = {}
        """By the parent's number and the step."""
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


def linked(entries: Iterable[tuple[int, str]]) -> list[Link | None]:
    """Each numbered node, from a parent's number and a step for each but the root."""
    links: list[Link | None] = [None]
    for parent, step in entries:
        links.append(Link(links[parent], step))
    return links
