import asyncio
import multiprocessing
import os
import signal
from functools import partial

import pytest

from prmflow.config.hub import ModelSource
from prmflow.config.params import Params
from prmflow.core.errors import RunError
from prmflow.data.builtin import builtin_problems
from prmflow.hardware.layout import Placement
from prmflow.model.local import load_incremental, open_replicas
from prmflow.workspace.models import folder_scorer
from support.tiny import tiny_classifier

BATCHES = [[(each.question, each.extra["steps"][:end]) for end in (1, 2, 9)] for each in builtin_problems(7)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    """In a public layout, which a loader remarks on."""
    tiny_classifier().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    return folder


async def positives(scorer):
    results = await asyncio.gather(*map(scorer.probabilities, BATCHES))
    return [score for batch in results for each in batch for score in each.positive]


def test_two_workers_give_the_scores_of_one_and_a_death_is_an_error(model, capsys):
    before = set(multiprocessing.active_children())

    async def run():
        async with folder_scorer(model, Params()) as alone:
            expected = await positives(alone)
        capsys.readouterr()
        async with folder_scorer(model, Params(runtime={"processes": 2})) as both:
            assert await positives(both) == pytest.approx(expected, abs=1e-6)
            assert [queue.batches for queue in both.queues] == [4, 3]
            assert capsys.readouterr().err.count("token_classifier") == 1

            _, second = sorted(set(multiprocessing.active_children()) - before, key=lambda each: each.pid)
            os.kill(second.pid, signal.SIGKILL)
            with pytest.raises(RunError, match=r"runtime\.processes"):
                await positives(both)

    asyncio.run(run())
    assert set(multiprocessing.active_children()) <= before


def test_two_workers_give_the_incremental_scores_of_one(model):
    async def scores(placement):
        async with open_replicas(partial(load_incremental, ModelSource(str(model), "main", "")), placement) as scorer:
            return await positives(scorer)

    one, two = (
        asyncio.run(scores(each)) for each in (Placement([None], is_this_process=True), Placement([None, None]))
    )
    assert two == pytest.approx(one, abs=1e-5)
