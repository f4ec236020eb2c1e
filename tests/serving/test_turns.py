"""A score for each turn of a chat, through every interface, and an advantage for each in TRL."""

import json
import runpy
import string
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig
from trl.chat_template_utils import qwen3_chat_template

from prmflow import ProcessReward, RewardModel
from prmflow.core.steps import MARK
from support import TESTS
from support.commands import in_process
from support.logs import chat, write_rows
from support.reward_models import save_disliking
from support.tiny import tiny_language_model

EXAMPLE = Path(__file__).parents[2] / "examples/grpo_by_turn.py"
CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
LATER = [{"role": "user", "content": "And three?"}, {"role": "assistant", "content": "They cost 9."}]
MESSAGES = [*chat(reply="7\nThey cost 6."), *LATER]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_disliking(tmp_path_factory.mktemp("model"), tokenizer, "7")


def test_a_turn_scores_as_its_steps_do_in_python_and_on_the_command_line(folder, tmp_path):
    scored = RewardModel.load(folder).score_messages(MESSAGES)
    called, wrong, _, later = scored.scores
    assert scored.turns == [
        {"message": index, "score": score} for index, score in ((2, called), (4, wrong), (6, later))
    ]
    assert wrong < 0.5 < min(called, later)
    rows = [{"messages": MESSAGES[1:], "system": "Be brief."}, {"problem": "Why?", "response": "So."}]
    printed = in_process("score", write_rows(tmp_path / "a.jsonl", rows), "--model", folder, cwd=tmp_path)
    as_chat, as_text = map(json.loads, printed.splitlines())
    assert as_chat["turns"] == [
        pytest.approx(each | {"message": each["message"] - 1}, abs=1e-4) for each in scored.turns
    ]
    assert "turns" not in as_text


def test_a_turn_past_the_context_has_no_score_and_is_hardly_tokenised(folder, monkeypatch):
    model, read = RewardModel.load(folder), []
    layout = model._backend().layout
    monkeypatch.setattr(layout, "ids", lambda text, ids=layout.ids: read.append(len(text)) or ids(text))
    turns = model.score_messages(chat(price="3 and " * 2_000_000)).turns
    assert [turn["score"] is None for turn in turns] == [False, True]
    assert sum(read) < 500_000


def test_the_mark_in_a_list_of_steps_hides_nothing(folder):
    model = RewardModel.load(folder)
    assert model.score("Why?", [f"So 1.{MARK}7"]) == model.score("Why?", ["So 1.7"])


def test_reasoning_counts_wherever_a_chat_is_scored(folder, tmp_path):
    file = TESTS / "fixtures/cases/logs/thinking-field.jsonl"
    assert len(json.loads(in_process("score", file, "--model", folder, cwd=tmp_path))["steps"]) == 3
    asked, reply = json.loads(file.read_text())["messages"]
    doubtful, plain = ProcessReward(folder)([[asked]] * 2, [[reply | {"thinking": "7\n\nSo."}], [reply]])
    assert doubtful < plain / 2


def test_select_keeps_the_system_prompt_and_writes_openais_format(folder, tmp_path):
    def selected(name):
        file = TESTS / "fixtures/cases/logs" / name
        return json.loads(in_process("select", file, "--model", folder, "--to", "sft", cwd=tmp_path))

    assert selected("system-beside-messages.jsonl")["prompt"][0] == {
        "role": "system",
        "content": "Give every count in dozens.",
    }
    calls, result, last = selected("content-blocks.jsonl")["completion"]
    assert (calls["tool_calls"][0]["function"]["name"], result["role"], result["content"]) == ("calc", "tool", "24")
    assert last["role"] == "assistant"


def test_the_example_gives_each_turn_its_own_advantage_in_trl(folder, tmp_path):
    """The policy's few tokens are its end, a whole call, and two digits, of which the reward model dislikes one."""
    own = ["<|im_end|>", CALL, "1", "7"]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys([*own, "<pad>", *string.printable]))}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token=own[0], pad_token="<pad>", chat_template=qwen3_chat_template
    )
    example, batches = runpy.run_path(str(EXAMPLE)), []

    class Watched(example["TurnGRPOTrainer"]):
        def _generate_and_score_completions(self, inputs):
            batches.append(super()._generate_and_score_completions(inputs))
            return batches[-1]

    torch.manual_seed(0)
    sampling = {
        "generation_kwargs": {"suppress_tokens": list(range(len(own), len(vocabulary)))},
        "max_completion_length": 400,
    }
    sizes = {"per_device_train_batch_size": 32, "num_generations": 32, "max_steps": 2, "max_tool_calling_iterations": 1}
    plain = {
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    Watched(
        model=tiny_language_model(
            vocab_size=len(vocabulary), num_hidden_layers=1, initializer_range=0.02, max_position_embeddings=2048
        ),
        reward_funcs=ProcessReward(folder),
        tools=[example["multiply"]],
        args=GRPOConfig(str(tmp_path), **sampling, **sizes, **plain),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "2 * 3?"}]}]),
        processing_class=tokenizer,
    ).train()

    gaps = []
    for batch in batches:
        for ids, mask, is_own, advantages in zip(
            *(batch[name] for name in ("completion_ids", "completion_mask", "tool_mask", "advantages")), strict=True
        ):
            if not is_own.all():
                last = mask.sum() - 1
                before, after = ids[: is_own.argmin()].tolist(), ids[(is_own == 0).nonzero().max() + 1 : last].tolist()
                if vocabulary["7"] not in before and after[-1:] == [vocabulary["7"]]:
                    gaps.append((advantages[0] - advantages[last]).item())
    assert gaps
    assert min(gaps) > 0.3
