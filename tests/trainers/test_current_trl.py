"""What only the current TRL has: several end tokens, and the chat templates of today's models."""

from pathlib import Path

import pytest
import trl
from datasets import Dataset
from jinja2 import TemplateError

from prmflow import ProcessReward
from prmflow.core.splitter import BY_LINE
from prmflow.core.steps import own_text
from prmflow.data.chat.solutions import read_reply
from prmflow.data.chat.transcripts import read_rollout, split_marks
from support.agents import ASKED, GIVES_UP, PROBLEM, RIGHT, STATED, policy_tokenizer, with_tool
from support.tiny import tiny_language_model

TEMPLATES = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
WITH_USER = [
    {"role": "assistant", "content": "Is it 6?"},
    {"role": "user", "content": STATED},
    {"role": "assistant", "content": GIVES_UP},
]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_completion_that_ends_in_the_models_second_end_token_is_rewarded(folder, tmp_path, name):
    tokenizer = policy_tokenizer(None, ["<end_of_turn>"])
    digit, end = tokenizer.encode("5<end_of_turn>")
    policy = tiny_language_model(vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.02)
    policy.generation_config.eos_token_id = [tokenizer.eos_token_id, end]
    sampling = {"suppress_tokens": sorted(set(range(len(tokenizer))) - {digit, end}), "min_new_tokens": 1}
    sizes = {"per_device_train_batch_size": 16, "num_generations": 16, "max_completion_length": 2, "max_steps": 1}
    plain = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "beta": 0}
    trainer = getattr(trl, f"{name}Trainer")(
        model=policy,
        reward_funcs=ProcessReward(folder),
        args=getattr(trl, f"{name}Config")(str(tmp_path), generation_kwargs=sampling, **sizes, **plain),
        train_dataset=Dataset.from_list([{"prompt": PROBLEM}]),
        processing_class=tokenizer,
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert 0 < logged["process_reward/floored"] == logged["completions/clipped_ratio"] < 1


def rollouts(messages):
    """Each template's prompt and what follows it, where it can write these messages after that prompt."""
    tokenizer = policy_tokenizer(None, [])
    for file in TEMPLATES:
        for thinks in (False, True):
            options = {"chat_template": file.read_text(), "tokenize": False, "enable_thinking": thinks}
            try:
                prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, **options)
                whole = tokenizer.apply_chat_template([*ASKED, *messages], **options)
            except (TemplateError, TypeError):
                continue
            if PROBLEM in prompt and whole.startswith(prompt) and all(each["content"] in whole for each in messages):
                reply, last = whole.removeprefix(prompt), messages[-1]["content"]
                yield file.stem, prompt, reply[: reply.rindex(last) + len(last)] + "<eos>"


@pytest.mark.parametrize(
    "messages", [[{"role": "assistant", "content": RIGHT}], WITH_USER, with_tool(GIVES_UP)], ids=["one", "user", "tool"]
)
def test_only_the_policys_words_are_steps_under_every_template(messages):
    right, wrong = set(), {}
    for name, prompt, reply in rollouts(messages):
        exchange = read_rollout(prompt, split_marks(reply, prompt), has_turns=True, needs_end=True)
        chat, _ = read_reply(exchange.prompt, exchange.reply, BY_LINE)
        *earlier, last = map(own_text, chat.steps)
        if len(messages) == 1:
            is_right = "".join(chat.steps) == RIGHT
        else:
            is_right = last == GIVES_UP and STATED in chat.steps[-1] and STATED not in "".join(earlier)
        if is_right and own_text(chat.question).removesuffix("/nothink") == PROBLEM:
            right.add(name)
        else:
            wrong[name] = chat
    assert not wrong
    assert {"gemma4", "gptoss", "qwen3", "llama3_1", "mistral_nemo"} <= right
