"""A reward model in a process that a trainer has set up, and an exported folder that is given to a trainer."""

import pytest
from transformers import AutoModelForSequenceClassification
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from prmflow import RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.model.scores import ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.registry.export import export
from prmflow.training.parent import parent_of
from support.published import QUESTION, RESPONSE, math_shepherd
from support.reward_models import save_random
from support.tiny import tiny_classifier


def test_a_model_loads_whole_after_zero_3_is_on_and_leaves_it_on(tmp_path, tokenizer):
    folders = [save_random(tmp_path / "own", tokenizer), math_shepherd(tmp_path)[0]]
    expected = [RewardModel.load(folder).score(QUESTION, RESPONSE) for folder in folders]
    config = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    try:
        assert [RewardModel.load(folder).score(QUESTION, RESPONSE) for folder in folders] == expected
        assert is_deepspeed_zero3_enabled()
    finally:
        del config
        unset_hf_deepspeed_config()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("has_finished", [False, True])
def test_an_exported_folder_scores_the_same_and_fails_to_load_as_trl_would_load_it(
    tmp_path, tokenizer, model_type, has_finished
):
    tiny_classifier(model_type, num_labels=1 + has_finished).save_pretrained(own := tmp_path / "own")
    tokenizer.save_pretrained(own)
    ScoringConfig(has_finished=has_finished).save(own)
    expected = RewardModel.load(own).score(QUESTION, RESPONSE)
    export(ModelChoice(None, str(own)), exported := tmp_path / "exported")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForSequenceClassification.from_pretrained(exported, num_labels=1)
    for folder in (own, exported):
        scored = RewardModel.load(folder).score(QUESTION, RESPONSE)
        assert [*scored.scores, scored.finished] == pytest.approx([*expected.scores, expected.finished])
        assert parent_of(TrainParams(backbone=str(folder))).classes == 1
