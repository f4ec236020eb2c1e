"""Logs as agents' frameworks and APIs export them."""

import json

import pandas
import pytest

from prmflow import InputError
from prmflow.workspace.sizing import choose_preset
from support import TESTS
from support.commands import in_process, prmflow
from support.logs import call, chat, write_rows

CASES = TESTS / "fixtures/cases/logs"
ASKED, PLAN, LOOKING, SAID = "Is it raining?", "I need the weather.", "Let me look.", "It is dry."
ARGUMENTS, SYSTEM, TOOLS = {"town": "Elm"}, "Be brief.", [{"name": "rain"}]
SPELT = json.dumps(ARGUMENTS)
OPENAI = [
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": LOOKING, "reasoning_content": PLAN, "tool_calls": [call("rain", SPELT)]},
    {"role": "tool", "tool_call_id": "c1", "content": "0 mm"},
    {"role": "assistant", "content": SAID, "annotations": [], "timestamp": "2026-01-01"},
]
ANTHROPIC = [
    {"role": "user", "content": [{"type": "text", "text": ASKED, "cache_control": {"type": "ephemeral"}}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": PLAN, "signature": "x"},
            {"type": "text", "text": LOOKING},
            {"type": "tool_use", "id": "c1", "name": "rain", "input": ARGUMENTS},
        ],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "0 mm"}]}],
    },
    {"role": "assistant", "content": [{"type": "text", "text": SAID}], "stop_reason": "end_turn"},
]
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": PLAN}], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": LOOKING}]},
    {"type": "function_call", "id": "f", "call_id": "c1", "name": "rain", "arguments": SPELT, "status": "completed"},
    {"type": "function_call_output", "call_id": "c1", "output": "0 mm"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": SAID}]},
]
PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": ASKED}]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": PLAN},
            {"type": "text", "content": LOOKING},
            {"type": "tool_call", "id": "c1", "name": "rain", "arguments": ARGUMENTS},
        ],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "0 mm"}]},
    {"role": "assistant", "parts": [{"type": "text", "content": SAID}], "finish_reason": "stop"},
]
SHAREGPT = [
    {"from": "human", "value": ASKED},
    {"from": "gpt", "value": LOOKING, "reasoning": PLAN, "tool_calls": [{"name": "rain", "arguments": ARGUMENTS}]},
    {"from": "observation", "name": "rain", "value": "0 mm"},
    {"from": "gpt", "value": SAID, "weight": 1},
]
SPAN = {"gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}], "gen_ai.tool.definitions": TOOLS}
SPAN |= {"gen_ai.input.messages": PARTS[:3], "gen_ai.output.messages": PARTS[3:]}
COMPLETION = {"object": "chat.completion", "choices": [{"message": OPENAI[3]}]}
SHAPES = {
    "openai": {"messages": [{"role": "system", "content": SYSTEM}, *OPENAI], "tools": TOOLS},
    "completion": {"system": SYSTEM, "messages": OPENAI[:3], "response": COMPLETION, "functions": TOOLS},
    "anthropic": {"system": [{"type": "text", "text": SYSTEM}], "messages": ANTHROPIC, "tools": TOOLS},
    "responses": {"instructions": SYSTEM, "input": ASKED, "output": ITEMS, "tools": TOOLS},
    "sharegpt": {"system": SYSTEM, "conversations": SHAREGPT, "tools": json.dumps(TOOLS)},
    "opentelemetry": {"span_id": "s", "attributes": {name: json.dumps(cell) for name, cell in SPAN.items()}},
}


@pytest.fixture
def shown(tmp_path):
    def show(given, *settings):
        file = write_rows(tmp_path / "logs.jsonl", given) if isinstance(given, list) else CASES / given
        options = [word for each in settings for word in ("--set", f"prepare.{each}")]
        return list(map(json.loads, in_process("data", "show", file, "--json", *options, cwd=tmp_path).splitlines()))

    return show


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_chat_reads_alike_in_every_shape(shown, tmp_path, shape, suffix):
    rows = [SHAPES[shape] | {"passed": False}]
    pandas.DataFrame(rows).to_csv(tmp_path / "logs.csv", index=False)
    [log] = shown(rows if suffix == "jsonl" else tmp_path / "logs.csv")
    assert (log["system"], log["question"]) == ('System: Be brief.\nTools: [{"name": "rain"}]\nUser: ', ASKED)
    assert "".join(log["steps"]) == f"<think>{PLAN}</think>\n\n{LOOKING}Call rain({SPELT}){SAID}"
    assert (log["contexts"], log["passed"]) == (["", "", "", "Result of rain: 0 mm\nAssistant: "], False)


def test_a_result_inside_the_assistants_message_is_context(shown):
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "search", "input": ARGUMENTS},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "hit", "title": "Dry"}]},
        {"type": "text", "text": SAID},
    ]
    [log] = shown([{"messages": [OPENAI[0], {"role": "assistant", "content": blocks}], "passed": True}])
    assert log["steps"] == [f"Call search({SPELT})", SAID]
    assert log["contexts"][1] == 'Result of search: [{"type": "hit", "title": "Dry"}]\nAssistant: '


