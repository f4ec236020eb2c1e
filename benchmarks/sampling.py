"""Generated tokens a second on MAWPS: the embedded engine, against vLLM and llama.cpp with all problems at once.

All have the same prompts, stop strings and temperature. On a CPU, llama.cpp runs in Q8_0, the engine in int8 where it
can, and vLLM in the fastest precision that it has for these weights. `--generate` adds transformers' `generate`, on one
problem's 8 samples at a time. The check replays the engine's samples under the stock model, and compares pass@1.
"""

import argparse
import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import harness
import torch
from policies import PARAMS, WARM_UP, add_server_options, mawps, sampled_trees, served
from replay import is_faithful, record_drafts, replay
from transformers import AutoModelForCausalLM, AutoTokenizer

from prmflow.config.hub import policy_source
from prmflow.config.params import Params
from prmflow.core.completions import Completion, Engine, Request
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.core.tree import ROOT
from prmflow.domains.math.problems import MathDomain
from prmflow.domains.prompt import Prompt
from prmflow.hardware.devices import compute, device, resolved
from prmflow.sampling.embedded import EmbeddedEngine, PartialCompletion
from prmflow.sampling.engines import start_engine
from prmflow.sampling.sampler import Sampler

SAMPLES = 8
REPLAYED = 20
"""About so many samples, from the first to end to the last. The stock model reads each one's whole prompt."""


def stock_model() -> Any:
    return policy_source(PARAMS.policy).load(AutoModelForCausalLM, dtype=harness.precision()).to(device())


class Generate:
    def __init__(self) -> None:
        self._tokenizer, self._model = policy_source(PARAMS.policy).load(AutoTokenizer), stock_model()

    @classmethod
    async def start(cls, *_: object) -> Engine:
        return await compute(lambda: cls())

    async def complete(self, request: Request) -> list[Completion]:
        return await compute(lambda: self._generate(request))

    async def close(self) -> None:
        del self._model

    def _generate(self, request: Request) -> list[Completion]:
        prompt = self._tokenizer(request.prompt, return_tensors="pt").to(device())
        torch.manual_seed(request.seed)
        rows = self._model.generate(
            **prompt,
            do_sample=True,
            num_return_sequences=request.n,
            temperature=request.temperature,
            top_k=0,
            max_new_tokens=request.max_tokens,
            stop_strings=list(request.stop),
            tokenizer=self._tokenizer,
            pad_token_id=self._tokenizer.eos_token_id,
        )
        return [self._completion(row[prompt.input_ids.shape[1] :], request) for row in rows]

    def _completion(self, row: Any, request: Request) -> Completion:
        tokens = row[row != self._tokenizer.eos_token_id]
        text = self._tokenizer.decode(tokens)
        if any(stop in text for stop in request.stop):
            return Completion(text, len(tokens), "stop_string")
        if len(tokens) < request.max_tokens:
            return Completion(text, len(tokens) + 1, "end_token")
        return Completion(text, len(tokens), "length")


StartEngine = Callable[[Params, Prompt], Awaitable[Engine]]


async def own_engine(params: Params, prompt: Prompt) -> Engine:
    return await start_engine(params.policy, params.runtime, prompt)


async def llama_cpp_engine(params: Params, prompt: Prompt) -> Engine:
    from runtimes import LlamaCppDecoder

    def load() -> Engine:
        model, tokenizer = stock_model(), policy_source(params.policy).load(AutoTokenizer)
        options = tuple(tokenizer.encode(prompt.preamble)), params.runtime.embedded_batch, prompt.chat_format
        decoder = LlamaCppDecoder(model, tokenizer, *options[1:], options[0])
        engine = EmbeddedEngine(model, tokenizer, *options)
        engine.decoder = decoder
        return engine

    return await compute(load)


async def measure(name: str, problems: Sequence[Problem], params: Params, start: StartEngine = own_engine) -> Record:
    engine = await start(params, MathDomain().prompt(params.policy))
    policy = Sampler(params.policy, MathDomain(), engine)
    try:
        await policy.sample(WARM_UP, ROOT, range(1))
        with harness.timed(name) as timing:
            trees = await sampled_trees(problems, policy, SAMPLES)
    finally:
        await engine.close()
    tokens = sum(rollout.tokens for tree in trees for rollout in tree.rollouts)
    right = [tree.tally(ROOT).wins / SAMPLES for tree in trees]
    return {"right": right, "tokens": tokens, "seconds": timing.seconds, "tokens_per_second": tokens / timing.seconds}


async def measure_and_replay(problems: Sequence[Problem]) -> Record:
    drafts: list[PartialCompletion] = []

    async def start(params: Params, prompt: Prompt) -> Engine:
        engine = await own_engine(params, prompt)
        assert isinstance(engine, EmbeddedEngine)
        record_drafts(engine, drafts)
        return engine

    figures = await measure("the embedded engine", problems, PARAMS, start)
    note("Replaying its samples under the stock model")
    replayed = await compute(lambda: replay(stock_model(), drafts[:: max(1, len(drafts) // REPLAYED)]))
    harness.require(is_faithful(replayed), f"The stock model draws other tokens ({replayed})")
    return figures | {"replay": replayed}


async def compare(arguments: argparse.Namespace) -> Record:
    problems = mawps(arguments.problems)
    ours, peers = await measure_and_replay(problems), {}
    if arguments.generate:
        peers["generate"] = await measure("generate", problems, PARAMS, Generate.start)
    if arguments.device == "cpu":
        harness.require_peer("llama_cpp")
        peers["llama.cpp"] = await measure("llama.cpp", problems, PARAMS, llama_cpp_engine)
    torch.cuda.empty_cache()
    async with served(arguments) as params:
        peers["vllm"] = await measure("vLLM", problems, params)
    harness.require_as_good(ours["right"], peers["vllm"]["right"], "solving")
    for side in (ours, *peers.values()):
        side["pass_at_1"] = sum(side.pop("right")) / len(problems)
    ratio = ours["tokens_per_second"] / max(side["tokens_per_second"] for side in peers.values())
    return {"problems": len(problems), "prmflow": ours | {"precision": resolved("auto")}, **peers, "ratio": ratio}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=32, help="Default: %(default)s.")
    parser.add_argument("--generate", action="store_true", help="Also time transformers, which takes minutes.")
    add_server_options(parser)
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
