import random

import pytest
import torch
from safetensors.torch import load_file

from prmflow.config.hub import ModelSource
from prmflow.config.model_stages import TrainParams
from prmflow.model.attention import TREE_RUN_TOKENS, TreeAttention
from prmflow.model.packing import batches, marked_logits, pack
from prmflow.training.backbone import export, load_backbone
from support.tiny import tiny_classifier, tiny_language_model


def random_paths(count, longest):
    rng, paths = random.Random(0), [()]
    for _ in range(count):
        parent = rng.choice(paths)
        kept = parent[: rng.randint(0, min(len(parent), longest - 12))]
        paths.append((*kept, *(rng.randrange(800) for _ in range(rng.randint(1, 12)))))
    return [(path, [(len(path) - 1, number)]) for number, path in enumerate(paths[1:])]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("run", [1, 7, 1000])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
def test_gradients_equal_those_of_each_path_alone(monkeypatch, model_type, run, device):
    monkeypatch.setitem(TREE_RUN_TOKENS, device, run)
    capped = {"attention": "eager", "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}
    ours, stock = (tiny_classifier(model_type, **capped if model_type == "gemma2" else {}).to(device) for _ in range(2))
    paths = random_paths(20, 40)
    rows = pack(paths, 60, branching=True)
    assert len(rows) > 1

    logits, numbers = marked_logits(ours, rows, branching=True)
    logits[numbers.argsort(), 0].cumsum(0).sum().backward()
    alone = torch.stack([stock(torch.tensor([path], device=device)).logits[0, -1, 0] for path, _ in paths])
    alone.cumsum(0).sum().backward()
    for own, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(own.grad, expected.grad, rtol=1e-3, atol=1e-2)


@torch.inference_mode()
def test_a_long_row_keeps_no_masks_and_gives_the_same_logits(monkeypatch):
    network, rows = tiny_classifier(), pack(random_paths(100, 60), 10**6, branching=True)
    expected, _ = marked_logits(network, rows, branching=True)
    monkeypatch.setattr("prmflow.model.attention.MAX_KEPT_PAIRS", 0)
    torch.testing.assert_close(marked_logits(network, rows, branching=True)[0], expected)
    assert not TreeAttention(rows[0].reach, network)._kept


def test_a_run_attends_to_no_more_than_itself_and_one_path():
    [row] = pack(random_paths(1000, 60), 10**6, branching=True)
    attention = TreeAttention(row.reach, tiny_classifier())
    assert len(row) > 5000
    assert max(attention.widths) <= TREE_RUN_TOKENS["cpu"] + 60


def test_a_model_reads_padded_batches_as_before_after_a_tree():
    network, tokens, mask = tiny_classifier(), torch.tensor([[0, 0, 5, 6, 7]]), torch.tensor([[0, 0, 1, 1, 1]])
    before = network(tokens, attention_mask=mask).logits[0, 2:]
    marked_logits(network, pack(random_paths(5, 20), 100, branching=True), branching=True)
    torch.testing.assert_close(network(tokens, attention_mask=mask).logits[0, 2:], before)


def test_only_rows_that_need_padding_are_grouped_by_length():
    rows = [pack([((1,) * size, [])], size, branching=False) for size in (50, 49, 10, 10)]
    assert [[len(row) for row in batch] for batch in batches(rows, 200, branching=True)] == [[50, 49, 10, 10]]
    assert [[len(row) for row in batch] for batch in batches(rows, 200, branching=False)] == [[50, 49], [10, 10]]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_lora_is_merged_as_peft_would_with_no_second_load(tmp_path, monkeypatch, model_type):
    tiny_language_model(model_type).save_pretrained(tmp_path / "backbone")
    params = TrainParams(backbone=str(tmp_path / "backbone"), lora_rank=2)
    network = load_backbone(params, torch.float32)
    for name, weights in network.named_parameters():
        if "lora_B" in name:
            weights.data.normal_()

    monkeypatch.delattr(ModelSource, "load")
    export(network, network.state_dict(), params, tmp_path / "model")
    for layer in network.modules():
        if hasattr(layer, "lora_A"):
            layer.merge()
    merged = {
        name.replace(".base_layer", ""): each for name, each in network.state_dict().items() if "lora_" not in name
    }
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), merged)
