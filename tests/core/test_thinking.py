"""Each family's thinking is treated as `<think>` is."""

import json
from pathlib import Path

import pytest

from prmflow.core.completions import Completion
from prmflow.core.splitter import Splitter, code_in
from prmflow.core.steps import after_thinking, is_thinking, without_thinking
from prmflow.domains.grading import stated_answer
from prmflow.domains.math.problems import MathDomain
from prmflow.serving.shaping import LOWEST, RewardRule
from support.commands import in_process
from support.scripted import Scripted

FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
FAMILIES = {
    "qwen": ("<think>", "</think>"),
    "seed": ("<seed:think>", "</seed:think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma": ("<|channel>thought\n", "<channel|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", FINAL),
    "gpt-oss without special tokens": ("analysis", "assistantfinal"),
}
each_family = pytest.mark.parametrize(("opening", "closing"), FAMILIES.values(), ids=FAMILIES)


def test_the_command_grades_only_the_final_channel(tmp_path):
    printed = in_process("grade", str(Path(__file__).parents[1] / "fixtures/cases/channels.jsonl"), cwd=tmp_path)
    assert [json.loads(line)["correct"] for line in printed.splitlines()] == [False, False, True, False]


@each_family
def test_a_reply_that_ends_in_its_thinking_has_no_answer_and_earns_nothing(opening, closing):
    rule, thought = RewardRule(answer_weight=0.5), f"{opening}So \\boxed{{4}}.\n"
    for cut in (thought, thought + closing[:-1]):
        assert stated_answer([cut], MathDomain()) is None
        assert rule.reward([cut], [1.0], None, "4") == LOWEST
    assert rule.reward([thought, f"{closing}The answer is 5."], [1.0, 1.0], None, "4").correct == 0
    assert rule.reward([thought, f"{closing}The answer is 5."], [1.0, 1.0], None, "5").correct == 1


@each_family
def test_hidden_thinking_joins_the_first_step_and_is_not_shown(opening, closing):
    steps = Splitter(thinking="hidden")(f"{opening}Hm.\nYes.{closing}Add.\nThe answer is 4.")
    assert without_thinking(steps) == ["Add.\n", "The answer is 4."]


@each_family
def test_one_step_is_sampled_through_hidden_thinking_in_one_request(opening, closing):
    parts = (f"{opening}Hm.\n", f"Yes.\nSure.{closing}", "Add.\n")
    engine = Scripted(*(Completion(text, 3, "stop_string") for text in parts))
    [rollout] = engine.sample(one_step=True, thinking="hidden")
    assert (rollout.steps, rollout.end) == (("".join(parts),), "step")
    assert [request.stop for request in engine.requests] == [("\n",), (closing,), ("\n",)]


@each_family
def test_a_draft_in_the_thinking_is_not_the_program(opening, closing):
    draft = f"{opening}Perhaps:\n```python\ndef f(): return 1\n```\nNo."
    assert code_in(draft) == ""
    assert code_in(f"{draft}{closing}```python\ndef f(): return 2\n```") == "def f(): return 2\n"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("analysis6 * 7 = 42", ""),
        ("analysis\\(6 \\cdot 7\\)", ""),
        ("analysisAsk.assistantcommentary to=functions.add json{}functions.add to=assistantcommentary42", ""),
        ("analysisHm.assistantfinal42assistantanalysisOr not", ""),
        ("finalThe answer is 42.", "The answer is 42."),
        ("<|channel|>final<|message|>42<|return|>", "42"),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>7",
            "7",
        ),
        ("<|channel>thought\n<channel|>42<turn|>\n", "42"),
    ],
)
def test_channels_in_any_order(text, answer):
    assert (after_thinking(text), is_thinking(text)) == (answer, not answer)


@pytest.mark.parametrize(
    "text",
    ["analysis of rows gives 42", "Analysis: 42", "analysis: 42", "analysis_of = 42", "finally, 42", "My analysis42"],
)
def test_the_names_of_channels_are_also_words(text):
    assert after_thinking(text) == text
