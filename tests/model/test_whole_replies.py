"""`finished` and the layout of a reply, through every way of scoring one."""

import asyncio
import json

import pytest
from fastapi.testclient import TestClient

from prmflow import ProcessReward, RewardModel, token_rewards
from prmflow.config.hub import ModelSource
from prmflow.core.splitter import MAX_WORDS, split_sentences
from prmflow.model.local import load_incremental
from prmflow.model.scores import ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.commands import in_process
from support.logs import call, write_rows
from support.reward_models import save_random

QUESTION, STEPS = "What is 2 + 3?", ["Add them.\n", "2 + 3 = 5.\n", "The answer is 5."]
TEXT, ASKS = "".join(STEPS), {"role": "user", "content": QUESTION}


@pytest.fixture(scope="module", params=[None, "tokens"])
def folder(request, tmp_path_factory, tokenizer):
    settings = {"by_sentence": True, "has_finished": True, "thinking": "hidden", "readout": request.param}
    return save_random(tmp_path_factory.mktemp("model"), tokenizer, context=512, **settings)


@pytest.fixture(scope="module")
def model(folder):
    return RewardModel.load(folder)


@pytest.fixture(scope="module")
def scores(model):
    """The scores of the steps alone, and of the whole reply."""
    scored = model.score(QUESTION, STEPS)
    assert scored.score == min(scored.scores) > 0
    assert 0 < scored.finished < 0.95
    return tuple(
        pytest.approx(each, rel=1e-3) for each in (scored.score, scored.score * (1 - (1 - scored.finished) ** 2))
    )


def test_python_counts_finished_for_a_text_or_a_chat(model, scores, tokenizer):
    assert model.score(QUESTION, TEXT).score == scores[1]
    assert model.score_messages([ASKS, {"role": "assistant", "content": TEXT}]).score == scores[1]
    assert ProcessReward(model)([QUESTION], [TEXT]) == [scores[1]]
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert min(token_rewards(model.score(QUESTION, TEXT), ids, tokenizer)) == scores[1]


def test_the_commands_count_it_for_a_response_and_not_for_steps(folder, scores, tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"problem": QUESTION, "steps": STEPS}, {"problem": QUESTION, "response": TEXT}]
    )
    printed = [json.loads(line) for line in in_process("score", rows, "--model", folder, cwd=tmp_path).splitlines()]
    assert tuple(each["score"] for each in printed) == scores
    assert printed[0]["finished"] == pytest.approx(printed[1]["finished"], abs=1e-5)
    rows = write_rows(rows, [{"problem": QUESTION, "response": TEXT}])
    selected = in_process("select", rows, "--model", folder, "--to", "sft", "--min-score", 0, cwd=tmp_path)
    assert json.loads(selected)["score"] == scores[1]


def test_the_server_counts_it_but_not_against_a_candidate_that_calls_a_tool(folder, scores):
    with TestClient(make_app(Host(asyncio.run(load(ModelChoice(None, folder)))), None, max_bytes=10**6)) as client:
        calling = {"role": "assistant", "tool_calls": [call("add", "{}")]}
        ranking = client.post("/v1/rerank", json={"problem": QUESTION, "candidates": [STEPS, TEXT, calling]}).json()[
            "ranking"
        ]
        steps, text, called = sorted(ranking, key=lambda each: each["index"])
        assert (steps["score"], text["score"], called["score"]) == (*scores, min(called["scores"]))
        assert client.post("/v1/score", json={"problem": QUESTION, "response": TEXT}).json()["score"] == scores[1]
        rewarded = client.post("/v1/reward", json={"query": [f"{QUESTION}{TEXT}</s>"], "prompts": [QUESTION]}).json()
        assert rewarded["rewards"] == [scores[1]]


def test_a_search_reads_the_same_steps_and_does_not_count_it(folder, scores):
    scorer = load_incremental(ModelSource(folder, "main", "the model"))
    scorer.probabilities([(QUESTION, STEPS[:2])])
    assert scorer.scoring.read(scorer.probabilities([(QUESTION, STEPS)])[0]).score == scores[0]


def test_thinking_alone_finishes_nothing_and_an_unread_ending_is_unknown(model):
    assert model.score(QUESTION, "<think>Hm.</think>").score == 0
    unread = model.score(QUESTION, "So 2 + 3 = 5.\n" * 200)
    assert (unread.score, unread.finished) == (None, None)


def test_a_model_without_that_output_scores_a_text_as_its_steps(tmp_path, tokenizer):
    scored = RewardModel.load(save_random(tmp_path, tokenizer)).score(QUESTION, TEXT)
    assert (scored.finished, scored.score) == (None, min(scored.scores))


@pytest.mark.parametrize("separator", [" ", "   ", "\t"])
def test_one_line_scores_as_the_product_of_its_sentences_on_lines_of_their_own(model, separator):
    apart, [together] = model.score(QUESTION, STEPS).scores, model.score(QUESTION, TEXT.replace("\n", separator)).scores
    assert together == pytest.approx(apart[0] * apart[1] * apart[2], rel=1e-3)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs $3.50 at Dr. Lee's.", " so 2 cost more!", " Right?\n\n", "Yes"],
        ["1. Add them:\n\\[\nx = 1. Y\n\\]\n", "2. So 5! is 120.\n"],
        ["一加一是二。", "答案是二。\n"],
    ],
)
def test_the_sentence_rule(sentences):
    assert list(ScoringConfig(steps="sentence").splitter("".join(sentences))) == sentences


def test_an_overlong_step_is_cut_for_scoring_and_not_for_labels():
    short, long, run_on = "One. Two.\n", "So it is. " * 20 + "\n", "and so " * MAX_WORDS + "on"
    scoring = ScoringConfig(steps="line", by_sentence=True)
    steps = scoring.split(text := short + long + run_on)
    assert (steps[0], len(steps), "".join(steps)) == (short, 1 + 20 + 3, text)
    assert all(split_sentences(step) == [step] for step in steps[-3:])
    assert scoring.splitter(text) == ScoringConfig(steps="line").split(text) == (short, long, run_on)
