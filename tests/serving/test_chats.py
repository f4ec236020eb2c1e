"""The routes on chats and on responses that are not cut into steps."""

import asyncio
import json

import pytest
from fastapi.testclient import TestClient

from prmflow.core.steps import MARK
from prmflow.model.scores import ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.commands import in_process
from support.logs import TOOLS, call, chat, write_rows
from support.reward_models import save_random
from support.tiny import tiny_classifier

ASKS = {"role": "user", "content": "Why?"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    place = tmp_path_factory.mktemp("served")
    tiny_classifier(max_position_embeddings=300).save_pretrained(place)
    tokenizer.save_pretrained(place)
    ScoringConfig(aggregation="min", steps="paragraph").save(place)
    return place


@pytest.fixture(scope="module")
def client(folder):
    host = Host(asyncio.run(load(ModelChoice(None, str(folder)))))
    with TestClient(make_app(host, None, max_bytes=10**6)) as client:
        yield client


def test_the_route_answers_as_the_command_does(client, folder):
    rows = [{"problem": "Why?", "response": "a\nb\n\nc"}, {"messages": chat(), "tools": TOOLS}]
    rows.append({"system": "Be long.", "messages": chat()[1:], "functions": TOOLS})
    rows.append({"messages": chat(price="3, " * 5000)})
    printed = in_process("score", write_rows(folder / "rows.jsonl", rows), "--model", folder, cwd=folder)
    for row, expected in zip(rows, map(json.loads, printed.splitlines()), strict=True):
        reply = client.post("/v1/score", json=row).json()
        assert reply["scores"] == pytest.approx(expected["scores"], abs=1e-5)
        assert (reply["steps"], reply["unscored"]) == (expected["steps"], expected["unscored"])
        assert reply["turns"] == [pytest.approx(turn, abs=1e-5) for turn in expected.get("turns", [])]
    assert (len(reply["unscored"]), reply["score"], expected["score"]) == (2, None, None)


@pytest.mark.parametrize(("max_tokens", "is_read"), [(None, True), (4096, False)])
def test_the_server_reads_as_far_as_the_model_unless_it_is_capped(tmp_path, tokenizer, max_tokens, is_read):
    model = asyncio.run(load(ModelChoice(None, save_random(tmp_path, tokenizer, context=8192))))
    step = "So 2 + 3 = 5. " * 20
    steps = [step] * (5000 // len(tokenizer.encode(step)) + 1)
    with TestClient(make_app(Host(model, max_tokens), None, max_bytes=10**6)) as client:
        reply = client.post("/v1/score", json={"problem": "Why?", "response": "\n".join(steps)}).json()
        assert (reply["score"] is not None, not reply["unscored"]) == (is_read, is_read)
        assert client.post("/v1/score", json={"problem": "Why?", "steps": steps * 2}).status_code == 413


def test_context_travels_beside_the_steps_and_the_mark_hides_nothing(client):
    def scores(route, body):
        reply = client.post(f"/v1/{route}", json=body).json()
        return reply["scores"] if route == "score" else reply["probabilities"][0]["positive"]

    plain = scores("score", {"problem": "Why?", "steps": ["No. So 6."]})
    marked = {"problem": "Why?", "steps": [f"No. {MARK}So 6."]}
    assert scores("score", marked) == scores("probabilities", {"solutions": [marked]}) == plain
    beside = {"problem": "Why?", "steps": ["So 6."], "contexts": ["", "User: Well?\nAssistant: "]}
    messages = [ASKS | {"content": "Why?"}, ASKS | {"content": "Well?"}, {"role": "assistant", "content": "So 6."}]
    assert scores("probabilities", {"solutions": [beside]}) == scores("score", {"messages": messages})


def test_candidates_that_were_not_read_whole_are_not_ranked_by_their_beginnings(client):
    long = [f"{opening}\n\n" + "So 6. " * 500 for opening in ("6.", "2 * 3.", "No.")]
    for candidates in (long, long[::-1]):
        ranking = client.post("/v1/rerank", json={"problem": "Why?", "candidates": candidates}).json()["ranking"]
        assert [(each["index"], each["score"]) for each in ranking] == [(0, None), (1, None), (2, None)]


def test_candidates_are_ranked_by_their_own_steps_and_a_cut_one_comes_last(client):
    calling = {"role": "assistant", "tool_calls": [call("price", "{}")]}
    body = {"messages": chat()[:-1], "candidates": ["6.\n\n" + "So 6. " * 500, "2 * 3.\n\nSo 6.", calling]}
    ranking = client.post("/v1/rerank", json=body).json()["ranking"]
    by_index = {each["index"]: each for each in ranking}
    whole = client.post("/v1/score", json={"messages": chat(reply="2 * 3.\n\nSo 6.")}).json()
    assert by_index[1]["turns"] == [pytest.approx(whole["turns"][-1], abs=1e-5)]
    assert by_index[1]["scores"] == pytest.approx(whole["scores"][1:], abs=1e-5)
    assert (by_index[2]["steps"], ranking[-1]["index"], len(ranking[-1]["unscored"])) == (["Call price({})"], 0, 1)


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("score", {"problem": "Why?"}, 422, "`response`"),
        ("score", {"messages": [ASKS]}, 422, "assistant"),
        ("score", {"messages": [{"role": "robot"}]}, 422, "'robot'"),
        ("score", {"problem": "Why? " * 500, "response": "So."}, 413, "300"),
        ("rerank", {"messages": [ASKS], "candidates": [["a", "b"]]}, 422, "`problem`"),
        ("rerank", {"messages": chat(), "candidates": ["a", ""]}, 422, "candidates[1]: "),
    ],
)
def test_a_bad_chat_is_refused_with_the_cause(client, route, body, status, cause):
    reply = client.post(f"/v1/{route}", json=body)
    assert (reply.status_code, cause in reply.text) == (status, True)
