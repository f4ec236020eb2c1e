"""`RewardModel` on texts and chats, through a server, and in another process."""

import asyncio
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from prmflow import InputError, ProcessReward, RewardModel, ScoredText, token_rewards
from prmflow.core.splitter import Splitter
from prmflow.data.chat.conversation import locate
from prmflow.data.chat.solutions import read_solution
from prmflow.hardware.devices import chosen_device
from prmflow.registry.choice import ModelChoice
from prmflow.registry.registration import SCORING_PACKAGES
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.listening import listening
from support.logs import chat
from support.reward_models import save_random

PROBLEM, TEXT = "What is 2 + 3?", "  2 + 3 = 5.\r\n\r\nSo 5 €.\r\nSo 5 €.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_random(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture(scope="module")
def model(folder):
    return RewardModel.load(folder, device="cpu")


def test_a_text_is_scored_as_its_steps_are_and_each_has_its_span(model):
    scored = model.score(PROBLEM, TEXT)
    assert scored.spans == [(2, 12), (16, 23), (25, 32)]
    assert [TEXT[start:end] for start, end in scored.spans] == ["2 + 3 = 5.", "So 5 €.", "So 5 €."]
    assert scored.scores == pytest.approx(model.score(PROBLEM, scored.steps).scores, abs=1e-5)


def test_spans_of_a_chat_are_in_each_messages_content(model):
    messages = chat()
    messages[-1]["reasoning_content"] = "They cost 6."
    scored = model.score_messages(messages)
    found = [
        (messages[index]["content"] or "")[slice(*span)]
        for index, span in zip(scored.messages, scored.spans, strict=True)
    ]
    assert found == ["", "", "2 * 3 = 6.", "They cost 6."]
    assert scored.messages == [2, 4, 4, 4]


def test_a_reply_to_a_chat_has_only_its_own_steps(model):
    *history, reply = chat()
    whole, own = model.score_messages(chat()), model.score(history, reply["content"])
    assert own.scores == pytest.approx(whole.scores[1:], abs=1e-5)
    assert own.spans == whole.spans[1:]


def test_kinds_can_be_mixed_and_keep_their_order(model):
    alone = [model.score(PROBLEM, TEXT), model.score(PROBLEM, ["5"]), model.score_messages(chat())]
    together = model.score_many([(PROBLEM, TEXT), (PROBLEM, ["5"]), chat()])
    assert [each.scores for each in together] == [pytest.approx(each.scores, abs=1e-5) for each in alone]


def test_a_long_text_is_scored_as_far_as_it_fits(model):
    scored = model.score(PROBLEM, "So 5.\n" * 2000)
    assert len(scored.steps) == len(scored.spans) == 2000 - len(scored.unscored) < 100
    assert scored.score is None


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab \t\r\n\ufdd0é", min_size=1), st.sampled_from(["line", "paragraph"]))
def test_spans_cover_the_text_in_order(text, rule):
    text = f"{text}x"
    steps = read_solution({"problem": "Why?", "response": text}, Splitter(rule)).steps
    spans = locate(steps, text)
    assert sorted(edges := [edge for span in spans for edge in span]) == edges
    assert ["".join(text[slice(*span)].replace("\ufdd0", "").split()) for span in spans] == [
        "".join(each.split()) for each in steps
    ]


def test_a_programs_spans_are_inside_its_fence():
    text = "Use import math here:\n  ```python\n  import math\n  x = math.pi\n  ```\nDone."
    assert locate(Splitter("statement")(text), text) == [(36, 47), (50, 61)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, _: model.score(PROBLEM, " "), "empty"),
        (lambda model, _: model.score(PROBLEM, None), "strings"),
        (lambda model, _: model.score(PROBLEM, "5 + " * 500), "first step"),
        (lambda model, _: model.score_messages([{"role": "user", "content": "Hi"}]), "assistant"),
        (lambda model, _: model.score_many([{"problem": PROBLEM}]), "messages"),
        (lambda _, folder: RewardModel.load(folder, device="tpu"), "'tpu'.*cpu"),
        (lambda *_: RewardModel.load("http://127.0.0.1:1", precision="bf16"), "prmflow serve"),
        (lambda *_: RewardModel.load("models:/prm"), "models:/NAME@ALIAS"),
        (lambda *_: RewardModel.load("models:/prm@champion"), "workspace"),
    ],
)
def test_bad_input_is_named(model, folder, call, message):
    with pytest.raises(InputError, match=message):
        call(model, folder)


