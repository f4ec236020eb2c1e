"""Each problem's initial solutions, sampled now or logged by the user, and counts of how they turned out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from prmflow.core.completions import Policy
from prmflow.core.concurrency import BACKLOG, for_each
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.problem import LOGGED, Problem, count_logged
from prmflow.core.progress import Progress, note
from prmflow.core.steps import MAX_STEPS
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.domains.grading import timed_out
from prmflow.sampling.engines import LONGER_CONTEXT
from prmflow.sampling.sampler import Sampler

HOPELESS_AFTER_PROBLEMS = 100

SAMPLES_IN_PROGRESS = 2**16
"""Enough to keep 32 replicas busy. Each is in memory until its problem is written."""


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


async def generate_trees(
    problems: Sequence[Problem],
    samples: int | None,
    policy: Sampler,
    write: Callable[[Tree], object],
    *,
    concurrency: int,
    title: str,
    must_be_right: bool = False,
) -> SampleCounts:
    """Writes a tree of graded solutions for each problem, in order. With `samples` None, uses the logged solutions.

    With `must_be_right`, stops early if the policy is never correct.
    """
    counts, total = SampleCounts(), count_logged(problems) if samples is None else len(problems) * samples

    async def first_solutions(problem: Problem) -> Tree:
        tree = await (logged_tree(problem, policy) if samples is None else sampled_tree(problem, policy, samples))
        counts.add(tree, samples or 0, policy.params.max_tokens)
        policy.failures.require_few(of=total)
        if must_be_right and samples:
            counts.require_some_right(finished=counts.problems == len(problems))
        progress.advance(len(tree.rollouts) if samples is None else samples)
        return tree

    at_once = min(concurrency, max(SAMPLES_IN_PROGRESS // (samples or 1), 1))
    with Progress(title, total, "solutions") as progress:
        progress.advance(0, "the first batch is under way")
        await for_each(problems, first_solutions, write, at_once, backlog=2 if at_once < concurrency else BACKLOG)
    return counts


async def sampled_tree(problem: Problem, policy: Policy, samples: int) -> Tree:
    """Samples a problem's solutions. Failed requests are dropped, since they would count as wrong solutions."""
    rollouts = await policy.sample(problem, ROOT, range(samples))
    return Tree(_without_logs(problem), [each for each in rollouts if not each.is_empty])


async def logged_tree(problem: Problem, policy: Sampler) -> Tree:
    """Logged solutions cost no tokens here, and are taken to be complete."""
    split, texts = policy.prompt.steps_of, problem.extra.get(LOGGED, [])
    rollouts = [Rollout(ROOT, split(text), "finished", 0, "logged", visit) for visit, text in enumerate(texts)]
    if (longest := max((len(each.steps) for each in rollouts), default=0)) > MAX_STEPS:
        raise InputError(
            f"A logged solution to {problem.quoted} has {longest} steps, and the limit is {MAX_STEPS}. Remove "
            "it, or set policy.steps to paragraph."
        )
    return Tree(_without_logs(problem), await policy.grade(problem, rollouts))


def _without_logs(problem: Problem) -> Problem:
    return replace(problem, extra={name: value for name, value in problem.extra.items() if name != LOGGED})
