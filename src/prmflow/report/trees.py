"""An annotation tree, cut down to what a page can show."""

from dataclasses import dataclass, field

from prmflow.core.tree import ADAPTIVE, OUTCOME, ROOT, TEACHER_OUTCOME, Label, Node, Tally, Tree

MAX_NODES, MAX_DEPTH = 300, 60


@dataclass
class Branch:
    text: str
    tally: Tally
    label: Label | None = None
    is_first_error: bool = False
    is_open: bool = False
    """It lies on the way to a first error."""
    children: list["Branch"] = field(default_factory=list)
    left_out: int = 0
    """The steps below it that are not shown."""

    @property
    def is_tally(self) -> bool:
        """Whether its label is the share of right rollouts, which the page shows anyway."""
        return self.label is not None and _is_share(self.label)


def _is_share(label: Label) -> bool:
    return label.visits > 0 and label.source != ADAPTIVE


def first_errors(tree: Tree) -> list[Node]:
    """The wrong steps that follow a sound one. Where a single rollout passed, the error may lie further on."""
    values = {label.node: label.value for label in tree.labels}
    parents = {label.node[:-1] for label in tree.labels}
    is_logged = bool(tree.logs)  # A log's labels go on after an error, and may have gaps.
    return [
        label.node
        for label in tree.labels
        if label.value == 0
        and label.source not in (TEACHER_OUTCOME, OUTCOME)
        and values.get(label.node[:-1]) != 0
        and not (is_logged and any(values.get(label.node[:depth]) == 0 for depth in range(len(label.node))))
        and (not _is_share(label) or label.visits > 1 or label.node not in parents)
    ]


def pruned(tree: Tree) -> Branch:
    labels, errors = {label.node: label for label in tree.labels}, first_errors(tree)
    paths = [*errors, *labels, *(rollout.path for rollout in tree.rollouts)]
    on_the_way = {error[:depth] for error in errors for depth in range(len(error))}
    branches = {ROOT: Branch(tree.problem.question, tree.tally(ROOT), is_open=True)}
    nearest_shown = dict(branches)
    for node in dict.fromkeys(path[: depth + 1] for path in paths for depth in range(len(path))):
        parent = nearest_shown[node] = nearest_shown[node[:-1]]
        if len(branches) >= MAX_NODES or len(node) > MAX_DEPTH:
            parent.left_out += 1
            continue
        branch = Branch(node[-1], tree.tally(node), labels.get(node), node in errors, node in on_the_way)
        parent.children.append(branch)
        branches[node] = nearest_shown[node] = branch
    return branches[ROOT]