def test_reasoning_under_two_names_is_read_once(shown):
    twice = OPENAI[3] | {"reasoning": PLAN, "reasoning_details": [{"type": "reasoning.text", "text": PLAN}]}
    assert "".join(shown([{"messages": [OPENAI[0], twice]}])[0]["steps"]).count(PLAN) == 1


@pytest.mark.parametrize(
    ("name", "outcomes", "steps", "step"),
    [
        ("input-output-passed.jsonl", [False, True], 2, "4 + 6 = 10."),
        ("thinking-field.jsonl", [True], 3, "4 * 6 = 24.</think>"),
        ("reasoning-beside-null.jsonl", [True], 3, "9 - 2 = 7.</think>"),
        ("reply-in-output.jsonl", [False], 2, "Twice 7 is 15."),
        ("calls-in-camel-case.jsonl", [True], 3, 'Call timetable({"line": 4})'),
        ("arguments-as-structs.parquet", [True, True], 2, 'Call price({"item": "tea"})'),
        ("outcome-in-score.jsonl", [False, True], 1, "10"),
        ("eval-log.json", [True, False], 1, "Yes"),
        ("example-in-prompt.jsonl", [False, True], 1, "10"),
        ("fenced-code.jsonl", [True], 3, "```python\ndef double(x):\n    y = 2 * x\n\n    return y\n```\n\n---"),
        ("blank-lines-with-a-space.jsonl", [True], 4, "Each has 6."),
        ("content-blocks.jsonl", [True], 3, 'Call calc({"sum": "4*6"})'),
        ("from-value-turns.json", [True], 2, 'Call weather({"town": "Elm"})'),
        ("response-items.jsonl", [True], 2, 'Call calc({"sum": "4*6"})'),
        ("calls-as-json-strings.jsonl", [True], 2, 'Call calc({"sum": "4*6"})'),
        ("text-parts-with-value.jsonl", [True], 1, "Seven."),
        ("message-parts.jsonl", [False], 2, 'Call timetable({"line": "bus"})'),
        ("errored-rollouts.jsonl", [True, False, None], 2, "The checks pass now."),
    ],
)
def test_a_case_gives_its_logs(shown, name, outcomes, steps, step):
    logs = shown(name)
    assert [(log["passed"], log["answer"]) for log in logs] == [(each, "") for each in outcomes]
    assert (len(logs[0]["steps"]), step in map(str.strip, logs[0]["steps"])) == (steps, True)
    assert name.startswith("eval") or choose_preset([CASES / name]) == "logs"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("system-beside-messages.jsonl", "in dozens"),
        ("functions-beside-messages.jsonl", "Counts an item"),
        ("example-in-prompt.jsonl", "What is 1 + 1?"),
    ],
)
def test_what_comes_before_the_question_is_context(shown, name, text):
    assert text in shown(name)[0]["system"]