def test_a_server_gives_the_same_even_inside_an_event_loop(model, folder):
    async def in_a_notebook(url):
        return pickle.loads(pickle.dumps(RewardModel.load(url))).score(PROBLEM, TEXT)

    host = Host(asyncio.run(load(ModelChoice(None, folder))), max_tokens=256)
    with listening(make_app(host, None, max_bytes=5000)) as url:
        remote = asyncio.run(in_a_notebook(url))
        rewards = ProcessReward(url)([PROBLEM] * 3, ["", "5 " * 5000, TEXT])
    own = model.score(PROBLEM, TEXT)
    assert (remote.spans, remote.scores) == (own.spans, pytest.approx(own.scores, abs=1e-5))
    assert rewards == [0, 0, pytest.approx(own.score, abs=1e-5)]


def test_a_pickle_scores_in_another_folder_and_imports_no_pipeline_tool(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(folder).parent)
    reward = ProcessReward(RewardModel.load(Path(folder).name, precision="fp32"))
    program = (
        "import json, pickle, sys, prmflow.verl; reward = pickle.load(sys.stdin.buffer);"
        f"print(json.dumps([reward([{PROBLEM!r}], ['So 5.']), list(sys.modules)]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(reward), capture_output=True, cwd=tmp_path
    )
    rewards, modules = json.loads(done.stdout)
    assert rewards == pytest.approx(reward([PROBLEM], ["So 5."]))
    assert not {"prefect", "dvc", "deepspeed", "mlflow"} & set(modules)


def scored_as(steps, scores, unscored=()):
    return ScoredText(
        scores,
        None if unscored else min(scores),
        -1,
        [1] * len(scores),
        steps,
        list(unscored),
        locate(steps, "".join(steps)),
        [],
    )


def test_each_token_gets_its_steps_score_with_any_tokenizer(tokenizer):
    steps = ["So 5 €\n\n", "€ 6.\n", "Next"]
    for own in (tokenizer, ByT5Tokenizer()):
        # One character at a time, which is not how the whole text would be encoded.
        pieces = [[token for each in step for token in own.encode(each, add_special_tokens=False)] for step in steps]
        if own is not tokenizer:  # It drops the bytes of an unfinished character, so they go to the step before.
            pieces[0], pieces[1] = pieces[0] + pieces[1][:2], pieces[1][2:]
        ids = [token for piece in pieces for token in piece] + [own.eos_token_id]
        first, second, third = map(len, pieces)
        rewards = token_rewards(scored_as(steps, [0.9, 0.2, 0.5]), ids, own)
        assert rewards == [0.9] * first + [0.2] * second + [0.5] * (third + 1)
        cut = token_rewards(scored_as(steps[:1], [0.9], steps[1:]), ids, own)
        assert cut == [0.0] * len(ids)


def test_tokens_of_another_text_are_refused(tokenizer):
    with pytest.raises(InputError, match="So 5"):
        token_rewards(scored_as(["So 5."], [0.5]), tokenizer.encode("So 6."), tokenizer)
    with pytest.raises(InputError, match="prompt"):
        token_rewards(scored_as(["So 5."], [0.5]), tokenizer.encode("Why? So 5."), tokenizer)


@pytest.mark.parametrize(("rank", "device"), [("1", "cuda:1"), ("2", "cpu"), ("-1", "cpu"), ("", "cpu")])
def test_each_rank_of_a_trainer_takes_its_own_gpu(monkeypatch, rank, device):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert str(chosen_device(None)) == device


def test_scoring_imports_only_the_packages_that_a_registered_version_requires():
    program = (
        "import sys, pydantic.main, transformers.models.llama.modeling_llama; before = set(sys.modules);"
        "import prmflow.serving.reward_model; print(*set(sys.modules) - before)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    # The others come with pydantic and transformers.
    others = {"annotated_types", "pydantic_core", "tokenizers", "typing_inspection"}
    assert packages <= {"prmflow", *SCORING_PACKAGES, *others}
