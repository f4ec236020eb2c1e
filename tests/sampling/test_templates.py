"""What sampling takes from a policy's chat template and tokenizer."""

import asyncio
from dataclasses import replace

import pytest

from prmflow.config.document import validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.tree import ROOT
from prmflow.sampling import embedded
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler
from prmflow.workspace.preflight import check_models
from support.scripted import PROBLEM, Scripted
from support.server import StandIn, serving
from support.tiny import tiny_language_model, tiny_tokenizer

TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}"
SWITCHED = TURNS + (
    "{% if add_generation_prompt %}<turn>assistant\n<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
    "{% if effort == 'endless' %}{{ raise_exception('No such effort') }}{% endif %}"
)
GEMMA = TURNS + "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
ANALYSIS = "<|channel|>analysis<|message|>The answer is 4.\n"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def saved(folder, template, special=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<turn>", "</turn>", *special], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tiny_language_model(vocab_size=len(tokenizer)).save_pretrained(folder)
    return tokenizer


def test_thinking_can_be_turned_off_and_samples_of_both_kinds_are_kept_apart(tmp_path):
    saved(tmp_path / "model", SWITCHED)
    engine, policy = Scripted(), {"model": str(tmp_path / "model"), "prompt": "chat", "store": tmp_path / "store"}
    for _ in range(2):
        [thinking] = engine.sample(**policy)
        [direct] = engine.sample(**policy, chat_template_kwargs={"enable_thinking": False})
    assert [each.prompt.rpartition("\n")[2] for each in engine.requests] == ["<think>", "<think></think>"]
    assert (thinking.answer, direct.answer, direct.steps[0]) == (None, "4", "2 + 2 = 4.\n")


@pytest.mark.parametrize(
    ("prompt", "options", "facts"),
    [
        ("chat", "{enable_thinkng: false}", r"enable_thinkng.*policy\.chat_template_kwargs"),
        ("chat", "{enable_thinking: off}", r"enable_thinking.*'off'"),
        ("chat", "{effort: endless}", "No such effort"),
        ("chat", "{add_generation_prompt: false}", "chat_template_kwargs"),
        ("few_shot", "{enable_thinking: false}", r"few_shot.*chat_template_kwargs"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, tmp_path_factory, prompt, options, facts):
    saved(tmp_path, SWITCHED)
    settings = [f"policy.model={tmp_path}", f"policy.prompt={prompt}", f"policy.chat_template_kwargs={options}"]
    with pytest.raises(InputError, match=facts):
        Scripted().sample(**validate({}, None, settings).policy.model_dump())
    settings += [f"train.backbone={tmp_path}", "train.max_length=64"]
    with pytest.raises(InputError, match=facts):
        check_models(Workspace(tmp_path_factory.mktemp("workspace")), validate({}, None, settings))


def test_a_program_is_begun_in_the_final_channel(tmp_path):
    saved(tmp_path, HARMONY, HARMONY_TOKENS)
    engine = Scripted()
    engine.sample(problem=replace(PROBLEM, answer=""), domain="code", model=str(tmp_path), prompt="chat")
    assert engine.requests[0].prompt.rstrip().endswith(f"{FINAL}```python")


class Writing(StandIn):
    """Ends and decodes `tokens` as vLLM does."""

    def _choice(self, text, body, index):
        ends = [self.tokenizer.eos_token_id, *body.get("stop_token_ids", [])]
        tokens = self.tokens[: next(place for place, token in enumerate(self.tokens, 1) if token in ends)]
        text = self.tokenizer.decode(tokens, skip_special_tokens=body.get("skip_special_tokens", True))
        return {"text": text, "token_ids": tokens, "finish_reason": "stop", "stop_reason": None}


@pytest.mark.parametrize("engine", ["embedded", "server"])
@pytest.mark.parametrize(
    ("template", "special", "written", "kept", "answer"),
    [
        (GEMMA, [], "The answer<s> is 4.</turn>The answer is 5.", "The answer is 4.", "4"),
        (GEMMA, ["<|channel>", "<channel|>"], "<|channel>thought\n\\boxed{4}<channel|>Hm.</turn>.", None, None),
        (GEMMA, ["[THINK]", "[/THINK]"], "[THINK]The answer is 4.", None, None),
        (HARMONY, HARMONY_TOKENS, ANALYSIS, None, None),
        (HARMONY, HARMONY_TOKENS, f"{ANALYSIS}{FINAL}The answer is 5.", None, "5"),
    ],
)
def test_a_sample_ends_with_its_turn_and_keeps_the_marks_of_its_thinking(
    tmp_path, monkeypatch, engine, template, special, written, kept, answer
):
    async def sample(**runtime):
        params = Params(policy={"model": str(tmp_path), "prompt": "chat"}, runtime=runtime)
        async with open_sampler(params, None) as sampler:
            return await sampler.sample(PROBLEM, ROOT, range(1))

    tokenizer = saved(tmp_path, template, special)
    tokens = tokenizer.encode(written + tokenizer.eos_token)
    monkeypatch.setattr(embedded, "_sample", lambda _, drafts: [tokens[len(each.tokens)] for each in drafts])
    with serving(str(tmp_path), Writing) as server:
        server.tokenizer, server.tokens = tokenizer, tokens
        [rollout] = asyncio.run(sample(urls=[server.url] * (engine == "server")))
    assert ("".join(rollout.steps), rollout.answer) == (kept or written.partition("</turn>")[0], answer)
