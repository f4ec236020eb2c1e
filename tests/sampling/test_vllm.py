"""Against a real vLLM server, which the command in PRMFLOW_TEST_VLLM starts."""

import asyncio
import os

import psutil
import pytest

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.domains.prompt import Prompt
from prmflow.sampling.engines import start_engine
from prmflow.sampling.judge import open_judge
from prmflow.workspace.models import open_sampler

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEM = Problem("Tom had 5 apples. Then he got 3 more. How many apples does he have now?", "8")
START = ("Tom had 5 + 3 = 8 apples.\n",)


def params(runtime, **policy):
    return Params(policy={"model": MODEL, "max_tokens": 64} | policy, runtime=runtime)


@pytest.fixture(scope="module")
def seen():
    """Everything is asked of one server, since a start takes a minute."""
    if "PRMFLOW_TEST_VLLM" not in os.environ:
        pytest.skip("PRMFLOW_TEST_VLLM is not set; `make test-vllm` sets it")

    async def sample(runtime, start=ROOT, visits=range(1), one_step=False, problem=PROBLEM, **policy):
        async with open_sampler(params(runtime, **policy)) as sampler:
            return await sampler.sample(problem, start, visits, one_step=one_step)

    async def run():
        managed = params({"engine": "vllm", "vllm_command": os.environ["PRMFLOW_TEST_VLLM"]})
        engine = await start_engine(managed.policy, managed.runtime, Prompt(managed.policy, MathDomain()))
        try:
            given = {"urls": [engine._pool._servers[0].url]}
            seen = {
                "processes": [each for each in psutil.Process().children(recursive=True) if each not in earlier],
                "solutions": await sample(given, visits=range(24)),
                "later": await sample(given, visits=range(4, 8), max_tokens=2, temperature=2),
                "all": await sample(given, visits=range(8), max_tokens=2, temperature=2),
                "steps": await sample(given, visits=range(8), one_step=True),
                "chat": await sample(given, ("5 + 3 = 8.\n\n",), range(4), prompt="chat", steps="paragraph"),
                "too long": await sample(given, ("1 + " * 3000,)),
                "greedy": [await sample(runtime, START, temperature=0) for runtime in (given, {})],
            }
            with pytest.raises(InputError, match=r"2048.*--max-model-len"):
                await sample(given, problem=Problem("1 + " * 3000, "0"))
            crowd = [Problem(f"{number} " * 400, "0") for number in range(12)]
            seen["crowd"] = await asyncio.gather(*(sample(given, problem=each, max_tokens=2) for each in crowd))
            async with open_sampler(params(given)) as policy:
                tree = Tree(PROBLEM, seen["solutions"])
                seen["annotation"] = await annotate_tree(tree, Models(policy, policy.domain), AnnotateParams(budget=16))
            seen["generated"] = await engine._pool._servers[0]._generated_tokens()
            seen["chat API"] = await sample(given, visits=range(3), prompt="chat_api")
            judged = Params(
                annotate={"judge": {"model": MODEL, "max_tokens": 8}}, runtime={"judge_url": given["urls"][0]}
            )
            async with open_judge(judged.annotate.judge, judged.runtime) as judge:
                await judge.first_error(PROBLEM, START)
                seen["judge tokens"] = judge.tokens
            return seen
        finally:
            await engine.close()

    earlier = psutil.Process().children(recursive=True)
    return asyncio.run(run())


def test_solutions_vary_and_are_graded(seen):
    assert {True, False} <= {each.correct for each in seen["solutions"]}
    assert len({each.tokens for each in seen["solutions"]}) > 2


def test_a_visit_keeps_its_seed_in_any_request(seen):
    # Rounding differs with the batch, and may flip a close draw.
    assert sum(a == b for a, b in zip(seen["later"], seen["all"][4:], strict=True)) >= 3
    assert len({each.steps for each in seen["all"]}) > 4


def test_a_cut_sample_is_known_as_such(seen):
    assert {(each.end, each.tokens, each.correct) for each in seen["all"]} == {("cut", 2, None)}
    assert [each.end for each in seen["too long"]] == ["cut"]


def test_more_prompt_tokens_than_one_batch_holds_do_not_crash_the_server(seen):
    assert all(each.tokens > 0 for [each] in seen["crowd"])


def test_one_step_keeps_its_separator(seen):
    open_ended = [each.steps for each in seen["steps"] if each.end == "step"]
    assert open_ended
    assert all(len(steps) == 1 and steps[0].endswith("\n") for steps in open_ended)


def test_a_chat_prompt_is_continued(seen):
    assert any(each.steps for each in seen["chat"])
    assert not any("<|im_" in step for each in seen["chat"] for step in each.steps)


def test_the_chat_api_serves_as_a_policy_and_as_a_judge(seen):
    assert len({each.steps for each in seen["chat API"]}) > 1
    assert all(0 < each.tokens <= 64 for each in seen["chat API"])
    assert 0 < seen["judge tokens"] <= 8


def test_both_engines_continue_a_prefix_alike(seen):
    [served], [embedded] = seen["greedy"]
    assert (served.steps[0].strip(), served.answer) == (embedded.steps[0].strip(), embedded.answer)


def test_annotation_probes_through_the_server(seen):
    assert seen["annotation"].counts["first_errors"]
    assert 24 < len(seen["annotation"].tree.rollouts) <= 40


def test_the_server_shows_its_replicas_and_its_progress(seen):
    assert list(seen["generated"]) == ["0"]
    assert seen["generated"]["0"] >= sum(each.tokens for each in seen["solutions"])


def test_the_server_is_gone_afterwards(seen):
    assert seen["processes"]
    assert not [each for each in seen["processes"] if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
