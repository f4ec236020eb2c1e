import asyncio
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from prmflow.config.hub import ModelSource, start_lock
from prmflow.config.params import Params, RuntimeParams
from prmflow.core.errors import InputError, RunError
from prmflow.core.tree import ROOT
from prmflow.data.builtin import builtin_problems
from prmflow.model.servers import endpoint
from prmflow.model.servers.pool import server_command
from prmflow.workspace.models import open_sampler
from support import server as stand_in
from support.server import serving

PROBLEMS = builtin_problems(12)
PYTHON = shlex.quote(sys.executable)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.01)


@pytest.fixture
def server():
    with serving("policy") as running:
        yield running


def sample(problems=PROBLEMS[:1], policy=None, **runtime):
    async def run():
        params = Params(policy={"model": "policy"} | (policy or {}), runtime=runtime)
        async with open_sampler(params.in_workspace(Path.cwd())) as sampler:
            return [await sampler.sample(each, ROOT, visits) for each in problems for visits in (range(2), range(2, 4))]

    return [rollout for group in asyncio.run(run()) for rollout in group]


def stand_ins():
    return [child for child in psutil.Process().children(recursive=True) if stand_in.__file__ in child.cmdline()]


def test_every_sampling_setting_is_sent_and_the_key_comes_from_its_variable(server, monkeypatch):
    monkeypatch.setenv("POLICY_KEY", "secret")
    rollouts = sample(urls=[f"{server.url}/v1/"], api_key_variable="POLICY_KEY")
    assert [each.end for each in rollouts] == ["finished"] * 4
    assert server.requests[0].keys() >= {"temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"}
    assert server.keys == ["Bearer secret"] * 2


def test_a_sample_cut_by_the_limit_is_unknown(server):
    rollouts = sample(policy={"max_tokens": 3}, urls=[server.url])
    assert {(each.end, each.correct, each.tokens) for each in rollouts} == {("cut", None, 3)}


def test_each_problem_stays_on_one_of_several_servers(server):
    with serving("policy") as other:
        sample(PROBLEMS, urls=[server.url, other.url])
    first, second = ({request["prompt"] for request in each.requests} for each in (server, other))
    assert first
    assert second
    assert not first & second


def test_passing_failures_are_retried_and_lasting_ones_are_not_wrong_answers(server, monkeypatch):
    expected = sample(urls=[server.url])
    server.failures = [500, 429, "abort", "silence"]
    assert sample(urls=[server.url], request_seconds=1) == expected
    assert server.failures == []
    server.failures = [503] * 1000
    monkeypatch.setenv("POLICY_KEY", "secret")
    with pytest.raises(RunError, match=rf"{server.url} .*503.*planted failure for Bearer") as caught:
        sample(urls=[server.url], retry_seconds=0.2, api_key_variable="POLICY_KEY")
    assert caught.type is RunError
    assert "secret" not in str(caught.value)


def across_an_outage(server, others=(), back_as=None):
    """Samples one problem, loses `server`, and samples all. With `back_as`, it returns with that model behind it."""

    async def run():
        urls = [each.url for each in (server, *others)]
        async with open_sampler(
            Params(policy={"model": "policy"}, runtime={"urls": urls}).in_workspace(Path.cwd())
        ) as sampler:
            await sampler.sample(PROBLEMS[0], ROOT, range(4))
            server.is_down, server.back_as = True, back_as
            return await asyncio.gather(*(sampler.sample(each, ROOT, range(4)) for each in PROBLEMS))

    return [rollout for group in asyncio.run(run()) for rollout in group]


def test_sampling_survives_the_loss_of_one_server_and_a_restart_of_the_only_one(server):
    expected = sample(PROBLEMS, urls=[server.url])
    assert across_an_outage(server, back_as="policy") == expected
    with serving("policy") as other:
        assert across_an_outage(server, [other]) == expected
        assert sample(PROBLEMS, urls=[server.url, other.url]) == expected


def test_a_server_that_comes_back_with_other_weights_is_refused(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_lock(tmp_path)
    with pytest.raises(InputError, match=r"/newer.*policy\.revision"):
        across_an_outage(server, back_as="/newer")
    assert len(server.requests) == 1
    assert sample(policy={"revision": "newer"}, urls=[server.url])[0].policy.startswith("policy@newer")


def test_a_refused_key_stops_at_once(server):
    server.failures = [401, 401]
    with pytest.raises(InputError, match="api_key_variable"):
        sample(urls=[server.url])
    assert server.failures == [401]


def test_a_server_with_another_model_is_refused(server):
    with pytest.raises(InputError, match=rf"{server.url} .*\bpolicy\b.*policy\.model.*\bother\b"):
        sample(policy={"model": "other"}, urls=[server.url])


def test_a_server_is_started_for_the_work_and_stopped_after_it(backbone):
    rollouts = sample(
        policy={"model": backbone}, engine="vllm", vllm_command=f"{PYTHON} {shlex.quote(stand_in.__file__)} serve"
    )
    assert len(rollouts) == 4
    assert stand_ins() == []


def test_a_server_that_dies_at_start_shows_its_last_words(backbone):
    with pytest.raises(RunError, match=r"(?s)\b1\b.*runtime\.vllm_command.*NO MEMORY"):
        sample(policy={"model": backbone}, engine="vllm", vllm_command=f"""{PYTHON} -c 'exit("no memory".upper())'""")


def test_a_missing_vllm_names_the_remedies(backbone):
    with pytest.raises(InputError, match=r"no-such-vllm.*runtime\.engine"):
        sample(policy={"model": backbone}, engine="vllm", vllm_command="no-such-vllm serve")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("env vllm serve -dp 2", "env vllm serve m -dp 2"),
        ("env python -m api_server", "env python -m api_server --model m"),
    ],
)
def test_the_model_goes_where_the_command_wants_it(command, expected):
    words = server_command(RuntimeParams(vllm_command=command), ModelSource("m", "main", "policy.model"))
    assert " ".join(words).startswith(expected)
    assert " ".join(words).endswith("--revision main")
