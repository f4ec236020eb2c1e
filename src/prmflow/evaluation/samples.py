"""Held-out samples with their step scores: all that reranking and the gate need."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from prmflow.domains import Domain
from prmflow.files import read_records, record_writer
from prmflow.problem import HELD_OUT_SET
from prmflow.progress import Progress
from prmflow.reward.card import Card, Chances
from prmflow.reward.protocol import BatchScorer
from prmflow.tree import Tree


@dataclass(frozen=True, slots=True)
class Sample:
    vote: int | None
    """Equivalent answers share a number. A sample with no answer uses up its place, and cannot be picked."""
    correct: bool
    tokens: int
    scores: list[float]
    """Each step's chance of being positive. Empty where there is no answer."""
    neutral: list[float] = field(default_factory=list)

    def step_scores(self, card: Card) -> list[float]:
        return card.step_scores(Chances(self.scores, self.neutral))

    def score(self, card: Card) -> float:
        return card.aggregate(self.step_scores(card))


@dataclass(frozen=True, slots=True)
class ProblemSamples:
    id: str
    samples: list[Sample]


def sets_of(split: str, trees: Iterable[Tree]) -> dict[str, list[Tree]]:
    """The trees that hold anything, under the names that their figures get: the split's, or each extra set's."""
    sets = defaultdict(list)
    for tree in trees:
        if tree.rollouts or tree.labels:
            sets[f"held_out/{tree.problem.extra[HELD_OUT_SET]}" if split == "extra" else split].append(tree)
    return sets


def collect_samples(tree: Tree, domain: Domain, model: BatchScorer | None = None) -> ProblemSamples:
    """With no `model`, the samples serve for majority votes only."""
    answered = [rollout for rollout in tree.rollouts if rollout.answer is not None]
    scored = model.chances((tree.problem.question, rollout.path) for rollout in answered) if model else []
    scores = dict(zip(answered, scored, strict=False))
    answers: list[str] = []
    samples = []
    for rollout in tree.rollouts:
        vote = None if rollout.answer is None else _vote(rollout.answer, answers, domain)
        samples.append(Sample(vote, bool(rollout.correct), rollout.tokens, *scores.get(rollout, Chances([], []))))
    return ProblemSamples(tree.problem.id, samples)


def score_trees(trees: Sequence[Tree], domain: Domain, model: BatchScorer, title: str) -> Iterator[ProblemSamples]:
    with Progress(title, len(trees), "problems") as progress:
        for tree in trees:
            yield collect_samples(tree, domain, model)
            progress.advance()


def write_samples(path: Path, problems: Iterable[ProblemSamples]) -> None:
    with record_writer(path, "scores") as write:
        for problem in problems:
            write(asdict(problem))


def read_samples(path: Path) -> list[ProblemSamples]:
    return [
        ProblemSamples(record["id"], [Sample(**sample) for sample in record["samples"]])
        for record in read_records(path, "scores")
    ]


def _vote(answer: str, known: list[str], domain: Domain) -> int:
    for number, other in enumerate(known):
        if answer == other or domain.same(other, answer):
            return number
    known.append(answer)
    return len(known) - 1
