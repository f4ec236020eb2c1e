"""What a step is, how one is sampled, and what the reward model sees of it."""

import pytest

from prmflow.config.data_stages import PolicyParams
from prmflow.core.completions import Completion
from prmflow.core.problem import Problem
from prmflow.core.steps import split_into_spans
from prmflow.domains.math.problems import MathDomain
from prmflow.domains.prompt import Prompt
from prmflow.model.encoder import Encoder, thought_and_expression
from prmflow.model.scores import ScoringConfig
from support.scripted import Scripted
from support.tiny import CHAT_TEMPLATE, tiny_tokenizer

THINKING = "<think>\nThe answer is 5.\nNo.\n</think>\n\nAdd them.\nThe answer is 4."


def line(text, finish="stop_string"):
    return Completion(text, 3, finish)


@pytest.mark.parametrize(
    ("policy", "text", "expected"),
    [
        (
            {"steps": "pattern"},
            "Well.\n## Step 1\na\n\nb\n## Step 2: c",
            ("Well.\n", "## Step 1\na\n\nb\n", "## Step 2: c"),
        ),
        ({"steps": "pattern", "step_pattern": r"(?<=\.) "}, "One. Two 2.5. ", ("One.", " Two 2.5.")),
        (
            {"steps": "thought_expression"},
            "Thought: a\nMath: b\nThought: c\n",
            ("Thought: a\nMath: b\n", "Thought: c\n"),
        ),
        ({"thinking": "hidden"}, THINKING, (THINKING.removesuffix("The answer is 4."), "The answer is 4.")),
        ({"thinking": "scored"}, "<think>a\nb</think>c", ("<think>a\n", "b</think>c")),
    ],
)
def test_ways_to_split(policy, text, expected):
    assert Prompt(PolicyParams(**policy), MathDomain()).steps_of(text) == expected


def test_spans_join_to_the_text_and_keep_line_breaks_with_the_word_before():
    assert split_into_spans("a b\n\nc d e\n", 2) == ["a b\n\n", "c d", " e\n"]


@pytest.mark.parametrize("thinking", ["scored", "hidden"])
@pytest.mark.parametrize(
    ("text", "answer"), [(THINKING, "4"), ("<think>\\boxed{4}", None), ("<think>\\boxed{4}</think>Hm.", None)]
)
def test_only_what_follows_the_thinking_is_graded(thinking, text, answer):
    [rollout] = Scripted(line(text, "end_token")).sample(thinking=thinking)
    assert (rollout.answer, rollout.correct, "".join(rollout.steps)) == (answer, answer is not None, text)


