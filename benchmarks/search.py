"""Wall time of beam search on MAWPS against its-hub's, with one vLLM server, one reward model and one budget.

Each side keeps 2 beams and samples 8 steps a depth, but for its-hub's 4 at the first. its-hub goes through the problems
in turn, as its own benchmark does. `--together` also times it with all its searches started at once.
"""

import argparse
import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Any

import harness
from policies import WARM_UP, add_server_options, mawps, served
from rereading import Rereader, add_model_option, reward_model

from prmflow.config.model_stages import SearchParams
from prmflow.config.params import Params
from prmflow.core.completions import Request
from prmflow.core.concurrency import for_each
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT
from prmflow.hardware.devices import compute, device
from prmflow.model.batcher import Batcher
from prmflow.model.local import LocalBackend, load_incremental
from prmflow.sampling.sampler import Sampler
from prmflow.search.explorer import run_search
from prmflow.workspace.models import open_sampler, share_cpu

SETTINGS = SearchParams(method="beam", beams=2, candidates=4, max_steps=6)


class Models:
    """its-hub's language model and reward model. Its own client speaks only chat, which would be another prompt."""

    def __init__(self, policy: Sampler, params: Params, rereader: Rereader) -> None:
        self._policy, self._settings, self._rereader, self._seeds = policy, params.policy, rereader, count()
        self.tokens = 0

    async def agenerate(self, chats: list[list[Any]], stop: str, **_: object) -> list[dict[str, str]]:
        return await asyncio.gather(*(self._step(*(turn.content for turn in chat), stop=stop) for chat in chats))

    async def ascore(self, question: str, solutions: list[str]) -> list[float]:
        return await self._rereader.last_scores([(question, each.split("\n")) for each in solutions])

    async def _step(self, question: str, written: str = "", *, stop: str) -> dict[str, str]:
        prompt, settings = self._policy.prompt.render(question, (written,)), self._settings
        request = Request(prompt, True, 1, next(self._seeds), settings.max_tokens, settings.temperature, 1, (stop,), "")
        [step] = await self._policy.engine.complete(request)
        self.tokens += step.tokens
        return {"role": "assistant", "content": step.text.removesuffix(stop)}


async def with_prmflow(problems: Sequence[Problem], policy: Sampler, scorer: Batcher, params: Params) -> Record:
    models = share_cpu(policy, scorer, params.runtime, device().type)
    with harness.timed("prmflow's beam search") as timing:
        found = await asyncio.gather(*(run_search(problem, *models, SETTINGS) for problem in problems))
    return {"tokens": sum(each.tokens for each in found), "seconds": timing.seconds}


async def with_its_hub(problems: Sequence[Problem], models: Models, at_once: int) -> Record:
    from its_hub.core.algorithms.beam_search import BeamSearch
    from its_hub.core.lms.step_generation import StepGeneration

    steps = StepGeneration(SETTINGS.max_steps - 1, step_token="\n", stop_token="The answer is")
    search, budget = BeamSearch(steps, models, SETTINGS.beams), SETTINGS.beams * SETTINGS.candidates
    replies: list[Record] = []
    with harness.timed(f"its-hub's beam search, {at_once} at a time") as timing:
        await for_each(problems, lambda each: search.ainfer(models, each.question, budget), replies.append, at_once)
    return {"tokens": models.tokens, "seconds": timing.seconds}


async def compare(arguments: argparse.Namespace) -> Record:
    harness.require_peer("its_hub")
    problems, ratios = mawps(arguments.problems), {}
    with reward_model(arguments.model) as source:
        async with served(arguments) as params, open_sampler(params) as policy:
            model = await compute(lambda: load_incremental(source, fast=True))
            scorer, rereader = Batcher(LocalBackend(model)), await Rereader.start(source)
            [trial] = await policy.sample(WARM_UP, ROOT, range(1))
            [reread] = await rereader.last_scores([(WARM_UP.question, trial.path)])
            gap = abs((await scorer.score(WARM_UP.question, trial.path)).scores[-1] - reread)
            harness.require(gap <= harness.tolerance(), f"Two scores of one step differ by {gap}")

            sides = {"prmflow": await with_prmflow(problems, policy, scorer, params)}
            for suffix, at_once in [("", 1), *[("_together", len(problems))] * arguments.together]:
                theirs = await with_its_hub(problems, Models(policy, params, rereader), at_once)
                sides[f"its_hub{suffix}"] = theirs
                ratios[f"ratio{suffix}"] = theirs["seconds"] / sides["prmflow"]["seconds"]
    return {"problems": len(problems), **sides, **ratios}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=12, help="Default: %(default)s.")
    parser.add_argument("--together", action="store_true")
    add_model_option(parser)
    add_server_options(parser)
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
