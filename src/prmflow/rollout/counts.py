"""Counting how the policy's samples turned out."""

from dataclasses import asdict, dataclass, field

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.core.tree import ROOT, Tree
from prmflow.domains.grading import timed_out
from prmflow.rollout.context import LONGER_CONTEXT

HOPELESS_AFTER_PROBLEMS = 100


@dataclass
class SampleCounts:
    problems: int = 0
    mixed_problems: int = 0
    solutions: int = 0
    right: int = 0
    cut: int = 0
    cut_by_context: int = 0
    """How many of the truncated solutions stopped short of the token limit."""
    failed_requests: int = 0
    without_answer: int = 0
    grader_timeouts: int = 0
    tokens: int = 0
    example: str = field(default="", repr=False)

    def add(self, tree: Tree, samples: int = 0, max_tokens: int = 0) -> None:
        """Counts one problem, for which `samples` solutions of up to `max_tokens` were requested."""
        self.problems += 1
        self.failed_requests += max(samples - len(tree.rollouts), 0)
        self.mixed_problems += tree.is_mixed(ROOT)
        for rollout in tree.rollouts:
            self.solutions += 1
            self.tokens += rollout.tokens
            self.right += rollout.correct is True
            self.cut += rollout.end == "cut"
            self.cut_by_context += rollout.end == "cut" and rollout.tokens < max_tokens
            self.without_answer += rollout.end == "finished" and rollout.answer is None
            self.grader_timeouts += timed_out(tree.problem, rollout)
        if tree.rollouts:
            ending = "".join(tree.rollouts[-1].path)[-200:]
            self.example = f"Where {tree.problem.answer[:100]!r} was expected, it wrote {ending!r}."

    def require_some_right(self, finished: bool) -> None:
        """Gives up early: labels need right solutions, and sampling the rest of a large split would be wasted."""
        if self.right or not (finished or self.problems >= HOPELESS_AFTER_PROBLEMS):
            return
        remedy = "Check the answer column, or use a stronger policy.model or easier problems."
        if 2 * self.cut > self.solutions:
            remedy = LONGER_CONTEXT if 2 * self.cut_by_context > self.cut else "Raise policy.max_tokens."
        elif 2 * self.without_answer > self.solutions:
            remedy = "Try the other policy.prompt, or another policy.model."
        raise InputError(f"The policy is never right, so no step can be labelled: {self} {self.example} {remedy}")

    def metrics(self) -> Record:
        counts = {name: count for name, count in asdict(self).items() if name != "example"}
        return counts | {"pass_at_1": self.right / max(self.solutions, 1)}

    def report(self, stage: str) -> None:
        if self.solutions or self.failed_requests:
            note(f"{stage}: {self}")
        if self.cut_by_context:
            note(f"warning: the model's context cut samples short of policy.max_tokens. {LONGER_CONTEXT}")
        if self.cut_by_context or self.failed_requests:
            note(f"Those are not kept, so `dvc repro --force --single-item {stage}` would ask for them again.")

    def __str__(self) -> str:
        timeouts = f", {self.grader_timeouts} timed out in the grader" if self.grader_timeouts else ""
        context = f"{self.cut_by_context} by the model's context, " if self.cut_by_context else ""
        failed = f" The server gave no sample for {self.failed_requests} more." if self.failed_requests else ""
        return (
            f"{self.right} of {self.solutions} solutions are right, {self.cut - self.cut_by_context} were cut by the "
            f"token limit, {context}{self.without_answer} state no answer{timeouts}.{failed}"
        )
