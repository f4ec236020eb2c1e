"""Sampling a policy through an engine and its journal, and the graded first solutions of a split's problems."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

from prmflow.config.data_stages import PolicyParams
from prmflow.config.params import RuntimeParams
from prmflow.config.plugins import DOMAINS
from prmflow.core.completions import ContextError, Engine, Policy
from prmflow.core.concurrency import BACKLOG, for_each
from prmflow.core.errors import InputError
from prmflow.core.files import Record, digest
from prmflow.core.problem import LOGGED, Problem, count_logged
from prmflow.core.progress import Progress, note
from prmflow.core.steps import MAX_STEPS
from prmflow.core.tree import ROOT, Node, Rollout, Tree
from prmflow.domains.domain import Domain, graded, prompt_digest
from prmflow.domains.grading import GraderTimeouts, timed_out
from prmflow.hardware.layout import VllmLayout
from prmflow.sampling.engines import (
    LONGER_CONTEXT,
    FailedRequests,
    LazyEngine,
    WithinContext,
    does_not_fit,
    start_engine,
)
from prmflow.sampling.journal import Draw, Journal

SAMPLING_VERSION = 1
"""Raise it when the same settings would sample differently, as after a change to a built-in domain's prompt."""
UNSTATED: dict[str, object] = {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "revision": "main",
    "prompt": "few_shot",
    "instruction": None,
    "chat_template_kwargs": {},
    "steps": "line",
    "step_pattern": r"(?m)^[^\w\n]*Step \d+",
    "thinking": "scored",
    "temperature": 0.7,
    "top_p": 1.0,
    "max_tokens": 128,
    "seed": 0,
    "thought_prompt": "Each Thought says in words what to find next.",
    "expression_prompt": "Each Math line carries out the Thought before it.",
    "expression_temperature": 0.7,
}
"""The value that each setting has where an identity leaves it out. These are part of the stored format, and stay when
a default changes. A new setting is added here with the value that samples as before it existed."""
SAMPLES_PER_REQUEST = 64
"""Limits the loss in a crash, since a request's samples are stored only when the last of them ends."""

HOPELESS_AFTER_PROBLEMS = 100

SAMPLES_IN_PROGRESS = 2**16
"""Enough to keep 32 replicas busy. Each is in memory until its problem is written."""


class Sampler:
    def __init__(
        self,
        params: PolicyParams,
        domain: Domain,
        engine: Engine,
        journals: Path | None = None,
        max_timeouts: float = 0.05,
    ) -> None:
        """With no folder of `journals`, nothing is stored."""
        self.params, self.domain, self.engine, self.prompt = params, domain, engine, domain.prompt(params)
        self._journals, self.journal = journals, open_journal(journals, params, domain)
        self.failures, self.timeouts = FailedRequests("policy.model"), GraderTimeouts(max_timeouts)
        self._generator = self.prompt.generator(WithinContext(self.failures.watching(engine.complete)))

    def greedy(self) -> "Sampler":
        """The same policy at temperature 0, on this one's engine."""
        return Sampler(self.params.greedy(), self.domain, self.engine, self._journals, self.timeouts.max_share)

    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        if self.params.prompt == "chat_api" and (start or one_step):
            raise InputError(
                "policy.prompt is chat_api, which can write only whole solutions, and a rollout from the middle of one "
                "was asked for. Set it to chat or few_shot, or set annotate.method to outcome, teacher or judge."
            )
        found = {visit: self._stored(problem, (start, visit, one_step)) for visit in visits}

        async def draw(run: range) -> None:
            try:
                generations = await self._generator.generate(problem, start, run, one_step)
            except ContextError as error:
                raise does_not_fit(problem, error) from None
            self.failures.report(problem)
            drawn = [
                Rollout(start, steps, end, tokens, self.journal.policy, visit, stopped_at, one_step=one_step)
                for visit, (steps, end, tokens, stopped_at) in zip(run, generations, strict=True)
            ]
            self.journal.add(problem, drawn)
            found.update(zip(run, drawn, strict=True))

        if runs := list(_missing_runs(found)):
            await for_each(runs, draw, lambda _: None, len(runs))
        # Split anew, since a journal that was refilled from annotated trees may hold spans.
        split = [replace(each, steps=self.prompt.steps_of("".join(each.steps))) for each in found.values() if each]
        return await self.grade(problem, split)

    def _stored(self, problem: Problem, draw: Draw) -> Rollout | None:
        stored = self.journal.get(problem, draw)
        if stored is None or self.domain.name in DOMAINS:
            return stored
        # A plugin's `extract` says where a sample ends, and may have been edited since.
        if (rollout := self._generator.as_it_ends_now(stored)) is None:
            self.journal.discard(problem, draw)
        return rollout

    async def grade(self, problem: Problem, rollouts: list[Rollout]) -> list[Rollout]:
        rollouts = await asyncio.to_thread(lambda: [graded(problem, each, self.domain) for each in rollouts])
        self.timeouts.watch(problem, rollouts)
        return rollouts


def _missing_runs(found: dict[int, Rollout | None]) -> Iterator[range]:
    for is_missing, group in groupby(found, key=lambda visit: found[visit] is None):
        if is_missing:
            visits = list(group)
            for first in visits[::SAMPLES_PER_REQUEST]:
                yield range(first, min(first + SAMPLES_PER_REQUEST, visits[-1] + 1))


@asynccontextmanager
async def open_policy(
    params: PolicyParams,
    domain: Domain,
    runtime: RuntimeParams,
    journals: Path | None = None,
    serving: VllmLayout | None = None,
) -> AsyncIterator[Sampler]:
    """On leaving, a server that was started is stopped, so that the GPUs are free for training."""
    engine = LazyEngine(lambda: start_engine(params, runtime, sampler.prompt, serving))
    sampler = Sampler(params, domain, engine, journals, runtime.grader_timeouts)
    try:
        yield sampler
    finally:
        await engine.close()


def open_journal(folder: Path | None, params: PolicyParams, domain: Domain) -> Journal:
    prompt = None if domain.name in DOMAINS else prompt_digest(domain, params)
    return Journal(folder, policy_identity(params, domain.name), params.max_tokens, params.prompt == "chat_api", prompt)


def policy_identity(params: PolicyParams, domain: str) -> str:
    stated = {name: value for name, value in params.model_dump().items() if value != UNSTATED[name]}
    return f"{params.model}@{params.revision}#{digest(stated, domain, SAMPLING_VERSION)[:12]}"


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
        tree = await (_logged_tree(problem, policy) if samples is None else sampled_tree(problem, policy, samples))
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


async def _logged_tree(problem: Problem, policy: Sampler) -> Tree:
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
