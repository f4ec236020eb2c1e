"""The routes and the batching, in this process. tests/operations has the server itself."""

import asyncio
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from prmflow import RewardModel
from prmflow.model.batcher import BadSolutionError
from prmflow.model.scores import ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.scorers import holding
from support.tiny import tiny_classifier

PROBLEM, CANDIDATES = "What is 2 + 3?", [["2 + 3 = 5.", "The answer is 5."], ["2 + 3 = 6.", "So 6."], ["Five."]]
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    place = tmp_path_factory.mktemp("served")
    tiny_classifier().save_pretrained(place)
    tokenizer.save_pretrained(place)
    ScoringConfig().save(place)
    return str(place)


async def hosted(folder):
    return Host(await load(ModelChoice(None, folder)), max_tokens=64)


@pytest.fixture(scope="module")
def client(folder):
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        yield stack.enter_context(TestClient(make_app(runner.run(hosted(folder)), "sesame", max_bytes=10_000)))


def test_scores_and_ranks_are_the_models(client, folder):
    expected = RewardModel.load(folder).score_many((PROBLEM, steps) for steps in CANDIDATES)
    scored = client.post("/v1/score", json={"problem": PROBLEM, "steps": CANDIDATES[0]}, headers=KEY).json()
    assert (scored["model"], scored["scores"]) == (folder, pytest.approx(expected[0].scores, abs=1e-5))
    ranked = client.post("/v1/rerank", json={"problem": PROBLEM, "candidates": CANDIDATES}, headers=KEY).json()
    order = sorted(range(3), key=lambda index: -expected[index].score)
    assert ([each["index"] for each in ranked["ranking"]], ranked["best"]) == (order, order[0])


@pytest.mark.parametrize(
    ("request_parts", "status"),
    [
        ({"json": {"problem": PROBLEM, "steps": ["5"]}, "headers": {}}, 401),
        ({"json": {"problem": PROBLEM, "steps": ["5"]}, "headers": {"Authorization": "Bearer other"}}, 401),
        ({"json": {"problem": PROBLEM, "steps": "5"}}, 422),
        ({"json": {"problem": " ", "steps": ["5"]}}, 422),
        ({"json": {"problem": PROBLEM, "steps": ["5"] * 1025}}, 422),
        ({"content": b'{"problem": "\\ud800", "steps": ["5"]}'}, 422),
        ({"json": {"problem": PROBLEM, "steps": ["5 + " * 100]}}, 413),
        ({"content": iter([b" " * 6000] * 2)}, 413),
    ],
)
def test_a_bad_request_is_refused(client, request_parts, status):
    headers = KEY | {"Content-Type": "application/json"}
    assert client.post("/v1/score", **{"headers": headers} | request_parts).status_code == status


def test_health_and_the_api_page_need_no_key(client):
    assert client.get("/health").json()["status"] == "ok"
    assert client.get("/docs").status_code == 200
    assert client.get("/openapi.json").json()["paths"].keys() == {
        "/v1/score",
        "/v1/rerank",
        "/v1/probabilities",
        "/v1/reward",
        "/metrics",
        "/health",
    }


def test_a_candidate_that_is_too_long_is_named(client):
    body = {"problem": PROBLEM, "candidates": [*CANDIDATES, ["5 + " * 100]]}
    reply = client.post("/v1/rerank", json=body, headers=KEY)
    assert reply.status_code == 413
    assert reply.json()["detail"].startswith("candidates[3]: ")
    assert "64" in reply.text


def test_requests_share_a_batch_and_one_that_is_too_long_fails_alone(folder):
    async def run():
        host = await hosted(folder)
        asked = [host.score([(PROBLEM, steps)]) for steps in (*CANDIDATES, ["5 + " * 100])]
        async with holding(host, until_waiting=len(CANDIDATES)):
            replies = asyncio.gather(*asked, return_exceptions=True)
        return host, await replies

    host, (*replies, refusal) = asyncio.run(run())
    assert [len(reply.results[0]["scores"]) for reply in replies] == [2, 2, 1]
    assert (host.batches, type(refusal)) == (2, BadSolutionError)
