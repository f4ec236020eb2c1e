"""`serve --policy-url`, through the official OpenAI client, in front of a scripted policy."""

import json
import re
from contextlib import asynccontextmanager
from itertools import cycle, islice
from pathlib import Path

import openai
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from prmflow import InputError
from prmflow.core.processes import free_port
from prmflow.domains.math.problems import MathDomain
from prmflow.registry.choice import ModelChoice
from prmflow.serving.gateway import ChatRequest, Gateway, open_upstream
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import PolicyOptions, ServerOptions, load, serve
from support.listening import listening
from support.logs import chat
from support.reward_models import save_disliking

QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
GOOD, BAD = "2 + 3 = 5.\nThe answer is 5.", "7 7 7\nThe answer is 7."
CASES = Path(__file__).parents[1] / "fixtures/cases"
POLICY_KEY = "key-of-the-operator"


class ScriptedPolicy:
    def __init__(self):
        self.app = FastAPI()
        self.app.post("/v1/chat/completions")(self.complete)
        self.app.get("/v1/models")(lambda: {"object": "list", "data": [{"id": "tiny", "object": "model"}]})

    def says(self, *replies, most=None, failure=None, fails_if=lambda body: True):
        self.fails_if = fails_if
        self.replies, self.most, self.failure, self.requests, self.keys = cycle(replies), most, failure, [], set()

    async def complete(self, request: Request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers["authorization"])
        if self.failure and self.fails_if(body):
            return JSONResponse(*self.failure)
        choices = [
            {"index": index, "finish_reason": "stop"}
            | (each if isinstance(each, dict) else {"message": {"role": "assistant", "content": each}})
            for index, each in enumerate(islice(self.replies, self.most or body.get("n", 1)))
        ]
        usage = {"prompt_tokens": 10, "completion_tokens": 7 * len(choices), "total_tokens": 10 + 7 * len(choices)}
        usage["completion_tokens_details"] = {"reasoning_tokens": len(choices)}
        return {
            "id": "c1",
            "object": "chat.completion",
            "created": 1,
            "model": "tiny",
            "choices": choices,
            "usage": usage,
        }


def calling(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"message": {"role": "assistant", "content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}


@pytest.fixture(scope="module")
def policy():
    return ScriptedPolicy()


@pytest.fixture(scope="module")
def url(tmp_path_factory, tokenizer, policy):
    """Two servers share it: /weighted_vote and /best_of_n."""
    folder = save_disliking(tmp_path_factory.mktemp("model"), tokenizer, "7")

    @asynccontextmanager
    async def lifespan(app):
        host = Host(await load(ModelChoice(None, folder)), max_tokens=256)
        async with open_upstream(upstream, POLICY_KEY) as client:
            for selection in ("weighted_vote", "best_of_n"):
                gateway = Gateway(client, MathDomain(), 16, selection)
                app.mount(f"/{selection}", make_app(host, "sesame", 100_000, gateway))
            yield

    with listening(policy.app) as upstream, listening(FastAPI(lifespan=lifespan)) as own:
        yield own


def client_of(url, selection="weighted_vote", key="sesame"):
    return openai.OpenAI(base_url=f"{url}/{selection}/v1", api_key=key, max_retries=0)


def ask(url, selection="weighted_vote", **options):
    return client_of(url, selection).chat.completions.create(**{"model": "tiny", "messages": QUESTION} | options)


@pytest.mark.parametrize("selection", ["weighted_vote", "best_of_n"])
def test_a_well_scored_minority_wins_and_usage_counts_every_sample(url, policy, selection):
    policy.says(BAD, BAD, BAD, GOOD)
    reply = ask(url, selection, seed=3)
    drawn = sum(each.get("n", 1) for each in policy.requests)
    assert [choice.message.content for choice in reply.choices] == [GOOD]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10 * len(policy.requests), 7 * drawn)
    assert reply.usage.completion_tokens_details.reasoning_tokens == reply.prmflow["samples"] == drawn > 4
    assert len({each["seed"] for each in policy.requests}) == len(policy.requests)
    assert policy.keys == {f"Bearer {POLICY_KEY}"}


def test_equivalent_answers_vote_together_and_outweigh_the_best_single_one(url, policy):
    replies = [
        "The answer is 6.",
        *(f"So, with a sum of 7 and more, the answer is {each}." for each in ("0.5", "1/2", ".5")),
    ]
    for selection, is_first in (("best_of_n", True), ("weighted_vote", False)):
        policy.says(*replies)
        assert (ask(url, selection, extra_body={"best_of": 4}).choices[0].message.content == replies[0]) == is_first


def test_sampling_stops_when_all_agree_and_goes_to_the_limit_when_none_do(url, policy):
    policy.says(GOOD)
    assert ask(url).prmflow["samples"] <= 6
    policy.says(*(f"The answer is {number}." for number in (1, 2, 3, 4, 5, 6, 8, 9)))
    assert ask(url).prmflow["samples"] == 16
    assert ask(url, temperature=0).prmflow["samples"] == 1


def test_a_policy_that_ignores_n_is_asked_again(url, policy):
    policy.says(BAD, BAD, GOOD, most=1)
    assert ask(url, extra_body={"best_of": 3}).choices[0].message.content == GOOD


@pytest.mark.parametrize("status", [400, 422, 500])
@pytest.mark.parametrize("options", [{}, {"n": 2}])
def test_a_policy_that_refuses_n_is_asked_for_one_reply_at_a_time(url, policy, status, options):
    refusal = json.loads((CASES / "policy-refuses-n.json").read_text())["body"]
    policy.says(BAD, BAD, GOOD, failure=(refusal, status), fails_if=lambda body: body.get("n", 1) > 1)
    reply = ask(url, seed=0, **options)
    assert [each.message.content for each in reply.choices] == [GOOD] * options.get("n", 1)
    assert [each["seed"] for each in policy.requests[1:]] == list(range(reply.prmflow["samples"]))


def test_several_replies_at_temperature_0_are_never_asked_for_at_once(url, policy):
    policy.says(GOOD)
    assert len(ask(url, temperature=0, n=2).choices) == 2
    assert not any("n" in each for each in policy.requests)


def test_fields_that_prmflow_does_not_know_are_the_policys_to_judge(url, policy):
    fields = {
        "prompt_cache_key": "a",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"ttl": "30m"},
        "web_search_options": {"user_location": {"approximate": {"region": "Tyrol"}}},
        "max_completion_tokens": 9,
        "top_logprobs": 2,
        "next_years_field": {"depth": 2},
    }
    policy.says(GOOD)
    ask(url, extra_body=fields)
    assert policy.requests[0].items() >= fields.items()


