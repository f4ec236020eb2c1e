"""Whether a model has taken in the corrections that it was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prmflow.core.tree import LOG, REVIEW, Label, Node, Tree, step_id
from prmflow.data.labels.solutions import whole_solution
from prmflow.evaluation.figures import CorrectionFigures
from prmflow.evaluation.scoring import ScoredSolution
from prmflow.evaluation.step_metrics import scored_steps, unread_steps
from prmflow.reward.scores import ScoringConfig


def reviewed_logs(trees: Iterable[Tree]) -> Iterator[Tree]:
    """Each reviewed step once, in logs that have no other label and that end at a reviewed step."""
    seen = set[str]()
    for tree in trees:
        paths = defaultdict[Node, list[Label]](list)
        for label in sorted(_reviews(tree), key=lambda label: -len(label.node)):
            if (step := step_id(tree.problem, node := label.node)) not in seen:
                seen.add(step)
                paths[next((path for path in paths if path[: len(node)] == node), node)].append(label)
        yield from (Tree(tree.problem, [whole_solution(path, LOG)], labels) for path, labels in paths.items())


def measure_corrections(
    reviewed: Sequence[ScoredSolution], held_out: Iterable[Tree], scoring: ScoringConfig
) -> CorrectionFigures | None:
    """`reviewed` has the scores of `reviewed_logs`. A neutral step is not wrong. None if nothing was reviewed."""
    steps, unread = scored_steps(reviewed, scoring), len(unread_steps(reviewed))
    figures = CorrectionFigures(
        reviewed=len(steps) + unread,
        agreed=sum((step.score >= scoring.threshold) == (step.rating >= 0) for step in steps),
        past_context=unread,
        held_out=len({step_id(tree.problem, label.node) for tree in held_out for label in _reviews(tree)}),
    )
    return figures if figures.reviewed or figures.held_out else None


def _reviews(tree: Tree) -> list[Label]:
    return [label for label in tree.labels if label.source == REVIEW]
