"""A failed request is never a sample, and a server that is not vLLM is understood."""

import asyncio
import json
from contextlib import chdir
from dataclasses import replace

import pytest
from aiohttp import web
from prmflow.stages.generate import generate

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import read_json
from prmflow.core.problem import write_problems
from prmflow.core.progress import note_once
from prmflow.core.tree import ROOT, Rollout, read_trees
from prmflow.domains.math.problems import MathDomain
from prmflow.model.servers import endpoint
from prmflow.sampling.judge import open_judge
from prmflow.sampling.sampler import open_journal
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler
from support.server import StandIn, serving
from support.small import PROBLEMS

FIRST = PROBLEMS[0]
TOO_LONG = "This model's maximum context length is 256 tokens."


class Odd(StandIn):
    """`refuses` gives the text of a 400 for a request, and `alters` changes a reply in place."""

    def __init__(self, model, owner=None):
        super().__init__(model)
        self.owner, self.refuses, self.alters = owner, lambda body: None, lambda body, reply: None

    def app(self):
        @web.middleware
        async def oddly(request, handler):
            if request.method == "GET":
                return web.json_response({"data": [{"id": self.model, "owned_by": self.owner}]})
            if refusal := self.refuses(body := await request.json()):
                return web.json_response({"error": {"message": refusal}}, status=400)
            self.alters(body, reply := json.loads((await handler(request)).body))
            return web.json_response(reply)

        (app := super().app()).middlewares.append(oddly)
        return app


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.01)
    with serving("policy", Odd) as running:
        yield running


def params_for(server, **policy):
    runtime = {"urls": [server.url], "judge_url": server.url, "retry_seconds": 0.2}
    return Params(policy={"model": "policy", **policy}, runtime=runtime)


def sample(server, start=ROOT, one_step=False, store=None, **policy):
    async def run():
        async with open_sampler(params_for(server, **policy), store) as sampler:
            return await sampler.sample(FIRST, start, range(3), one_step=one_step)

    return asyncio.run(run())


def generated(server, root, **policy):
    """The generate stage's metrics and trees, for 25 problems."""
    write_problems((workspace := Workspace(root)).problems("train"), PROBLEMS[:25])
    with chdir(root):
        asyncio.run(generate(workspace, params_for(server, **policy), "train"))
    return read_json(workspace.metrics("generate-train")), list(read_trees(workspace.samples("train")))


def is_for(problems, body):
    return any(each.question in (body.get("prompt") or body["messages"][0]["content"]) for each in problems)


def message(**fields):
    return lambda body, reply: reply["choices"][0].update(message=fields)


@pytest.mark.parametrize("refused", [1, 7, 25])
def test_a_question_that_does_not_fit_stops_the_stage_and_is_sampled_once_it_does(server, tmp_path, refused):
    (tmp_path / "clean").mkdir()
    expected = generated(server, tmp_path / "clean")[0]
    server.refuses = lambda body: is_for(PROBLEMS[:refused], body) and TOO_LONG
    with pytest.raises(InputError, match=rf"{TOO_LONG}.*--max-model-len.*policy\.max_tokens") as caught:
        generated(server, tmp_path)
    assert any(each.quoted in str(caught.value) for each in PROBLEMS[:refused])
    server.refuses = lambda body: None
    assert generated(server, tmp_path)[0] == expected


@pytest.mark.parametrize(("prompt", "spoilt"), [("few_shot", ((), "cut", 0)), ("chat_api", ((), "finished", 9))])
def test_a_failed_request_in_an_old_journal_is_sampled_again(server, tmp_path, prompt, spoilt):
    expected = sample(server, store=tmp_path, prompt=prompt)
    [journal] = tmp_path.rglob("*.jsonl")
    header, first, *rest = journal.read_text().splitlines(keepends=True)
    first = json.loads(first) | dict(zip(("steps", "end", "tokens"), spoilt, strict=True))
    journal.write_text("".join([header, json.dumps(first) + "\n", *rest]))
    server.requests.clear()
    assert sample(server, store=tmp_path, prompt=prompt) == expected
    assert sample(server, store=tmp_path, prompt=prompt) == expected
    assert [request.get("n", 1) for request in server.requests] == [1]


def test_a_failed_request_in_an_old_output_does_not_refill_a_journal(server, tmp_path):
    store = open_journal(tmp_path, params_for(server).policy, MathDomain())
    store.add(FIRST, [Rollout(ROOT, (), "cut", 0, store.policy, 0)])
    assert store.get(FIRST, (ROOT, 0, False)) is None


