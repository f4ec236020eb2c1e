"""OmegaPRM (Luo et al., 2024): binary searches for first errors, on wrong rollouts chosen by Q + U."""

import math
from collections import Counter

from prmflow.annotators.annotator import Annotation, Annotator
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.tree import Label, Node, Rollout

# The paper's values.
ALPHA, BETA, LENGTH_SCALE, C_PUCT = 0.5, 0.9, 500, 0.125


async def omegaprm(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    annotation.counts["first_errors"] += len(await find_first_errors(annotation, params))
    return annotation.tree.rollout_labels()


async def find_first_errors(annotation: Annotation, params: AnnotateParams) -> list[Node]:
    """For each finished search, the path down to its first wrong step."""
    tree, selections, first_errors = annotation.tree, Counter[Node](), []
    # Solutions that were not chosen for labelling count toward values, and are never searched.
    closed = {each.path for each in tree.rollouts} - {each.path for each in annotation.solutions}

    def merit(rollout: Rollout) -> float:
        return priority(tree.tally(rollout.start).value, rollout.tokens, selections[rollout.start], selections.total())

    for _ in range(params.omegaprm.max_searches):
        # The pool holds the wrong rollouts, not yet searched, from states that are sometimes right.
        wrong = (each for each in tree.rollouts if each.correct is False and each.steps)
        pool = [each for each in wrong if tree.is_mixed(each.start) and each.path not in closed]
        if not pool:
            break
        chosen = max(pool, key=merit)
        closed.add(chosen.path)
        selections[chosen.start] += 1
        if error := await _bisect(annotation, chosen, params.rollouts_per_probe):
            first_errors.append(error)
    return first_errors


def priority(value: float, tokens: int, selections: int, all_selections: int) -> float:
    """Q + U: short wrong rollouts from states that are mostly right come first, and rarely chosen states next."""
    q: float = ALPHA ** (1 - value) * BETA ** (tokens / LENGTH_SCALE)
    return q + C_PUCT * math.sqrt(all_selections) / (1 + selections)


async def _bisect(annotation: Annotation, rollout: Rollout, k: int) -> Node | None:
    """Binary search for the first error, in at most ceil(log2(steps)) probes. None if a probe was undecided."""
    path = rollout.path
    correct, wrong = len(rollout.start), len(path)
    while wrong - correct > 1:
        middle = (correct + wrong) // 2
        recovers = await _probe(annotation, path[:middle], k)
        if recovers is None:
            return None
        correct, wrong = (middle, wrong) if recovers else (correct, middle)
    return path[:wrong]


async def _probe(annotation: Annotation, node: Node, k: int) -> bool | None:
    """Whether any rollout through `node` is correct. Those already in the tree count toward the `k` it needs."""
    known = annotation.tree.tally(node)
    # The rollout under search is not one of the k: it was chosen for being wrong.
    missing = k - (known.visits - 1)
    if missing > annotation.budget:
        return True if known.wins else None
    await annotation.roll_out(node, missing)
    tally = annotation.tree.tally(node)
    return tally.wins > 0 if tally.visits > 1 else None


OMEGAPRM = Annotator(omegaprm, needs_rollouts=True, needs_mixed_samples=True, gives_pairs=True)
