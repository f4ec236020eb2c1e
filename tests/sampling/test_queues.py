import asyncio

import pytest

from prmflow.config.params import Params
from prmflow.core.errors import RunError
from prmflow.core.tree import ROOT, Rollout
from prmflow.data.builtin import builtin_problems
from prmflow.model.servers import endpoint
from prmflow.model.servers.endpoint import Replica
from prmflow.sampling import journal, sampler
from prmflow.sampling.journal import Journal
from prmflow.workspace.models import open_sampler
from support.queueing import Queueing
from support.server import serving

PROBLEMS = builtin_problems(8)


def sample(server, problems, *counts, folder=None, **runtime):
    """Each problem's samples, drawn in a round for each of `counts`."""

    async def run():
        params = Params(policy={"model": "policy"}, runtime={"urls": [server.url], "retry_seconds": 0} | runtime)
        async with open_sampler(params, folder) as policy:
            for count in counts:
                drawn = await asyncio.gather(*(policy.sample(each, ROOT, range(count)) for each in problems))
        return drawn

    return asyncio.run(run())


def test_no_request_fails_in_a_queue_that_is_longer_than_the_time_limit():
    with serving("policy", Queueing, seconds=0.3) as server:
        drawn = sample(server, PROBLEMS, 1860, request_seconds=2, concurrency=512)
    assert [[each.visit for each in own] for own in drawn] == [list(range(1860))] * len(PROBLEMS)
    assert sum(request["n"] for request in server.requests) == 1860 * len(PROBLEMS)
    assert (server.abandoned, max(request["n"] for request in server.requests)) == (0, sampler.SAMPLES_PER_REQUEST)
    assert server.running < server.most_queued <= endpoint.SEQUENCES_IN_FLIGHT


def test_a_server_that_answers_nothing_for_long_is_judged_by_its_count_of_tokens():
    with serving("policy", Queueing, running=1, seconds=0.1) as server:
        assert len(sample(server, PROBLEMS[:1], 25, request_seconds=1)[0]) == 25
        server.is_stuck = True
        with pytest.raises(RunError, match=rf"{server.url} .*\b1 s\b"):
            sample(server, PROBLEMS[:1], 1, request_seconds=1)
        server.is_stuck = False


def test_each_problem_stays_on_one_replica_and_all_replicas_work():
    with serving("policy", Queueing, replicas=4) as server:
        sample(server, PROBLEMS, 200, 201)
    assert {rank: len(prompts) for rank, prompts in server.prompts.items()} == dict.fromkeys("0123", 2)


def test_samples_are_the_same_however_they_were_split_into_requests(tmp_path, monkeypatch):
    with serving("policy", Queueing, seconds=0) as server:
        split = sample(server, PROBLEMS[:1], 150)
        with monkeypatch.context() as patch:
            patch.setattr(sampler, "SAMPLES_PER_REQUEST", 1000)
            assert sample(server, PROBLEMS[:1], 100, folder=tmp_path)[0] == split[0][:100]
        server.requests.clear()
        assert sample(server, PROBLEMS[:1], 150, folder=tmp_path) == split
    assert [request["n"] for request in server.requests] == [50]


def test_small_requests_do_not_overtake_a_large_one_that_waits():
    async def send(sequences):
        async with replica.room_for(sequences):
            sent.append(sequences)
            await asyncio.sleep(0.01)

    async def run():
        await asyncio.gather(*map(send, sizes))

    replica, sizes, sent = Replica(None), [1, endpoint.SEQUENCES_IN_FLIGHT + 1, 2, 3], []
    asyncio.run(run())
    assert (sent, replica.load) == (sizes, 0)


def test_a_cancelled_request_gives_its_room_back():
    async def hold(sequences):
        async with replica.room_for(sequences):
            await asyncio.Event().wait()

    async def run():
        tasks = [asyncio.create_task(hold(endpoint.SEQUENCES_IN_FLIGHT)) for _ in range(3)]
        await asyncio.sleep(0)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        async with asyncio.timeout(5), replica.room_for(endpoint.SEQUENCES_IN_FLIGHT):
            return replica.load

    replica = Replica(None)
    assert asyncio.run(run()) == endpoint.SEQUENCES_IN_FLIGHT


def test_open_journals_are_bounded_by_their_bytes_and_closed_ones_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "OPEN_BYTES", 25_000)
    journals, rollout = Journal(tmp_path, "policy"), Rollout(ROOT, ("x" * 10_000,), "finished", 1, "policy", 0)
    for problem in PROBLEMS:
        journals.add(problem, [rollout])
    assert len(journals._journals) == 2
    assert [journals.get(problem, (ROOT, 0, False)) for problem in PROBLEMS] == [rollout] * len(PROBLEMS)