def test_no_field_of_openais_client_is_refused():
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    ChatRequest.model_validate(dict.fromkeys(fields) | {"model": "tiny", "messages": QUESTION})


def test_replies_with_thinking_in_parts_are_scored(url, policy):
    policy.says(*json.loads((CASES / "policy-reply-with-thinking-parts.json").read_text())["choices"])
    reply = ask(url, extra_body={"best_of": 4})
    assert (reply.choices[0].message.content[-1]["text"], reply.prmflow["unscored"]) == ("The answer is 24.", 0)


ODD_MESSAGES = {
    "a field": lambda text: {"role": "assistant", "content": text, "extra_content": {"signature": "x"}},
    "a part": lambda text: {"role": "assistant", "content": [{"type": "cite", "ids": [1]}, {"text": text}]},
    "a field of a part": lambda text: {"content": [{"type": "text", "text": text, "style": "bold"}]},
    "a field of a call": lambda text: {"tool_calls": [{"function": {"name": "f", "arguments": text}, "seal": "x"}]},
}


@pytest.mark.parametrize("shape", ODD_MESSAGES.values(), ids=ODD_MESSAGES)
def test_what_is_unknown_in_a_reply_is_passed_on_and_the_rest_is_scored(url, policy, shape):
    policy.says(*({"message": shape(text)} for text in (BAD, BAD, GOOD)))
    reply = ask(url)
    assert (reply.choices[0].message.to_dict(warnings=False), reply.prmflow["unscored"]) == (shape(GOOD), 0)


@pytest.mark.parametrize(
    ("text", "ending"),
    [(GOOD, "max_tokens"), (GOOD, "abort"), (f"<|channel>thought\n{GOOD}", "stop"), (f"analysis{GOOD}", None)],
)
def test_a_reply_that_did_not_reach_its_end_loses_to_a_worse_one_that_did(url, policy, text, ending):
    finished = {"message": {"role": "assistant", "content": "7 7 7"}, "finish_reason": "eos"}
    policy.says(*[{"message": {"role": "assistant", "content": text}, "finish_reason": ending}] * 3, finished)
    assert ask(url).choices[0].message.content == "7 7 7"


def test_n_gives_the_best_few_and_a_reply_that_was_cut_off_comes_last(url, policy):
    policy.says({"message": {"role": "assistant", "content": "The answer is 5"}, "finish_reason": "length"}, BAD, GOOD)
    reply = ask(url, n=3, extra_body={"best_of": 3})
    assert [(each.index, each.message.content) for each in reply.choices] == [
        (0, GOOD),
        (1, BAD),
        (2, "The answer is 5"),
    ]


def test_earlier_turns_and_tools_reach_the_policy_and_only_the_new_reply_is_scored(url, policy):
    policy.says(calling('{"a": 7, "b": 77}'), calling('{"a": 2, "b": 3}'))
    messages = [*chat()[:-1], {"role": "assistant", "content": BAD}, {"role": "user", "content": "And 2 + 3?"}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    reply = ask(url, messages=messages, tools=tools, tool_choice="auto")
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"a": 2, "b": 3}
    assert (reply.choices[0].finish_reason, reply.prmflow["scores"][0] > 0.5) == ("tool_calls", True)
    assert {name: policy.requests[0][name] for name in ("messages", "tools", "tool_choice")} == {
        "messages": messages,
        "tools": tools,
        "tool_choice": "auto",
    }


