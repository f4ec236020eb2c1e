"""From a completion's step scores to one reward for RL. Every trainer's adapter uses this rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from prmflow.core.errors import InputError
from prmflow.core.steps import context_in, own_text, without_thinking
from prmflow.data.chat.transcripts import without_results
from prmflow.domains.domain import Domain, domain_of_model
from prmflow.domains.grading import gold_answers, grade_against, stated_answer
from prmflow.domains.math.problems import MathDomain
from prmflow.model.scores import AGGREGATIONS, solution_score


class Reward(NamedTuple):
    value: float
    process: float
    correct: float
    """1 if the answer was checked and is right."""
    floored: float
    """1 if the completion was empty, overlong or unfinished."""


LOWEST = Reward(0.0, 0.0, 0.0, 1.0)


@dataclass(frozen=True)
class RewardRule:
    aggregation: str = "min"
    answer_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.aggregation not in AGGREGATIONS:
            raise InputError(f"There is no aggregation {self.aggregation!r}. Choose one of: {', '.join(AGGREGATIONS)}.")
        if not (isinstance(self.answer_weight, int | float) and 0 <= self.answer_weight <= 1):
            raise InputError(f"answer_weight is {self.answer_weight!r}. Give the answer's share, from 0 to 1.")

    @property
    def parts(self) -> tuple[str, ...]:
        """The fields of a reward that are worth logging."""
        return ("process", "correct", "floored") if self.answer_weight else ("floored",)

    def reward(
        self,
        steps: Sequence[str],
        scores: Sequence[float],
        finished: float | None,
        gold: object = None,
        domain_name: str | None = None,
    ) -> Reward:
        """`scores` are of the steps that the model read. Without a gold answer, only they count. May block."""
        golds = gold_answers(gold) if self.answer_weight else []
        # A turn's last step has lost its line break, and its last number must not run into the next turn's first.
        texts = ["\n" * bool(context_in(step)) + own_text(step) for step in steps]
        process = solution_score(scores, self.aggregation, len(texts) - len(scores), finished)
        if process is None or not (said := "".join(without_thinking(texts))).strip():
            return LOWEST
        if not golds:
            return Reward(process, process, 0.0, 0.0)
        domain = grading_domain(domain_name)
        # Otherwise one safe step, and then stopping, would earn more than an honest wrong attempt.
        if (answer := stated_answer([without_results(said)], domain)) is None:
            return LOWEST
        correct = float(bool(grade_against(gold, answer, domain)))
        return Reward((1 - self.answer_weight) * process + self.answer_weight * correct, process, correct, 0.0)


@cache
def grading_domain(name: str | None) -> Domain:
    """What checks an answer against a gold one, for a model that was trained in the domain `name`."""
    if name in (None, "math"):
        return MathDomain()
    if name == "code":
        raise InputError(
            "This model is of the domain code, whose answers only tests can check. Give it no gold answers, and run "
            "the tests with `prmflow grade --domain code`."
        )
    from prmflow.workspace.folder import Workspace, params_of  # A trainer's environment may lack what this needs.

    if not (domain := domain_of_model(str(name), params_of(Workspace.find()))):
        raise InputError(f"This model's answers are graded by {name}. Run this in a workspace that has that `domain`.")
    return domain
