"""Each family of language models as a backbone: through training, saving and scoring."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification

from prmflow import InputError, RewardModel
from prmflow.config.hub import ModelSource
from prmflow.config.model_stages import TrainParams
from prmflow.data.builtin import builtin_problems
from prmflow.hardware.shape import ModelShape, expert_weights
from prmflow.model.checkpoint import load_folder
from prmflow.model.local import IncrementalScorer
from prmflow.model.scores import ScoringConfig
from prmflow.training.backbone import check_backbone, export, load_backbone
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.head import StoredScorer, load_head
from prmflow.training.launch import Job, run_ranks
from support import TESTS
from support.families import FAMILIES, family_config, saved_family
from support.labelled import labelled_trees, saved
from support.tiny import tiny_language_model

TREES = labelled_trees(builtin_problems(7))
SOLUTIONS = [(tree.problem.question, each.path[:end]) for tree in TREES[5:] for each in tree.rollouts for end in (1, 9)]
FINE_TUNING = {"mode": "fine_tune", "epochs": 1, "batch_size": 3, "learning_rate": 0.01, "head_learning_rate": 0.05}
WAYS = {
    "frozen": {"mode": "frozen", "loss": "hard", "frozen": {"depths": [0.5, 0.75]}},
    "fine_tuned": FINE_TUNING,
    "lora_in_shards": FINE_TUNING | {"lora_rank": 2, "zero_stage": 3, "gradient_checkpointing": True},
}
MIXTURES = ["qwen3_moe", "gpt_oss"]
RUNS = [(family, way) for family in FAMILIES for way in ("frozen", "fine_tuned")]
RUNS += [(family, "lora_in_shards") for family in (*MIXTURES, "gemma3_vision")]


@pytest.fixture(scope="module")
def backbones(tmp_path_factory, tokenizer):
    return {family: saved_family(family, tmp_path_factory.mktemp(family), tokenizer) for family in FAMILIES}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, backbones):
    root, jobs = tmp_path_factory.mktemp("jobs"), {}
    common = {"trees": [saved(TREES[:5], root / "trees.jsonl")], "scoring": ScoringConfig(), "checkpoint_seconds": 1e6}

    def add(name, backbone, settings):
        (folder := root / "-".join(name)).mkdir()
        params = TrainParams(backbone=str(backbone), precision="fp32", max_length=512, **settings)
        jobs[name] = Job(params=params, folder=folder, model=folder / "model", features=folder / "features", **common)
        (folder / "job.json").write_text(jobs[name].model_dump_json())

    for family, way in RUNS:
        add((family, way), backbones[family], WAYS[way])
    add(("olmo2", "child"), jobs["olmo2", "fine_tuned"].model, FINE_TUNING | {"zero_stage": 3, "loss": "three_class"})
    files = [str(job.folder / "job.json") for job in jobs.values()]
    assert run_ranks([sys.executable, str(TESTS / "support/jobs_rank.py"), *files], 1) == 0
    return jobs


def model_of(job):
    assert not job.failure(0).exists(), job.failure(0).read_text()
    return job.model


@torch.no_grad()
def plain_scores(folder, network):
    """Each solution alone, on transformers' own body and attention."""
    [file] = [*folder.glob("head.safetensors"), *folder.glob("model.safetensors")]
    body, head = AutoModel.from_pretrained(folder), load_file(file)["score.weight"]
    for solution in SOLUTIONS:
        [sequence], steps = network.encode(*solution)
        chances = (body(input_ids=torch.tensor([sequence.tokens])).last_hidden_state[0] @ head[0]).sigmoid()
        parts = [(sequence.step_of(part), end) for part, end in sequence.ends.items()]
        yield from (chances[[end for own, end in parts if own == step]].prod().item() for step in range(steps))


def scores(model):
    return [score for each in model.probabilities(SOLUTIONS) for score in each.positive]