@pytest.mark.parametrize("name", ["plus-minus-turns.jsonl", "plus-minus-conversations.jsonl"])
def test_signs_for_turns_are_labels(shown, name):
    [row] = shown(name)
    assert (row["step_labels"], len(row["wrong_steps"]), "=" in row["wrong_steps"][0]) == (2, 1, True)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("error-steps.jsonl", "`error_steps`.*`labels`"),
        ("no-problem-column.csv", "'response', 'passed'.*question_column"),
        ("trace-download.json", "trace"),
        ("rated-answers.jsonl", "`is_good`"),
        ([{"input": "2 + 2?", "output": "5", "model": "small"}], "`model`"),
        ([{"question": f"{n} + 2?", "answer": "5", "rating": n} for n in (1, 5)], "`rating`"),
        ([{"question": "2 + 2?", "response": "The answer is 5.", "answer": "5", "correct": False}], "`correct`"),
        ([{"question": "2 + 2?", "answer": "5", "review": {"mark": "INCORRECT"}}], r"`review\.mark`"),
        ([{"question": "2 + 2?", "response": "5", "grading": {"pass": False}}], r"outcome_column=grading\.pass"),
        ([{"rollout": {"turns": chat()}, "passed": True}], r"prepare\.messages_column=rollout\.turns"),
        ([{"messages": chat(), "eval": {"is_solved": True}}], r"prepare\.outcome_column=eval\.is_solved"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(shown, given, named):
    with pytest.raises(InputError, match=named):
        shown(given)


def test_a_reply_is_no_gold_answer(shown):
    assert [row["answer"] for row in shown("rollout-dump.jsonl")] == ["24", "7"]
    rated = shown("rated-answers.jsonl", "outcome_column=is_good")
    assert [(row["answer"], row["steps"], row["passed"]) for row in rated] == [("", ["63"], True), ("", ["46"], False)]


def test_a_set_that_was_checked_and_found_right_keeps_its_gold_answers(shown):
    rows = [{"question": f"{n} + 2?", "answer": n + 2, "correct": True} for n in range(3)]
    assert [row["answer"] for row in shown(rows)] == ["2", "3", "4"]


def test_parameters_name_other_columns_and_a_misspelt_one_is_refused(shown):
    rows = [{"Request": {"turns": OPENAI, "tools": TOOLS}, "checks": {"ok": "no"}, "passed": True}]
    settings = "messages_column=request.turns", "outcome_column=checks.ok"
    [log] = shown(rows, *settings)
    assert (log["passed"], "rain" in log["system"], log["steps"][-1]) == (False, True, SAID)
    assert shown([*rows, rows[0] | {"checks": {}}], *settings)[1]["passed"] is None
    with pytest.raises(InputError, match="group_column"):
        shown(rows, *settings, "group_column=ticket")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": OPENAI[:3], "final_answer": SAID}, ()),
        ({"messages": OPENAI[:3], "final_output": SAID}, ()),
        ({"messages": OPENAI[:3], "choices": COMPLETION["choices"]}, ()),
        ({"call": {"messages": OPENAI[:3], "response": {"body": COMPLETION}}}, ["messages_column=call.messages"]),
    ],
)
def test_a_reply_beside_its_chat_is_the_last_step(shown, row, settings):
    [log] = shown([row | {"passed": False}], *settings)
    assert (log["steps"][-1], log["answer"], log["passed"]) == (SAID, "", False)


def test_a_named_column_may_be_a_spans_attribute_or_in_a_list(shown):
    span = {"attributes": SPAN | {"app.ok": False}, "marks": [{"value": 1}]}
    assert [shown([span], f"outcome_column={name}")[0]["passed"] for name in ("app.ok", "marks.0.value")] == [
        False,
        True,
    ]


def test_an_error_that_explains_most_failures_voids_only_those_of_the_infrastructure(shown):
    errors = ["AssertionError: 4 != 5", "NameError: x", "Connection reset"]
    rows = [{"messages": chat(), "passed": False, "error": error} for error in errors]
    rows.append({"messages": chat(), "reward": 0, "status": "error"})
    assert [log["passed"] for log in shown(rows)] == [False, False, None, None]


def test_a_stray_minus_one_makes_no_wrong_label_neutral(shown):
    rows = [{"messages": chat(), "step_labels": [1, 0]}] * 59
    with pytest.raises(InputError, match="line 60"):
        shown([*rows, {"messages": chat(), "step_labels": [1, -1]}])


def test_a_first_row_that_is_odd_does_not_decide_the_format(shown):
    problems = [{"question": f"{n} + 2?", "answer": n + 2} for n in range(3)]
    odd = {"question": "Why?", "response": "So.", "passed": True}
    assert [row["answer"] for row in shown([odd, *problems])] == ["", "2", "3", "4"]


def test_no_escape_code_of_a_file_reaches_the_terminal(tmp_path):
    rows = [{"messages": chat("Why\x1b[2J?", price="\x9b1m"), "passed": True, "\x1b[31m": 1}]
    result = prmflow("data", "show", write_rows(tmp_path / "a.jsonl", rows), cwd=tmp_path)
    assert ("[2J" in result.stdout, {"\x1b", "\x9b"} & set(result.stdout + result.stderr)) == (True, set())
