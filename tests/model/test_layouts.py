"""Published reward models score as their authors read them."""

import asyncio

import pytest

from prmflow import InputError, RewardModel
from prmflow.config.params import Params
from prmflow.workspace.models import open_annotation_models
from support.published import PUBLISHED, QUESTION, RESPONSE, TAG, math_shepherd, qwen, rlhflow, skywork, trl
from support.scorers import incremental

COMBINED = {trl: "min", math_shepherd: "min", rlhflow: "mean", qwen: "prod", skywork: "mean"}


def check(folder, expected, **options):
    scored = (model := RewardModel.load(folder, **options)).score(QUESTION, RESPONSE)
    assert expected.max() - expected.min() > 0.01
    assert scored.scores == pytest.approx(expected.tolist(), abs=1e-5)
    steps = model.scoring.split(RESPONSE)
    assert asyncio.run(incremental(model._backend()).score(QUESTION, steps)).scores == pytest.approx(expected, abs=1e-5)
    return scored


@pytest.mark.parametrize("published", PUBLISHED)
def test_a_model_is_recognised_and_cuts_scores_and_combines_steps_in_its_own_way(tmp_path, published):
    folder, expected = published(tmp_path)
    assert check(folder, expected).score == pytest.approx(getattr(expected, COMBINED[published])().item(), abs=1e-5)


def test_another_step_tag(tmp_path):
    check(*trl(tmp_path, "<extra_0>"), step_tag="<extra_0>")


def test_skyworks_smaller_model_names_an_architecture_of_its_own(tmp_path):
    check(*skywork(tmp_path, "Qwen2ForRewardModel"))


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"model_type": "gemma2", "final_logit_softcapping": 1.0},
        {"model_type": "granite", "logits_scaling": 2.0},
    ],
)
def test_signs_have_the_logits_that_the_language_model_gives_them(tmp_path, changes):
    check(*math_shepherd(tmp_path, **changes))


def test_steps_in_math_shepherds_own_format_get_no_second_number_or_tag(tmp_path):
    folder, expected = math_shepherd(tmp_path)
    steps = [f"Step {n}: {line.strip()} {TAG}" for n, line in enumerate(filter(None, RESPONSE.split("\n")), start=1)]
    assert RewardModel.load(folder).score(QUESTION, "\n".join(steps)).scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("published", PUBLISHED)
def test_special_tokens_and_tags_in_a_step_stay_text(tmp_path, published):
    layout = RewardModel.load(published(tmp_path)[0])._backend().layout
    text = f"<s> a </s> <extra_0> {TAG} <a score is read here> <a text goes here> \\1"
    [plain], [odd] = layout.encode("Why?", ["So.", "No."]), layout.encode(text, [text, text])
    special = layout.tokenizer.all_special_ids
    assert [each for each in odd.tokens if each in special] == [each for each in plain.tokens if each in special]
    assert len(odd.ends) == 2


def test_a_teacher_takes_a_layout(tmp_path):
    folder, expected = rlhflow(tmp_path)
    teacher = {"model": str(folder.rename(tmp_path / "copy")), "layout": "chat_plus_minus"}

    async def score():
        params = Params(annotate={"method": "teacher", "teacher": teacher})
        async with open_annotation_models(params, tmp_path / "journals", True) as (models, *_):
            return await models.teacher.score(QUESTION, RESPONSE.split("\n\n"))

    assert asyncio.run(score()).scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("layout", [None, "token_classifier", "skywork", "qwen", "bert"])
def test_a_plain_language_model_is_refused_and_no_head_is_made_up(backbone, layout):
    with pytest.raises(InputError, match="layout"):
        RewardModel.load(backbone, layout=layout)


@pytest.mark.parametrize("published", [skywork, qwen, trl])
def test_a_head_is_never_dropped(tmp_path, published):
    with pytest.raises(InputError, match="layout"):
        RewardModel.load(published(tmp_path)[0], layout="plus_minus")