def test_steps_that_leave_less_than_max_tokens_are_continued_and_ones_that_fill_the_context_are_unknown(
    server, tmp_path
):
    start = (FIRST.extra["steps"][0] + "\n",)
    expected = sample(server, start)
    server.refuses = lambda body: start[0] in body["prompt"] and TOO_LONG
    assert {(each.end, each.correct) for each in sample(server, start, store=tmp_path)} == {("cut", None)}
    server.refuses = lambda body: start[0] in body["prompt"] and body["max_tokens"] > 64 and TOO_LONG
    assert sample(server, start, store=tmp_path) == expected
    server.refuses = lambda body: TOO_LONG
    with pytest.raises(InputError, match="--max-model-len") as caught:
        sample(server, start)
    assert FIRST.quoted in str(caught.value)


def test_samples_that_a_short_context_cut_are_named_so_and_not_kept(server, tmp_path):
    def cut(body, reply):
        for choice in reply["choices"]:
            choice.update(text="So", token_ids=[0], finish_reason="length")

    server.alters = cut
    with pytest.raises(InputError, match=r"\b200\b.*--max-model-len"):
        generated(server, tmp_path)
    server.alters = lambda body, reply: None
    assert generated(server, tmp_path)[0]["cut"] == 0


FAULTS = {
    "null": message(content=None),
    "only reasoning": message(content=None, reasoning_content="The answer is 3."),
    "no choices": lambda body, reply: reply.update(choices=[]),
    "no message": lambda body, reply: reply["choices"][0].pop("message"),
    "filter": lambda body, reply: reply["choices"][0].update(finish_reason="content_filter"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_problem_that_always_fails_is_named_and_left_out_and_many_stop_the_stage(server, tmp_path, fault, capsys):
    server.alters = lambda body, reply: is_for(PROBLEMS[:7], body) and FAULTS[fault](body, reply)
    with pytest.raises(InputError, match=r"policy\.model .*\d") as caught:
        generated(server, tmp_path, prompt="chat_api")
    assert any(each.quoted in str(caught.value) for each in PROBLEMS[:7])
    capsys.readouterr()
    server.alters = lambda body, reply: is_for([FIRST], body) and FAULTS[fault](body, reply)
    metrics, trees = generated(server, tmp_path, prompt="chat_api")
    assert [len(tree.rollouts) for tree in trees] == [0] + [8] * 24
    assert (metrics["failed_requests"], metrics["without_answer"]) == (8, 0)
    assert FIRST.question[:60] in capsys.readouterr().err


def test_a_prompt_that_the_filter_refuses_is_left_out_too(server, tmp_path):
    server.refuses = lambda body: is_for([FIRST], body) and "code: content_filter"
    assert generated(server, tmp_path)[0]["failed_requests"] == 8


def test_a_reply_that_is_empty_once_is_asked_for_again(server):
    expected, faults = sample(server, prompt="chat_api"), [FAULTS["null"]]
    server.alters = lambda body, reply: faults and faults.pop()(body, reply)
    assert sample(server, prompt="chat_api") == expected


def test_reasoning_that_uses_up_the_limit_is_a_cut_sample(server):
    choice = {"finish_reason": "length", "message": {"content": None, "reasoning_content": "Hm \ud83d"}}
    server.alters = lambda body, reply: reply["choices"][0].update(choice)
    assert {(each.end, each.tokens) for each in sample(server, prompt="chat_api")} == {("cut", 128)}


def test_a_cut_reply_with_no_text_at_all_is_not_kept(server, tmp_path):
    server.alters = lambda body, reply: reply["choices"][0].update(finish_reason="length", message={"content": None})
    assert {each.end for each in sample(server, store=tmp_path, prompt="chat_api")} == {"cut"}
    server.alters = lambda body, reply: None
    assert {each.end for each in sample(server, store=tmp_path, prompt="chat_api")} == {"finished"}


@pytest.mark.parametrize("prompt", ["few_shot", "chat_api"])
@pytest.mark.parametrize("choices", [None, "none", [{"text": "So"}], [{"finish_reason": "stop", "text": 5}]])
def test_a_reply_with_no_sample_is_an_error_that_says_where(server, prompt, choices):
    server.alters = lambda body, reply: reply.update(choices=choices)
    with pytest.raises(RunError, match=rf"{server.url} .*\bchoices\b"):
        sample(server, prompt=prompt)


def test_content_in_parts_and_a_reply_with_no_usage_are_read(server, capsys):
    def in_parts(body, reply):
        text = reply["choices"][0]["message"]["content"]
        parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": text[:5]}, {"text": text[5:]}]
        message(content=parts)(body, reply)
        del reply["usage"]

    expected = sample(server, prompt="chat_api")
    server.alters = in_parts
    note_once.cache_clear()
    found = sample(server, prompt="chat_api")
    assert [replace(each, tokens=0) for each in found] == [replace(each, tokens=0) for each in expected]
    assert all(each.tokens for each in found)
    assert capsys.readouterr().err.count("usage") == 1


@pytest.mark.parametrize("keeps_stop", [True, False])
@pytest.mark.parametrize("start", [ROOT, ("A step with no line break.",)])
def test_steps_are_told_from_endings_without_a_stop_reason(server, keeps_stop, start):
    def as_others_do(body, reply):
        for choice in reply["choices"]:
            if (stop := choice.pop("stop_reason")) and not keeps_stop:
                choice["text"] = choice["text"].removesuffix(stop)

    expected = [(each.steps, each.end) for each in sample(server, start, one_step=True)]
    server.alters = as_others_do
    assert [(each.steps, each.end) for each in sample(server, start, one_step=True)] == expected
    assert start or {end for _, end in expected} == {"step"}


def ending_with(reason):
    return lambda body, reply: [choice.update(finish_reason=reason) for choice in reply["choices"]]


@pytest.mark.parametrize("prompt", ["few_shot", "chat_api"])
@pytest.mark.parametrize("reason", ["eos", "eos_token", "STOP", "", None])
def test_other_words_for_a_finished_reply(server, prompt, reason):
    expected = sample(server, prompt=prompt)
    server.alters = ending_with(reason)
    assert sample(server, prompt=prompt) == expected


@pytest.mark.parametrize("prompt", ["few_shot", "chat_api"])
@pytest.mark.parametrize("reason", ["MAX_TOKENS", "model_length", None])
def test_other_words_for_a_reply_that_used_up_its_tokens(server, prompt, reason):
    server.alters = ending_with(reason)
    assert {(each.end, each.correct) for each in sample(server, prompt=prompt, max_tokens=4)} == {("cut", None)}


def test_greedy_samples_are_drawn_once(server):
    assert len({each.steps for each in sample(server, temperature=0)}) == 1
    assert [request["n"] for request in server.requests] == [1]


@pytest.mark.parametrize("refuses", [True, False])
def test_a_server_that_gives_one_sample_to_a_request_gives_the_same_samples(server, refuses):
    expected = sample(server)
    server.refuses = lambda body: refuses and body["n"] > 1 and "Only one completion choice is allowed"
    server.alters = lambda body, reply: reply.update(choices=reply["choices"][:1])
    assert sample(server) == expected


def test_thinking_in_parts_is_kept_and_not_graded(server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "The answer is 3."}]}
    server.alters = message(content=[thought, {"type": "text", "text": "Hm."}])
    assert {(each.steps, each.answer) for each in sample(server, prompt="chat_api")} == {
        (("<think>The answer is 3.</think>Hm.",), None)
    }


