"""The output of OpenR's OmegaPRM: a tree of texts, or a list of prefixes that each begin with the question."""

from collections.abc import Iterator

from pydantic import BaseModel

from prmflow.config.section import Share
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Node, Tree
from prmflow.data.rows import UnusableRowError


class Branch(BaseModel):
    text: str
    mc_value: Share | None = None
    children: list["Branch"] = []


class Prefix(BaseModel):
    solution_prefix: str
    mc_value: Share | None = None


class Row(BaseModel):
    question: str
    final_answer: str | float | None = None
    reasoning_steps: Branch | list[Prefix]


def read(fields: Record) -> Tree:
    """Reads one record. A node of several paragraphs stays one step, since only its end has a value."""
    row = Row.model_validate(fields)
    steps = row.reasoning_steps
    values = _from_tree(steps, ROOT) if isinstance(steps, Branch) else _from_prefixes(row.question, steps)
    labels = [Label(node, value, 0, "openr") for node, value in values if value is not None]
    answer = "" if row.final_answer is None else str(row.final_answer)
    return Tree(Problem(row.question.strip(), answer), labels=dict.fromkeys(labels))


def _from_tree(branch: Branch, node: Node) -> Iterator[tuple[Node, float | None]]:
    for child in branch.children:
        below = (*node, child.text) if child.text.strip() else node
        if below != node:
            yield below, child.mc_value
        yield from _from_tree(child, below)


def _from_prefixes(question: str, prefixes: list[Prefix]) -> Iterator[tuple[Node, float | None]]:
    if not all(each.solution_prefix.startswith(question) for each in prefixes):
        raise UnusableRowError("a prefix that does not begin with its question")
    nodes = {"": ROOT}
    for prefix in sorted(prefixes, key=lambda each: len(each.solution_prefix.rstrip())):
        if text := prefix.solution_prefix[len(question) :].strip():
            # A parent ends where a step can: "x = 1" is not the parent of "x = 12".
            parents = [known for known in nodes if text.startswith(known) and text[len(known) :][:1].isspace()]
            parent = max(parents, key=len, default="")
            nodes.setdefault(text, (*nodes[parent], text[len(parent) :].strip()))
            yield nodes[text], prefix.mc_value