def test_one_step_runs_through_hidden_thinking_that_the_template_opened(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE + "<think>\n\n"
    tokenizer.save_pretrained(tmp_path)
    engine = Scripted(line("The answer is 5.\n</think>"), line("\n"), line("Add.\n"))
    [rollout] = engine.sample(one_step=True, model=str(tmp_path), prompt="chat", thinking="hidden")
    assert (rollout.steps, rollout.end, rollout.tokens) == (("<think>\nThe answer is 5.\n</think>\nAdd.\n",), "step", 9)
    assert [request.stop for request in engine.requests] == [("</think>",), ("\n",), ("\n",)]
    assert engine.requests[-1].prompt.endswith("[assistant]\n<think>\nThe answer is 5.\n</think>\n")


def test_one_step_of_a_pattern_ends_where_the_next_begins_and_pays_for_the_look_ahead():
    engine = Scripted(line("Step 1: add\n"), line("2 + 2\n"), line("Step 2: say\n"))
    [rollout] = engine.sample(one_step=True, steps="pattern")
    assert (rollout.steps, rollout.end, rollout.tokens) == (("Step 1: add\n2 + 2\n",), "step", 9)
    [endless] = Scripted(line("on and on\n")).sample(one_step=True, steps="pattern", max_tokens=30)
    assert (endless.end, endless.tokens) == ("cut", 30)


def test_thoughts_and_expressions_have_their_own_prompts_and_temperatures():
    engine = Scripted(line(" Add.\n"), line(" 2 + 2 = 4\n"), line(" Say it.\n"), line(" The answer is 4.\n"))
    roles = {"thought_prompt": "PLAN", "expression_prompt": "COMPUTE", "temperature": 1.3, "expression_temperature": 0}
    [rollout] = engine.sample(steps="thought_expression", **roles)
    assert rollout.steps == ("Thought: Add.\nMath: 2 + 2 = 4\n", "Thought: Say it.\nMath: The answer is 4.\n")
    assert (rollout.correct, rollout.tokens) == (True, 12)
    assert [("PLAN" in each.prompt, "COMPUTE" in each.prompt, each.temperature) for each in engine.requests] == [
        (True, False, 1.3),
        (False, True, 0),
    ] * 2
    assert engine.requests[-1].prompt.endswith("Solution:\nThought: Add.\nMath: 2 + 2 = 4\nThought: Say it.\nMath:")
    assert len({each.seed for each in engine.requests}) == 4


@pytest.mark.parametrize(("one_step", "end", "steps"), [(True, "step", 1), (False, "cut", 5)])
def test_thoughts_that_lead_nowhere_end(one_step, end, steps):
    [rollout] = Scripted(line(" More.\n")).sample(steps="thought_expression", one_step=one_step, max_tokens=30)
    assert (rollout.end, len(rollout.steps)) == (end, steps)


@pytest.mark.parametrize(
    ("stated", "answer"),
    [("B", "B"), ("(B)", "B"), ("B) 12", "B"), ("12.0", "B"), ("7", "A"), ("13", "13"), ("E", "E")],
)
def test_a_choice_may_be_named_by_its_letter_or_its_text(stated, answer):
    problem = Problem("Which?", "B", {"choices": ["7", "12"]})
    [rollout] = Scripted(line(f"The answer is {stated}", "end_token")).sample(problem=problem)
    assert (rollout.answer, rollout.correct) == (answer, answer == "B")


@pytest.mark.parametrize(
    ("step", "thought", "expression"),
    [
        ("Thought: Add 2 more.\nMath: 2 + 2 = 4\n", "Add 2 more.", "2 + 2 = 4"),
        ("Ines had 4 * 6 = 24 seedlings.", "Ines had ... seedlings.", "4 * 6 = 24"),
        ("She spends 3 hours + 5 hours = <<3+5=8>>8 hours.", "She spends ... hours.", "3 + 5 = 8"),
        ("It costs $5 and then $2 x 3 = $6, in all.", "It costs $5 and then ..., in all.", "$2 x 3 = $6"),
        ("So $x^2 = 4$, and \\(x = 2\\).", "So ..., and ....", "$x^2 = 4$; \\(x = 2\\)"),
        ("Then 3p + e = 124 holds.", "Then ... holds.", "3p + e = 124"),
        ("The answer is 19.", "...", "The answer is 19."),
        ("A well-known fact, in 2 parts.", "A well-known fact, in 2 parts.", ""),
    ],
)
def test_expressions_are_extracted_from_free_steps(step, thought, expression):
    assert thought_and_expression(step) == (thought, expression)


@pytest.mark.parametrize(
    ("view", "seen"),
    [
        ("full", "Thought: T1\nMath: E1\nThought: T2\nMath: E2\n"),
        ("math", "E1\nE2\n"),
        ("last_expression", "E2\n"),
        ("next_thought", "T1\nE1\nT2\n"),
    ],
)
def test_what_each_view_shows_when_the_second_step_is_scored(tokenizer, view, seen):
    steps = ["Thought: T1\nMath: E1\n", "Thought: T2\nMath: E2\n"]
    assert tokenizer.decode(Encoder(tokenizer, ScoringConfig(view)).up_to_last_step("Q", steps)) == f"<s>Q\n{seen}"