def test_template_options_reach_a_chat_server_and_are_never_dropped(server):
    sample(server, prompt="chat_api", chat_template_kwargs={"enable_thinking": False})
    assert server.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}
    server.refuses = lambda body: "chat_template_kwargs" in body and "Unknown argument: chat_template_kwargs"
    with pytest.raises(InputError, match=r"policy\.chat_template_kwargs"):
        sample(server, prompt="chat_api", chat_template_kwargs={"enable_thinking": False})
    sample(server, prompt="chat_api", chat_template_kwargs={"reasoning_effort": "low"})
    assert server.requests[-1]["reasoning_effort"] == "low"


def as_newer_models_do(body):
    if "max_tokens" in body:
        return "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    if body.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' does not support this value. Only the default (1) is supported."
    return "top_p" in body and "Unsupported parameter: 'top_p'"


def test_a_newer_hosted_model_judges_and_samples_but_not_at_another_temperature_than_was_asked(server):
    async def judged():
        params = params_for(server).model_copy(update={"annotate": Params(annotate=judge).annotate})
        async with open_judge(params.annotate.judge, params.runtime) as model:
            return await model.first_error(FIRST, ("A step.",))

    judge = {"method": "judge", "judge": {"model": "policy"}}
    server.refuses = as_newer_models_do
    assert asyncio.run(judged()) == -1
    assert {each.end for each in sample(server, prompt="chat_api", temperature=1)} == {"finished"}
    assert server.requests[-1]["max_completion_tokens"] == 128
    with pytest.raises(InputError, match=r"Only the default.*policy\.temperature.*\b1\b"):
        sample(server, prompt="chat_api")
    with pytest.raises(InputError, match=r"policy\.prompt.*chat_api"):
        sample(server)


@pytest.mark.parametrize(("owner", "sent"), [("vllm", (0, 1.0)), ("another", (None, None))])
def test_only_vllm_is_told_to_leave_out_the_models_own_top_k_and_penalty(server, owner, sent):
    server.owner = owner
    sample(server, prompt="chat_api")
    assert (server.requests[0].get("top_k"), server.requests[0].get("repetition_penalty")) == sent
