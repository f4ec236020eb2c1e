"""Tiny models of the public layouts, against the way that their authors read them."""

import asyncio
import json

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from prmflow import InputError, RewardModel
from prmflow.config.params import Params
from prmflow.pipeline.models import open_annotation_models
from support.scorers import incremental
from support.tiny import tiny_config, tiny_language_model, tiny_tokenizer

QUESTION, STEPS = "How many plums?", ["2 + 3 = 5 plums.", "Then 5 - 1 = 4.", "The answer is 4."]
TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"


@pytest.fixture(scope="module")
def tokenizer():
    own = tiny_tokenizer()
    own.add_tokens([TAG, "<extra_0>"])
    # With the date in the input, a random model's scores would be too alike on some days.
    own.chat_template = own.chat_template.replace("strftime_now('%Y-%m-%d')", "'2024-01-01'")
    return own


def classifier(model_type="llama"):
    torch.manual_seed(0)
    return AutoModelForTokenClassification.from_config(tiny_config(model_type, num_labels=2, vocab_size=802)).eval()


def saved(network, tokenizer, folder):
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def check(folder, network, ids, places, columns, **options):
    expected = network(torch.tensor([ids])).logits[0, places][:, columns].softmax(1)[:, 1].tolist()
    model = RewardModel.load(folder, **options)
    assert max(expected) - min(expected) > 0.01
    assert model.score_many([(QUESTION, STEPS[:1]), (QUESTION, STEPS)])[1].scores == pytest.approx(expected, abs=1e-5)
    assert asyncio.run(incremental(model._backend()).score(QUESTION, STEPS)).scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("tag", [None, "\n\n"])
def test_a_token_classifier(tmp_path, tokenizer, tag):
    ids, places = [tokenizer.bos_token_id, *tokenizer.encode(QUESTION)], []
    for step in STEPS:
        ids += tokenizer.encode(step) + tokenizer.encode(tag or "\n")
        places.append(len(ids) - 1)
    check(saved(network := classifier(), tokenizer, tmp_path), network, ids, places, [0, 1], step_tag=tag)


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"tie_word_embeddings": False},
        {"model_type": "gemma2", "final_logit_softcapping": 1.0},
    ],
)
def test_plus_and_minus_at_a_step_tag(tmp_path, tokenizer, options):
    network = tiny_language_model(vocab_size=802, **options)
    ids = tokenizer.encode(f"{QUESTION} " + "\n".join(f"Step {n + 1}: {step} {TAG}" for n, step in enumerate(STEPS)))
    places = [place for place, token in enumerate(ids) if token == tokenizer.convert_tokens_to_ids(TAG)]
    [minus], [plus] = tokenizer.encode(" -"), tokenizer.encode(" +")
    check(saved(network, tokenizer, tmp_path), network, ids, places, [minus, plus])
    assert len(RewardModel.load(tmp_path).score(QUESTION, [f"A step with {TAG} in it."]).scores) == 1


def test_plus_and_minus_as_an_assistants_turns(tmp_path, tokenizer):
    network, turns, places = tiny_language_model(vocab_size=802), [], []
    for text in [f"{QUESTION} {STEPS[0]}", *STEPS[1:]]:
        turns += [{"role": "user", "content": text}, {"role": "assistant", "content": "+"}]
        ids = tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False))
        places.append(len(ids) - 3)
    signs = tokenizer.convert_tokens_to_ids(["-", "+"])
    assert ids[-2] == signs[1]
    check(saved(network, tokenizer, tmp_path), network, ids, places, signs, layout="chat_plus_minus")

    async def as_teacher():
        params = Params(
            annotate={"method": "teacher", "teacher": {"model": str(tmp_path), "layout": "chat_plus_minus"}}
        )
        async with open_annotation_models(params, tmp_path / "journals", True) as (models, *_):
            return await models.teacher.score(QUESTION, STEPS)

    expected = RewardModel.load(tmp_path, layout="chat_plus_minus").score(QUESTION, STEPS).scores
    assert asyncio.run(as_teacher()).scores == pytest.approx(expected, abs=1e-5)


def test_qwens_two_layer_head(tmp_path, tokenizer):
    network = classifier("qwen2")
    network.score = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    config = saved(network, tokenizer, tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["Qwen2ForProcessRewardModel"]}))
    # For this architecture, transformers brings its own way of splitting words.
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    contents = {
        "system": "Please reason step by step, and put your final answer within \\boxed{}.",
        "user": QUESTION,
        "assistant": "<extra_0>".join([*STEPS, ""]),
    }
    turns = [{"role": role, "content": content} for role, content in contents.items()]
    ids = tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False))
    places = [place for place, token in enumerate(ids) if token == tokenizer.convert_tokens_to_ids("<extra_0>")]
    check(tmp_path, network, ids, places, [0, 1])


@pytest.mark.parametrize(
    ("layout", "message"), [("token_classifier", r"lacks the weights score\."), ("bert", "Choose one of")]
)
def test_a_wrong_layout_is_refused_and_no_head_is_made_up(tmp_path, tokenizer, layout, message):
    with pytest.raises(InputError, match=message):
        RewardModel.load(saved(tiny_language_model(), tokenizer, tmp_path), layout=layout)