@pytest.mark.parametrize("replies", [(BAD, GOOD), (calling('{"a": 77}'), calling('{"a": 2}'))], ids=["text", "call"])
def test_a_stream_adds_up_to_the_same_reply(url, policy, replies):
    policy.says(*replies)
    whole = ask(url)
    policy.says(*replies)
    options = {"model": "tiny", "messages": QUESTION, "stream_options": {"include_usage": True}}
    with client_of(url).chat.completions.stream(**options) as stream:
        final = stream.get_final_completion()
    own, expected = final.choices[0], whole.choices[0]
    assert (own.message.content, own.finish_reason, final.usage) == (
        expected.message.content,
        expected.finish_reason,
        whole.usage,
    )
    assert [each.function.arguments for each in own.message.tool_calls or []] == [
        each.function.arguments for each in expected.message.tool_calls or []
    ]
    assert not any("stream" in each for each in policy.requests)


def test_a_chat_past_the_reward_models_context_gets_the_majority_and_says_so(url, policy):
    policy.says(GOOD, BAD, BAD)
    reply = ask(url, messages=[{"role": "user", "content": "5 + " * 500}])
    assert reply.choices[0].message.content == BAD
    assert (reply.prmflow["scores"], reply.prmflow["unscored"]) == ([None], reply.prmflow["samples"])


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"extra_body": {"best_of": 17}}, 400, "`best_of`.*16"),
        ({"n": 17}, 400, "`n`.*16"),
        ({"messages": []}, 400, "`messages`"),
        ({"extra_body": {"api_base": "elsewhere", "api_key": "mine"}}, 400, "api_base, api_key"),
        ({"extra_body": {"baseUrl": "elsewhere", "chat_template": "{{ 1 }}"}}, 400, "baseUrl, chat_template"),
        ({"extra_body": {"routing": [{"hf_token": "mine"}], "via": "http://127.0.0.1"}}, 400, "routing, via"),
        ({"messages": [{"role": "user", "content": "5" * 100_000}]}, 413, "100000"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape_before_any_sampling(url, policy, options, status, words):
    policy.says(GOOD)
    with pytest.raises(openai.APIStatusError) as refusal:
        ask(url, **options)
    assert (refusal.value.status_code, refusal.value.type, policy.requests) == (status, "invalid_request_error", [])
    assert re.search(words, refusal.value.body["message"])


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        (({"error": {"message": f"Too long for {POLICY_KEY}", "code": 400}}, 400), 400, "Too long for ..."),
        (({"object": "error", "message": "No such model"}, 404), 404, "No such model"),
        (({"error": {"message": "Slow down"}}, 429), 429, "Slow down"),
        (({"error": f"Bad key {POLICY_KEY}"}, 401), 502, "key"),
        (({"choices": []}, 200), 502, "chat completion"),
        (({}, 307, {"Location": "/v1/models"}), 502, "307"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_the_policys_failures_keep_their_meaning_and_never_show_its_key(url, policy, failure, status, words, stream):
    policy.says(failure=failure)
    with pytest.raises(openai.APIStatusError) as refusal:
        ask(url, stream=stream)
    assert (refusal.value.status_code, words in refusal.value.body["message"]) == (status, True)
    assert POLICY_KEY not in refusal.value.response.text


def test_the_client_is_told_how_long_the_policy_wants_it_to_wait(url, policy):
    policy.says(failure=({"error": {"message": "Slow down"}}, 429, {"Retry-After": "7"}))
    with pytest.raises(openai.RateLimitError) as refusal:
        ask(url)
    assert refusal.value.response.headers["Retry-After"] == "7"


def test_models_are_the_policys_and_need_the_key(url):
    assert [each.id for each in client_of(url).models.list()] == ["tiny"] == [client_of(url).models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError) as refusal:
        client_of(url).models.retrieve("some/other")
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError) as refusal:
        client_of(url, key="other").models.list()
    assert refusal.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("127.0.0.1:8001", None, 4, "best_of_n"), "--policy-url.*127.0.0.1:8001"),
        (("http://me:secret@127.0.0.1", None, 4, "best_of_n"), "^(?!.*secret)--policy-url.*--policy-key-variable"),
        (("http://127.0.0.1", "NO_SUCH_VARIABLE", 4, "best_of_n"), "^(?!.*--policy-url).*--policy-key-variable"),
        (("http://127.0.0.1", None, 4, "vote"), "--selection.*best_of_n.*'vote'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        PolicyOptions(*options)


def test_a_server_does_not_take_itself_for_the_policy():
    own = PolicyOptions(f"http://localhost:{(port := free_port())}/v1", None, 4, "best_of_n")
    with pytest.raises(InputError, match="--policy-url"):
        serve(ModelChoice(None, "unused"), ServerOptions("127.0.0.1", port, None, 5, 1000, 64, own))
