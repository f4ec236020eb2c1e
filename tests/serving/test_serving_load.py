"""The server on a socket, with a model that is kept busy, requests that are huge, and clients that go."""

import asyncio
import json
import socket
import threading
import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import pytest
import uvicorn

from prmflow import InputError
from prmflow.model.batcher import Batcher
from prmflow.model.encoder import Encoder, require_fit
from prmflow.model.published import LAYOUTS
from prmflow.model.scores import Framing, ScoringConfig, StepProbabilities
from prmflow.serving import host as host_module
from prmflow.serving.host import Host, ServedModel
from prmflow.serving.routes import make_app

HUGE = "She has 12 marbles. " * 95_000
LIMIT = 4096


class Watched:
    """A tokenizer that notes how much it is given, and on which threads."""

    def __init__(self, tokenizer):
        self._tokenizer, self.characters, self.threads = tokenizer, 0, set()

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def __call__(self, text, **options):
        self.characters += len(text)
        self.threads.add(threading.current_thread())
        return self._tokenizer(text, **options)

    def encode(self, text, **options):
        return self(text, **options)["input_ids"]


class Held:
    """A backend whose batches end only once it is released."""

    scoring, context = ScoringConfig(), None

    def __init__(self, tokenizer):
        self.tokenizer = Watched(tokenizer)
        self.layout, self.released, self.batches = Encoder(self.tokenizer, self.scoring), asyncio.Event(), []
        self.tokenizer.threads.clear()

    async def probabilities(self, solutions):
        self.batches.append([problem for problem, _ in solutions])
        await self.released.wait()
        return [StepProbabilities([0.75] * len(steps), []) for _, steps in solutions]


def hosting(backend):
    return Host(ServedModel("held", None, Batcher(backend), backend.layout, None, AsyncExitStack()), LIMIT)


def queue_of(host):
    return host.model.batcher.queues[0]


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def busy_server(tokenizer):
    """Its model is at work on a first request, which must be answered in the end."""
    host = hosting(backend := Held(tokenizer))
    server = uvicorn.Server(uvicorn.Config(make_app(host, None, 2**21), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, serving = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=120) as client:
                first = asked(client, "first")
                await until(lambda: backend.batches)
                yield host, client
                backend.released.set()
                assert (await first).json()["scores"] == [0.75]
        finally:
            backend.released.set()
            server.should_exit = True
            await serving


def asked(client, problem, step="5"):
    return asyncio.create_task(client.post("/v1/score", json={"problem": problem, "steps": [step]}))


def test_a_huge_step_is_refused_while_the_model_works_with_little_of_it_read_and_none_on_the_event_loop(tokenizer):
    async def run():
        async with busy_server(tokenizer) as (host, client):
            return await asked(client, "Why?", HUGE), queue_of(host).backend.tokenizer

    reply, watched = asyncio.run(run())
    assert (reply.status_code, str(LIMIT) in reply.text) == (413, True)
    assert watched.characters < len(HUGE) / 20
    assert threading.main_thread() not in watched.threads


def test_those_who_wait_share_a_batch_and_a_client_that_has_gone_is_left_out(tokenizer):
    async def run():
        async with busy_server(tokenizer) as (host, client):
            stays, goes, stays_too = (asked(client, problem) for problem in ("stays", "goes", "stays too"))
            await until(lambda: len(queue_of(host).waiting) == 3)
            goes.cancel()
            await until(lambda: host.unanswered == 3)
            queue_of(host).backend.released.set()
            assert [(await each).status_code for each in (stays, stays_too)] == [200, 200]
        return host

    host = asyncio.run(run())
    assert [sorted(batch) for batch in queue_of(host).backend.batches] == [["first"], ["stays", "stays too"]]
    assert host.unanswered == 0


def test_a_client_that_goes_while_its_batch_is_scored_harms_no_other(tokenizer):
    async def run():
        host = hosting(backend := Held(tokenizer))
        goes = asyncio.create_task(host.score([("goes", ["5"])]))
        await until(lambda: backend.batches)
        stays = asyncio.create_task(host.score([("stays", ["5"])]))
        await until(lambda: queue_of(host).waiting)
        goes.cancel()
        backend.released.set()
        return await asyncio.wait_for(stays, 120)

    assert asyncio.run(run()).results[0]["scores"] == [0.75]


def test_a_full_queue_turns_a_request_away(tokenizer, monkeypatch):
    async def run():
        async with busy_server(tokenizer) as (_, client):
            return await asked(client, "second")

    monkeypatch.setattr(host_module, "MAX_WAITING", 1)
    reply = asyncio.run(run())
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")


def test_a_body_full_of_bad_steps_gets_a_short_reply_that_says_where(tokenizer):
    async def run():
        async with busy_server(tokenizer) as (_, client):
            body = json.dumps({"problem": "Why?", "candidates": [["5"], *[[0] * 1024] * 255]})
            return await client.post("/v1/rerank", content=body, headers={"Content-Type": "application/json"})

    reply = asyncio.run(run())
    assert (reply.status_code, len(reply.content) < 4000) == (422, True)
    assert [each["loc"] for each in reply.json()["detail"]] == [["body", "candidates", n, 0] for n in range(1, 21)]


LAYOUTS_OF = LAYOUTS | {
    name: lambda tokenizer, scoring=scoring: Encoder(tokenizer, scoring)
    for name, scoring in {
        "full": ScoringConfig(),
        "next_thought": ScoringConfig(view="next_thought"),
        "frozen": ScoringConfig(readout="both", prompt=Framing("Problem: ", "\n", "Right?")),
    }.items()
}


@pytest.mark.parametrize("layout", LAYOUTS_OF)
@pytest.mark.parametrize("solution", [(HUGE, ["5"]), ("Why?", [HUGE]), ("Why?", [HUGE[n:1900] for n in range(1000)])])
def test_under_any_layout_little_of_a_huge_solution_is_tokenised(tokenizer, layout, solution):
    watched = Watched(tokenizer)
    with pytest.raises(InputError, match=str(LIMIT)):
        require_fit(LAYOUTS_OF[layout](watched), *solution, LIMIT)
    assert watched.characters < len(HUGE) / 20


@pytest.mark.parametrize("layout", LAYOUTS_OF)
def test_the_limit_is_exact(tokenizer, layout):
    own, solution = LAYOUTS_OF[layout](tokenizer), ("Why?", [HUGE[:5000], "So 5.", HUGE[:5000]])
    length = max(len(each.tokens) for each in own.encode(*solution))
    require_fit(own, *solution, length)
    with pytest.raises(InputError, match=str(length - 1)):
        require_fit(own, *solution, length - 1)


@pytest.mark.parametrize(
    ("scoring", "steps"),
    [
        (ScoringConfig(thinking="hidden"), [HUGE[:100_000], "</think>So 5."]),
        (ScoringConfig(view="math"), [HUGE[:100_000]]),
        (ScoringConfig(view="last_expression"), ["Thought: So.\nMath: " + "1 + " * 100] * 1000),
        (ScoringConfig(view="next_thought"), ["Thought: So.\nMath: " + "1 + " * 25_000]),
        (ScoringConfig(), ["5" + " " * 100_000]),
    ],
)
def test_what_the_model_does_not_read_is_not_counted_and_is_not_kept(tokenizer, scoring, steps):
    encoder = Encoder(tokenizer, scoring)
    tracemalloc.start()
    try:
        require_fit(encoder, "Why?", [f" {step}" for step in steps], LIMIT)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 100_000
