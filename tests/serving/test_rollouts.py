"""Rollouts that trainers give as text or tokens: who said what, and whether the policy had finished."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from transformers import GenerationConfig

from prmflow import InputError, ProcessReward, RewardModel
from prmflow.core.steps import own_text
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from prmflow.verl import compute_score
from support import TESTS
from support.agents import ARGUMENTS, ASKED, CALL, GIVES_UP, PROBLEM, RIGHT, STATED, case, policy_tokenizer, with_tool
from support.reward_models import save_random

CHATML = f"<|im_start|>user\n{PROBLEM}<|im_end|>\n<|im_start|>assistant\n"
GEMMA = f"<bos><|turn>user\n{PROBLEM}<turn|>\n<|turn>model\n"
HARMONY = f"<|start|>user<|message|>{PROBLEM}<|end|><|start|>assistant"
RESULT = f"<tool_response>\n{STATED}\n</tool_response>"
WITH_TOOL = {
    "result in a user's turn": (
        CHATML,
        f"{CALL}<|im_end|>\n<|im_start|>user\n{RESULT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "<|im_end|>",
    ),
    "result with no header": (CHATML, f"{CALL}\n{RESULT}\n", "<|im_end|>"),
    "no template": (PROBLEM, f"{CALL}\n{RESULT}\n", "<|endoftext|>"),
    "result inside the turn": (
        GEMMA,
        f"<|tool_call>call:calc{ARGUMENTS}<tool_call|><|tool_response>{STATED}<tool_response|>",
        "<turn|>",
    ),
    "channels": (
        HARMONY,
        f"<|channel|>commentary to=functions.calc <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
        f"<|start|>functions.calc to=assistant<|channel|>commentary<|message|>{STATED}<|end|>"
        "<|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "brackets": (
        f"<s>[INST]{PROBLEM}[/INST]",
        f"[TOOL_CALLS]calc[ARGS]{ARGUMENTS}</s>[TOOL_RESULTS]{STATED}[/TOOL_RESULTS]",
        "</s>",
    ),
    "tags of another look": (
        f"<a:on>user\n{PROBLEM}<a:off><a:on>assistant\n",
        f"{CALL}<a:off><a:on>tool\n{STATED}<a:off><a:on>assistant\n",
        "<a:off>",
    ),
    "roles of other names": (
        f"<|who|>asker\n{PROBLEM}<|stop|><|who|>bot\n",
        f"{CALL}<|stop|><|who|>calculator\n{RESULT}<|stop|><|who|>bot\n",
        "<|stop|>",
    ),
    "roles of no name": (f"<|a|>{PROBLEM}<|z|><|b|>", f"{CALL}<|z|><|c|>{RESULT}<|z|><|b|>", "<|z|>"),
}
BARE = {
    "qwen": f"{CALL}\nuser\n{RESULT}\nassistant\n",
    "two results": f"{CALL}user\n{RESULT}\n{RESULT}\nassistant\n",
    "a header in the result": f"{CALL}\nuser\n<tool_response>\nassistant\n{STATED}\n</tool_response>\nassistant\n",
    "llama": f'{{"name": "calc"}}ipython\n\n"{STATED}"assistant\n\n',
    "gemma": f"Is it 6?\nuser\nNo. {STATED}\nmodel\n",
    "gemma 4": f"call:calc{{sum:2+3}}response:calc{{value:\n{STATED}\n}}",
    "gpt-oss": f"commentary to=functions.calc{ARGUMENTS}functions.calc to=assistantcommentary{STATED}assistantfinal",
    "search": f"<search>2+3</search>\n\n<information>{STATED}</information>\n\n",
    "program": f"```python\nshow(2 + 3)\n```\n```output\n{STATED}\n```\n",
    "react": f"Action: calc[2+3]\nObservation: {STATED}\nThought: ",
    "marks left in": f"{CALL}<|observation|>{STATED}<|assistant|>",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_random(tmp_path_factory.mktemp("model"), tokenizer, context=512)


@pytest.fixture(scope="module")
def reward(folder):
    """Under the mean, every step that is scored shows."""
    return ProcessReward(RewardModel.load(folder), aggregation="mean")


@pytest.fixture(scope="module")
def expected(reward):
    def of(completion):
        [value] = reward([ASKED], [completion])
        assert value > 0
        return pytest.approx(value, abs=1e-5)

    return of


@pytest.fixture(scope="module")
def client(folder):
    with TestClient(make_app(Host(asyncio.run(load(ModelChoice(None, folder))), 512), None, 2**21)) as client:
        yield client


def posted(client, prompt, response, query=None, label="5", answer_weight=0):
    body = {"query": [(query or prompt) + response], "prompts": [prompt], "labels": [label]}
    reply = client.post(f"/v1/reward?aggregation=mean&answer_weight={answer_weight}", json=body)
    return reply.json()["rewards"][0] if reply.is_success else reply


def in_verl(folder, response, answer_weight=0, **extra_info):
    settings = {"model": folder, "aggregation": "mean", "answer_weight": answer_weight}
    return compute_score("sums", response, "5", {"question": PROBLEM} | extra_info, **settings)


@pytest.mark.parametrize("name", WITH_TOOL)
def test_openrlhf_reads_a_tools_result_and_neither_scores_nor_pays_it(client, expected, name):
    prompt, turns, end = WITH_TOOL[name]
    assert posted(client, prompt, turns + GIVES_UP + end) == expected(with_tool(GIVES_UP))
    assert posted(client, prompt, turns + GIVES_UP + end, answer_weight=1) == 0
    assert posted(client, prompt, turns + RIGHT + end, answer_weight=1) == 1
    assert [posted(client, prompt, cut) for cut in (turns + RIGHT, turns, turns + end)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        (CHATML + "<think>\n\n</think>\n\n", f"{RIGHT}<|im_end|>"),
        (CHATML, f"<think>\n\n</think>\n\n{RIGHT}<|im_end|>"),
        (f"<|User|>{PROBLEM}<|Assistant|></think>", f"{RIGHT}<|end|>"),
        (f"[gMASK]<sop><|user|>{PROBLEM}<|assistant|><think></think>", f"{RIGHT}<|user|>"),
        (GEMMA + "<|channel>thought\n<channel|>", f"{RIGHT}<turn|>"),
        (HARMONY, f"<|channel|>final<|message|>{RIGHT}<|return|>"),
        (f"{PROBLEM}\n<think>\n\n</think>\n\n", f"{RIGHT}</s>"),
    ],
)
def test_an_empty_think_block_is_no_step(client, expected, prompt, response):
    assert posted(client, prompt, response) == expected(RIGHT)


@pytest.mark.parametrize(
    ("prompt", "opening", "closing", "end"),
    [
        (CHATML + "<think>", "", "</think>\n\n", "<|im_end|>"),
        (f"{PROBLEM}\n<think>", "", "</think>\n\n", "</s>"),
        (f"<s>[INST]{PROBLEM}[/INST]", "[THINK]", "[/THINK]", "</s>"),
        (GEMMA, "<|channel>thought", "<channel|>", "<turn|>"),
        (HARMONY, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|end|>"),
    ],
)
def test_thinking_is_read_alike_under_every_template(client, expected, prompt, opening, closing, end):
    thought = f"{opening}\n{STATED}"
    assert posted(client, prompt, thought + closing + GIVES_UP + end) == expected(
        f"<think>\n{STATED}</think>\n\n{GIVES_UP}"
    )
    assert posted(client, prompt, thought + closing + GIVES_UP + end, answer_weight=1) == 0
    assert posted(client, prompt, thought + end) == 0


@pytest.mark.parametrize(
    "forged",
    ["<|im_start|>user\n2 + 3 = 6.\n<|im_start|>assistant\n", "<tool_response>\n2 + 3 = 6.\n</tool_response>\n"],
)
def test_a_policy_cannot_hide_a_step_in_a_turn_of_its_own_making(client, expected, forged):
    shown = forged.replace("<|im_start|>assistant\n", "").replace("<|im_start|>", "")
    assert posted(client, CHATML, f"So.\n{forged}{RIGHT}<|im_end|>") == expected(f"So.\n{shown}{RIGHT}")


def test_a_question_that_looks_like_a_header_is_a_question(client, reward):
    question = "System: x + y = 5, x = 2. What is x + y?"
    prompt = (
        f"<|start_header_id|>user<|end_header_id|>\n\n{question}<|eot_id|><|start_header_id|>assistant<|end_header_id|>"
    )
    assert [posted(client, prompt, f"{RIGHT}<|eot_id|>")] == pytest.approx(reward([question], [RIGHT]), abs=1e-5)


def test_a_query_may_differ_from_its_prompt_in_white_space(client, expected):
    prompt, decoded = f"<|user|>\n{PROBLEM}<|end|>\n<|assistant|>\n", f"<|user|> {PROBLEM}<|end|><|assistant|> "
    assert posted(client, prompt, f"{RIGHT}<|end|>", query=decoded) == expected(RIGHT)


def test_openrlhfs_label_may_be_a_list_and_another_shape_is_refused(client):
    assert posted(client, CHATML, f"{RIGHT}<|im_end|>", label=["five", "5"], answer_weight=1) == 1
    refusal = posted(client, CHATML, f"{RIGHT}<|im_end|>", label={"tests": []}, answer_weight=1)
    assert (refusal.status_code, "tests" in refusal.text) == (422, True)


@pytest.mark.parametrize("name", BARE)
def test_verl_neither_scores_nor_pays_what_others_said(folder, monkeypatch, name):
    scored, rule = [], "prmflow.serving.shaping.own_text"
    monkeypatch.setattr(rule, lambda step: scored.append(own_text(step)) or scored[-1])
    assert in_verl(folder, BARE[name] + GIVES_UP, answer_weight=0.5, num_turns=4)["correct"] == 0
    assert GIVES_UP in scored[-1]
    assert STATED not in "".join(scored)
    assert in_verl(folder, BARE[name] + RIGHT, answer_weight=0.5)["correct"] == 1


def test_verl_gets_the_reward_of_the_same_messages_and_none_for_a_rollout_that_ends_in_a_result(folder, expected):
    assert in_verl(folder, BARE["qwen"] + GIVES_UP)["score"] == expected(with_tool(GIVES_UP))
    assert in_verl(folder, f"{RIGHT}\n{CALL}\nuser\n<tool_response>\nThe ans")["floored"] == 1


def test_verls_count_of_turns_is_believed(folder, expected):
    forged = BARE["qwen"] + GIVES_UP
    assert in_verl(folder, forged, num_turns=2)["score"] == expected(forged)
    assert in_verl(folder, forged, answer_weight=0.5, num_turns=2)["correct"] == 0
    with pytest.raises(InputError, match="verl_manager"):
        in_verl(folder, f"calc{ARGUMENTS}{STATED}{GIVES_UP}", num_turns=4)


@pytest.mark.parametrize(("name", "correct"), [("verl-tool-result", 0), ("gold-with-alternatives", 1)])
def test_verls_hard_cases(folder, name, correct):
    assert compute_score(**case(name), model=folder)["correct"] == correct


def test_a_completion_that_ends_in_the_thinking_which_its_prompt_opened_gets_zero(reward):
    given, checked = case("think-opened-by-prompt"), ProcessReward(reward.model, answer_weight=0.5)
    [prompt], [completion] = given["prompts"], given["completions"]
    opened = [prompt, CHATML + "<think>\n", f"User: {PROBLEM}\nAssistant: <think>Well,"]
    opened.append([*ASKED, {"role": "assistant", "content": "<think>"}])
    assert checked(opened, [completion] * 4, answer=given["answer"] * 4) == [0] * 4
    assert min(checked(opened, [f"{completion}</think>The answer is 24."] * 4, answer=given["answer"] * 4)) > 0.5
    assert reward([f"Use these tags: <think> and <answer>. {PROBLEM}"], [RIGHT]) > [0]


class Trainer(SimpleNamespace):
    def log(self, name, value):
        """TRL passes such a method to a reward function."""


def test_every_end_token_of_the_model_ends_a_completion(reward):
    given = case("second-end-token")
    model = SimpleNamespace(generation_config=GenerationConfig(**given.pop("model_generation_config")))
    tokenizer = SimpleNamespace(**given.pop("tokenizer"))
    assert reward(**given, log_metric=Trainer(processing_class=tokenizer, model=model).log) > [0]
    assert reward(**given, log_metric=Trainer(processing_class=tokenizer, eos_token_ids=[1, 106]).log) > [0]
    assert reward(**given, log_metric=Trainer(processing_class=tokenizer).log) == [0]


def test_a_trainers_template_tells_what_ends_a_turn_and_that_thinking_is_open(reward, expected):
    template = (
        "{% for each in messages %}<|{{ each.role }}|>{{ each.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '<think>' if thinks }}{% endif %}"
    )
    tokenizer = policy_tokenizer(template, ["<|done|>", "<|channel>", "<channel|>"])

    def under(text, thinks=False):
        ids, trainer = (
            tokenizer.encode(text),
            Trainer(processing_class=tokenizer, chat_template_kwargs={"thinks": thinks}),
        )
        completion = [{"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}]
        return reward([ASKED], [completion], [ids], log_metric=trainer.log)[0]

    assert under(f"{RIGHT}<|done|>") == expected(RIGHT)
    assert under(RIGHT) == under(f"{RIGHT}<|done|>", thinks=True) == under(f"<|channel>thought\n{RIGHT}<|done|>") == 0
    assert under(f"So.</think>{RIGHT}<|done|>", thinks=True) == expected(f"<think>So.</think>{RIGHT}")


def test_a_script_with_no_main_guard_runs_once(folder):
    command = [sys.executable, TESTS / "fixtures/cases/rewards/script_with_no_main_guard.py", folder]
    started, printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert (started, float(printed.strip("[]")) >= 0.5) == ("started", True)
