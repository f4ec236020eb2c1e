"""`prmflow score` and `prmflow solve`, and the model that a command is given."""

import asyncio
import json
import re
from contextlib import chdir
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress, clear_line, note
from prmflow.core.steps import MOST_STEPS, bare
from prmflow.data.rows import Row
from prmflow.data.sources import read_json_objects
from prmflow.domains.prompt import Prompt
from prmflow.inference.shape import Shape
from prmflow.inference.source import ModelSource
from prmflow.pipeline.placement import local_plan
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.rollout.protocol import Engine
from prmflow.rollout.sampler import StartEngine, open_policy, start_engine
from prmflow.search.methods import Found, run_search

if TYPE_CHECKING:
    from prmflow.reward.network import Network

SOLUTIONS_AT_ONCE = 32
REGISTERED = re.compile(r"models:/(?P<name>[\w.-]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")


class Registered(NamedTuple):
    name: str
    alias: str
    version: str
    """One of the last two is empty."""


@dataclass(frozen=True)
class ModelChoice:
    model: str | None
    layout: str | None
    step_tag: str | None
    precision: str | None = None

    def registered(self) -> Registered | None:
        """None for a folder or a Hub name."""
        if self.model is not None and not self.model.startswith("models:"):
            if not Path(self.model).exists() and ("@" in self.model or self.model in ("champion", "challenger")):
                meant = self.model if "@" in self.model else f"{_own_name()}@{self.model}"
                raise InputError(f"{self.model} is not a folder. For a registered model, write models:/{meant}.")
            return None
        model = self.model or f"models:/{_own_name()}@champion"
        if not (uri := REGISTERED.fullmatch(model)):
            raise InputError(f"{model} names no version. Write models:/NAME@ALIAS or models:/NAME/VERSION.")
        return Registered(**uri.groupdict(""))

    def load(self) -> "Network":
        if (model := self.registered()) is None:
            return self._load(str(self.model))
        from prmflow.registry.connection import open_registry

        with (
            open_registry(Workspace.find(), model.name) as registry,
            registry.checkpoint(model.version or registry.resolve(model.alias)) as folder,
        ):
            return self._load(str(folder))

    def _load(self, name: str) -> "Network":
        (source := ModelSource(name, "main", "--model")).check()
        from prmflow.reward.loading import load_network

        return load_network(source, self.layout, self.step_tag, precision=self.precision)


def score(file: Path, choice: ModelChoice) -> None:
    solutions = [_solution(row) for row in read_json_objects(file)]
    if not solutions:
        raise InputError(f"{file} is empty. Give one JSON object a line, with `problem` and `steps`.")
    network = choice.load()
    with Progress("score", len(solutions), "solutions") as progress:
        for first in range(0, len(solutions), SOLUTIONS_AT_ONCE):
            results = network.probabilities(solutions[first : first + SOLUTIONS_AT_ONCE])
            clear_line()
            print("\n".join(json.dumps(asdict(network.scoring.read(each))) for each in results), flush=True)
            progress.advance(len(results))


def solve(question: str, choice: ModelChoice) -> None:
    if not question.strip():
        raise InputError("The question is empty. Give it in quotes, as one argument.")
    workspace, network = Workspace.find(), choice.load()
    params = params_of(workspace)
    note(f"Searching with the policy {params.policy.model}")
    with chdir(workspace.root if workspace else "."):
        best = asyncio.run(_search(Problem(question.strip(), answer=""), network, params)).best
    if best is None:
        raise RunError("The policy wrote no usable step. Raise policy.max_tokens or search.candidates.")
    for step, step_score in zip(best.steps, best.scored.scores, strict=True):
        print(f"{step_score:.2f}  {bare(step)}".replace("\n", "\n      "))
    if not best.answer:
        print("No answer within the limits under `search` in params.yaml.")
    elif params.domain != "code":
        print(f"Answer: {best.answer}")


async def _search(problem: Problem, network: "Network", params: Params) -> Found:
    from prmflow.reward.live import LiveScorer

    # A pipeline may do without a search. This command needs one, and best-of-N works with any policy.
    search = params.search.model_copy(update={"method": "best_of_n"} if params.search.method == "none" else {})
    async with open_policy(params.for_search(), None, beside(network)) as policy:
        return await run_search(problem, policy, LiveScorer(replace(network, stops_at_context=True)), search)


def beside(network: "Network") -> StartEngine:
    """Starts a policy that leaves room for `network`, which is on the first card if there is any."""

    async def start(params: Params, prompt: Prompt) -> Engine:
        sharing = local_plan(params).sharing([Shape.of_model(network.module)])
        if sharing.device == "cuda" and sharing.places.is_on_cpu:
            import torch

            note("The reward model moves to the CPU, since the policy needs the cards.")
            network.module.cpu()
            torch.cuda.empty_cache()
        return await start_engine(params, prompt, sharing.serving)

    return start


def _own_name() -> str:
    return params_of(Workspace.find()).registry.name


def _solution(row: Row) -> tuple[str, list[str]]:
    problem, steps = row.fields.get("problem"), row.fields.get("steps")
    if not isinstance(problem, str) or not problem.strip():
        raise InputError(f"{row.where}: `problem` must be the question, as a string. Found: {problem!r:.60}")
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise InputError(f"{row.where}: `steps` must be a list of strings, one for each step. Found: {steps!r:.60}")
    if len(steps) > MOST_STEPS:
        raise InputError(f"{row.where}: {len(steps)} steps, and the limit is {MOST_STEPS}. Join or remove some.")
    return problem, steps
