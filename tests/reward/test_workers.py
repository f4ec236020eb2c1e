import asyncio
import multiprocessing
import os
import signal

import pytest

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.data.builtin import builtin_problems
from prmflow.inference.source import ModelSource
from prmflow.pipeline.scorer import folder_scorer
from prmflow.planning.places import Places
from prmflow.reward.live import open_live_scorer
from prmflow.reward.protocol import probabilities_of_batches
from support.tiny import tiny_classifier

BATCHES = [[(each.question, each.extra["steps"][:end]) for end in (1, 2, 9)] for each in builtin_problems(7)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    """In a public layout, which a loader remarks on."""
    tiny_classifier().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    return folder


def test_two_workers_give_the_scores_of_one_and_a_death_is_an_error(model, capsys):
    before = set(multiprocessing.active_children())
    with folder_scorer(model, Params()) as alone:
        expected = [
            [pytest.approx(each.positive, abs=1e-6) for each in alone.probabilities(batch)] for batch in BATCHES
        ]
    capsys.readouterr()
    with folder_scorer(model, Params(runtime={"processes": 2})) as both:
        assert [[each.positive for each in own] for own in probabilities_of_batches(both, BATCHES)] == expected
        assert capsys.readouterr().err.count("has no prmflow.json") == 1
        with pytest.raises(InputError, match="a list of strings"):
            both.probabilities([("A question", "no list")])

        _, second = sorted(set(multiprocessing.active_children()) - before, key=lambda each: each.pid)
        os.kill(second.pid, signal.SIGKILL)
        with pytest.raises(RunError, match="A scoring process died"):
            list(probabilities_of_batches(both, BATCHES))
    assert set(multiprocessing.active_children()) <= before


def test_two_workers_give_the_live_scores_of_one(model):
    async def scores(places):
        async with open_live_scorer(ModelSource(str(model), "main", "the model"), places) as scorer:
            scored = await asyncio.gather(*(scorer.score(*each) for batch in BATCHES for each in batch))
        return [score for each in scored for score in each.scores]

    one, two = (asyncio.run(scores(each)) for each in (Places([None], is_this_process=True), Places([None, None])))
    assert two == pytest.approx(one, abs=1e-5)
