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
    search, first_errors = _Search(annotation, params), []
    for _ in range(params.omegaprm.max_searches):
        if (rollout := search.select()) is None:
            break
        if error := await search.bisect(rollout):
            first_errors.append(error)
    return first_errors


def priority(value: float, tokens: int, selections: int, all_selections: int) -> float:
    """Q + U: short wrong rollouts from states that are mostly right come first, and rarely chosen states next."""
    q: float = ALPHA ** (1 - value) * BETA ** (tokens / LENGTH_SCALE)
    return q + C_PUCT * math.sqrt(all_selections) / (1 + selections)


class _Search:
    def __init__(self, annotation: Annotation, params: AnnotateParams) -> None:
        self._annotation, self._tree, self._params = annotation, annotation.tree, params
        self._selections: Counter[Node] = Counter()
        # Solutions that were not chosen for labelling count toward values, and are never searched.
        self._closed = {each.path for each in self._tree.rollouts} - {each.path for each in annotation.solutions}

    def select(self) -> Rollout | None:
        """Takes the best of the pool: wrong rollouts, not yet searched, from states that are sometimes right."""
        pool = [
            rollout
            for rollout in self._tree.rollouts
            if rollout.correct is False
            and rollout.steps
            and self._tree.is_mixed(rollout.start)
            and rollout.path not in self._closed
        ]
        chosen = max(pool, key=self._priority, default=None)
        if chosen is not None:
            self._closed.add(chosen.path)
            self._selections[chosen.start] += 1
        return chosen

    async def bisect(self, rollout: Rollout) -> Node | None:
        """Binary search for the first error, in at most ceil(log2(steps)) probes. None if a probe was undecided."""
        path = rollout.path
        correct, wrong = len(rollout.start), len(path)
        while wrong - correct > 1:
            middle = (correct + wrong) // 2
            recovers = await self._probe(path[:middle])
            if recovers is None:
                return None
            correct, wrong = (middle, wrong) if recovers else (correct, middle)
        return path[:wrong]

    async def _probe(self, node: Node) -> bool | None:
        """Whether any rollout through `node` is correct. Those already in the tree count toward the k it needs."""
        # The rollout under search is not one of the k: it was chosen for being wrong.
        missing = self._params.rollouts_per_probe - (self._tree.tally(node).visits - 1)
        if missing > self._annotation.budget:
            return True if self._tree.tally(node).wins else None
        await self._annotation.roll_out(node, missing)
        tally = self._tree.tally(node)
        return tally.wins > 0 if tally.visits > 1 else None

    def _priority(self, rollout: Rollout) -> float:
        value, selections = self._tree.tally(rollout.start).value, self._selections[rollout.start]
        return priority(value, rollout.tokens, selections, self._selections.total())


OMEGAPRM = Annotator(omegaprm, needs_rollouts=True, needs_mixed_samples=True, gives_pairs=True)