@pytest.mark.parametrize(("family", "way"), RUNS)
def test_scores_with_shared_prefixes_equal_plain_ones(jobs, family, way):
    network = load_folder(folder := model_of(job := jobs[family, way]))
    found = scores(network)
    assert max(found) - min(found) > 0.01
    if not network.scoring.surprise:
        assert found == pytest.approx(list(plain_scores(folder, network)), abs=1e-4)
    assert found == pytest.approx([each for own in SOLUTIONS for each in network.probabilities([own])[0][0]], abs=1e-4)
    assert scores(IncrementalScorer(network)) == pytest.approx(found, abs=1e-4)
    if way == "frozen":
        stored = StoredScorer(FeatureStore(job.features, job.params, network.scoring), load_head(folder))
        assert scores(stored) == pytest.approx(found, abs=1e-4)
        assert len(scores(RewardModel.load(folder, precision="auto"))) == len(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_body_is_the_language_models_own_and_can_be_planned_for(backbones, family):
    tokens, source = torch.arange(2, 20)[None], ModelSource(str(backbones[family]), "main", "")
    expected = AutoModelForCausalLM.from_pretrained(source.name)(input_ids=tokens, output_hidden_states=True)
    if family != "phi3":  # Its short scale is given up.
        body = load_backbone(TrainParams(backbone=source.name), torch.float32).eval().base_model
        assert torch.allclose(body(input_ids=tokens).last_hidden_state, expected.hidden_states[-1], atol=1e-5)
    assert ModelShape.of_source(source).layers == len(expected.hidden_states) - 1


def test_a_head_of_another_size_is_replaced_under_zero_3(jobs):
    assert load_file(model_of(jobs["olmo2", "child"]) / "model.safetensors")["score.weight"].shape == (3, 32)


@pytest.mark.parametrize("family", MIXTURES)
def test_lora_trains_the_experts(jobs, backbones, family):
    before, after = map(AutoModel.from_pretrained, (backbones[family], model_of(jobs[family, "lora_in_shards"])))
    assert expert_weights(before)
    assert not any(before.get_parameter(name).equal(after.get_parameter(name)) for name in expert_weights(before))


@pytest.mark.parametrize("family", [*MIXTURES, "llama4", "granite_hybrid", "gemma4_moe", "qwen3_5_moe", "deepseek"])
def test_merged_adapters_give_the_outputs_that_were_trained(backbones, tmp_path, family):
    params, tokens = TrainParams(backbone=str(backbones[family]), lora_rank=2), torch.arange(2, 20)[None]
    network = load_backbone(params, torch.float32).eval()
    for name, weights in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.02)
    export(network, network.state_dict(), params, tmp_path)
    merged = AutoModel.from_pretrained(tmp_path)(input_ids=tokens).last_hidden_state
    assert torch.allclose(merged, network.base_model(input_ids=tokens).last_hidden_state, atol=1e-3)


def test_a_saved_model_with_long_rope_scores_a_short_solution_alike_beside_a_long_one(tmp_path, tokenizer):
    (config := family_config("phi3")).num_labels = 1
    AutoModelForTokenClassification.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ScoringConfig().save(tmp_path)
    network = load_folder(tmp_path)
    lengths = [network.layout.length(*each) for each in SOLUTIONS]
    assert min(lengths) < config.original_max_position_embeddings < max(lengths)
    alone = [score for each in SOLUTIONS for score in network.probabilities([each])[0].positive]
    assert scores(network) == pytest.approx(alone, abs=1e-5)
    assert scores(IncrementalScorer(network)) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "bert"},
        {"model_type": "t5"},
        {"model_type": "vit"},
        {"model_type": "not_in_transformers", "auto_map": {"AutoConfig": "own.Config"}},
        {"model_type": "gemma3_text", "use_bidirectional_attention": True},
        {"quantization_config": {"quant_method": "awq", "bits": 4}},
    ],
)
def test_what_cannot_be_trained_is_refused_by_its_config(tmp_path, tokenizer, changes):
    tiny_language_model().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    check_backbone(params := TrainParams(backbone=str(tmp_path), max_length=512))
    kept = {} if "model_type" in changes else json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(kept | changes))
    with pytest.raises(InputError, match=r"train\.backbone"):
        check_backbone(params)
