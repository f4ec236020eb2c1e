"""From trees of solutions to scored samples, one tree at a time: all of them may not fit in memory."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from prmflow.core.problem import HELD_OUT_SET, Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Tree
from prmflow.domains import Domain
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.reward.protocol import BatchScorer, Solution, longer_than_context, probabilities_of_batches
from prmflow.reward.scores import StepProbabilities


def set_name(split: str, problem: Problem) -> str:
    """Under which its figures stand: the split's name, or its extra set's."""
    return f"held_out/{problem.extra[HELD_OUT_SET]}" if split == "extra" else split


def sets_of(split: str, trees: Iterable[Tree]) -> dict[str, list[Tree]]:
    """The trees that hold anything, by their set's name."""
    sets = defaultdict(list)
    for tree in trees:
        if tree.rollouts or tree.labels:
            sets[set_name(split, tree.problem)].append(tree)
    return sets


def collect_samples(tree: Tree, domain: Domain, model: BatchScorer | None = None) -> ProblemSamples:
    """With no `model`, the samples serve for majority votes only."""
    return _samples(tree, domain, model.probabilities(_answered(tree)) if model else None)


def score_trees(
    trees: Iterable[Tree], total: int, domain: Domain, model: BatchScorer, title: str
) -> Iterator[tuple[Problem, ProblemSamples]]:
    """Of each tree that holds a solution. `total` is for showing progress."""
    sampled, past_context = (tree for tree in trees if tree.rollouts), 0
    if (first := next(sampled, None)) is None:
        return
    under_way = deque[Tree]()

    def batches() -> Iterator[list[Solution]]:
        for tree in chain([first], sampled):
            under_way.append(tree)
            yield _answered(tree)

    with Progress(title, total, "problems") as progress:
        for probabilities in probabilities_of_batches(model, batches()):
            tree = under_way.popleft()
            yield tree.problem, (samples := _samples(tree, domain, probabilities))
            past_context += samples.past_context
            progress.advance()
    if past_context:
        note(f"warning: {title}: {longer_than_context(past_context)} Steps past it score 0.")


def _answered(tree: Tree) -> list[Solution]:
    return [(tree.problem.question, rollout.path) for rollout in tree.rollouts if rollout.answer is not None]


def _samples(tree: Tree, domain: Domain, probabilities: list[StepProbabilities] | None) -> ProblemSamples:
    votes = _votes((rollout.answer for rollout in tree.rollouts if rollout.answer is not None), domain)
    scored, samples, past_context = iter(probabilities or []), [], 0
    for rollout in tree.rollouts:
        vote, own = None if rollout.answer is None else votes[rollout.answer], StepProbabilities([], [])
        if vote is not None and probabilities is not None:
            own = next(scored)
            past_context += len(own.positive) < len(rollout.path)
            # The model cannot vouch for what it has not read.
            own = own.padded(len(rollout.path), 0.0)
        samples.append(Sample(vote, bool(rollout.correct), rollout.tokens, *own))
    return ProblemSamples(tree.problem.id, samples, past_context, tree.problem.family)


def _votes(answers: Iterable[str], domain: Domain) -> dict[str, int]:
    """Each spelling is compared once, however many samples have it."""
    firsts, votes = list[str](), {}
    for answer in dict.fromkeys(answers):
        votes[answer] = next((vote for vote, other in enumerate(firsts) if domain.same(other, answer)), len(firsts))
        if votes[answer] == len(firsts):
            firsts.append(answer)
    return votes
