"""The commands score through a running `prmflow serve` as they do with the model itself."""

import asyncio
import json
from dataclasses import replace

import pytest

from prmflow import RewardModel
from prmflow.core.errors import InputError, RunError
from prmflow.core.processes import free_port
from prmflow.model.scores import ScoringConfig
from prmflow.model.servers.prmflow_backend import KEY_VARIABLE, open_remote
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host, OverloadedError
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.commands import in_process
from support.listening import listening
from support.tiny import tiny_classifier

ROWS = [{"problem": f"What is {n} + 3?", "steps": [f"{n} + 3 = 5.", "So 5."], "label": n % 3 - 1} for n in range(40)]


@pytest.fixture(scope="module")
def served(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("served")
    tiny_classifier(num_labels=3).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ScoringConfig(aggregation="product", threshold=0.66).save(folder)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    host = Host(asyncio.run(load(ModelChoice(None, str(folder)))), max_tokens=64)
    with listening(make_app(host, "sesame", 2**21)) as url:
        yield folder, url, host


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sesame")


def test_score_and_evaluate_give_the_models_own_results(served):
    folder, url, _ = served
    own, remote = (in_process("score", "rows.jsonl", "--model", model, cwd=folder) for model in (folder, url))
    for mine, theirs in zip(*(map(json.loads, each.splitlines()) for each in (own, remote)), strict=True):
        assert theirs == {name: pytest.approx(value, abs=1e-5) for name, value in mine.items()}
    own, remote = (in_process("evaluate", "rows.jsonl", "--model", model, cwd=folder) for model in (folder, url))
    assert own == remote


def test_a_long_solution_is_read_as_far_as_it_fits_and_a_wrong_key_and_a_missing_server_are_named(served, monkeypatch):
    async def score(url, step="5"):
        async with open_remote(url) as backend:
            return await backend.probabilities([("Why?", ["So.", step])])

    assert [len(each.positive) for each in asyncio.run(score(served[1], "5 + " * 100))] == [1]
    with pytest.raises(RunError, match=(missing := f"http://127.0.0.1:{free_port()}")) as caught:
        asyncio.run(score(missing))
    assert caught.type is RunError
    monkeypatch.setenv(KEY_VARIABLE, "other")
    with pytest.raises(InputError, match=KEY_VARIABLE):
        asyncio.run(score(served[1]))


def test_a_server_that_is_briefly_overloaded_is_asked_again(served, monkeypatch):
    _, url, host = served
    model, failures, score = RewardModel.load(url), [OverloadedError()] * 2, host.score

    async def flaky(*arguments):
        if failures:
            raise failures.pop()
        return await score(*arguments)

    expected = model.score("Why?", ["5"])
    monkeypatch.setattr(host, "score", flaky)
    assert model.score("Why?", ["5"]) == expected
    assert not failures


def test_scores_of_two_versions_are_never_mixed(served, monkeypatch):
    _, url, host = served

    async def run():
        async with open_remote(url) as backend:
            monkeypatch.setattr(host, "model", replace(host.model, version=2))
            await backend.probabilities([("Why?", ["5"])])

    with pytest.raises(RunError, match=rf"{url} .*\bNone\b.*\b2\b"):
        asyncio.run(run())
