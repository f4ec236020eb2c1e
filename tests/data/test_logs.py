"""Logs with outcomes and partial labels, from the file to the splits."""

import json
import re

import pandas
import pytest

from prmflow import InputError
from prmflow.config.data_stages import PrepareParams
from prmflow.core.problem import LOGGED
from prmflow.core.splitter import Splitter
from prmflow.core.steps import own_text
from prmflow.data.collection import collect
from prmflow.data.splits import split
from prmflow.domains.math.problems import MathDomain
from support.commands import in_process
from support.logs import TOOLS, agent_logs, chat, write_rows

PLAIN = {"problem": "What is 2 + 3?", "response": "Add them.\n\n2 + 3 = 5.\n\nSo 5."}


@pytest.fixture
def collected(tmp_path):
    def run(*rows, **params):
        write_rows(tmp_path / "logs.jsonl", rows)
        return collect(PrepareParams(data=str(tmp_path), **params), MathDomain(), Splitter("paragraph"))

    return run


def labels_of(tree):
    return [(len(each.node), "neutral" if each.neutral else each.value) for each in tree.labels]


@pytest.mark.parametrize(
    ("column", "passed", "failed"),
    [
        ("passed", True, False),
        ("Correct", "TRUE", "false"),
        ("success", 1, 0),
        ("reward", 0.5, 0.49),
        ("reward", 1.0, -1),
        ("reward", "0,75", "0,125"),
        ("result", "pass", "FAIL"),
        ("answer", "passed", "failed"),
        ("label", True, False),
    ],
)
def test_an_outcome_is_never_a_gold_answer(collected, column, passed, failed):
    found = collected(PLAIN | {column: passed}, PLAIN | {column: failed})
    assert [(tree.problem.answer, tree.logs[0].correct) for tree in found.labelled] == [("", True), ("", False)]
    assert (found.problems, found.skipped) == ([], [])


def test_pass_and_fail_without_a_response_are_refused(collected):
    with pytest.raises(InputError, match=r"line 1 .*`response`"):
        collected({"question": "Why?", "result": "pass"})


def test_a_verdict_outranks_a_reward_and_two_verdicts_must_agree(collected):
    found = collected(PLAIN | {"passed": False, "reward": 7}, PLAIN | {"passed": True, "correct": False})
    assert [tree.logs[0].correct for tree in found.labelled] == [False]
    assert re.search("passed.*correct", found.skipped[0]["reason"])


def test_rewards_on_another_scale_are_refused(collected):
    with pytest.raises(InputError, match=r"line 2 .*`reward`.*outcome_column"):
        collected(*(PLAIN | {"reward": stars} for stars in (1, 5, 1, 4)))


def test_a_list_of_responses_has_a_list_of_outcomes(collected):
    [tree] = collected({"problem": "Why?", "responses": ["One.", "Two."], "correct": [True, False]}).labelled
    assert [(log.steps, log.correct) for log in tree.logs] == [(("One.",), True), (("Two.",), False)]


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        (PLAIN | {"labels": [None, None, True]}, [(3, 1)]),
        (PLAIN | {"step_labels": [1, 0, None]}, [(1, 1), (2, 0)]),
        (PLAIN | {"step_labels": [1, 0, -1]}, [(1, 1), (2, "neutral"), (3, 0)]),
        (PLAIN | {"labels": ["Neutral", 0.25, "wrong"]}, [(1, "neutral"), (2, 0.25), (3, 0)]),
        ({"problem": "Why?", "steps": ["a", "b", "c"], "labels": [None, False, None]}, [(2, 0)]),
        ({"prompt": "Why?", "completions": ["a", "b", "c"], "labels": [None, None, True]}, [(3, 1)]),
        ({"messages": chat(), "step_labels": {"2": 1, "4": -1}}, [(1, 1), (3, 0)]),
        ({"messages": chat(), "labels": [True, False]}, [(1, 1), (3, 0)]),
        ({"messages": chat(), "labels": [None, False, None]}, [(2, 0)]),
    ],
)
def test_labels_may_be_partial_and_by_step_or_by_message(collected, row, labels):
    [tree] = collected(row).labelled
    assert (labels_of(tree), len(tree.logs[0].steps)) == (labels, 3)


@pytest.mark.parametrize(
    ("labels", "reason"),
    [([True], "1 .* 3 "), ({"3": 1}, "index 3"), ([2, 1, 1], "'2'")],
)
def test_labels_that_fit_no_step_leave_their_row_out(collected, labels, reason):
    found = collected({"messages": chat(), "passed": True}, {"messages": chat(), "step_labels": labels})
    assert len(found.labelled) == 1
    assert re.search(reason, found.skipped[0]["reason"])


def test_a_gold_answer_keeps_a_row_a_problem_unless_outcomes_are_preferred(collected, capsys):
    row = PLAIN | {"answer": "5", "correct": False}
    [problem] = collected(row).problems
    assert (problem.answer, problem.extra[LOGGED]) == ("5", [PLAIN["response"]])
    assert "--preset logs" in capsys.readouterr().err
    assert collected(row, prefer_outcomes=True).labelled[0].logs[0].correct is False


def test_a_chat_with_a_gold_answer_is_a_logged_solution_or_is_graded(collected):
    messages = [{"role": "user", "content": "What is 2 + 3?"}, {"role": "assistant", "content": "The answer is 5."}]
    assert collected({"messages": messages, "answer": "5"}).problems[0].extra[LOGGED] == ["The answer is 5."]
    rows = [{"messages": chat(reply="The answer is 6."), "answer": gold} for gold in (6, 7)]
    assert [tree.logs[0].correct for tree in collected(*rows, prefer_outcomes=True).labelled] == [True, False]


def test_a_log_whose_gold_is_in_another_file_is_a_logged_solution(collected, tmp_path):
    write_rows(tmp_path / "problems.jsonl", [{"question": "What is 2 + 3?", "answer": "5"}])
    found = collected(PLAIN | {"correct": True})
    assert (found.problems[0].extra[LOGGED], found.labelled) == ([PLAIN["response"]], [])


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json", ".xlsx"])
def test_logs_read_alike_from_a_table(tmp_path, suffix):
    rows = [row | {"tools": TOOLS, "step_labels": [None, row["passed"], None]} for row in agent_logs(4)]
    frame, file = pandas.DataFrame(rows), tmp_path / f"logs{suffix}"
    writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    writers[suffix](file, index=False) if suffix in writers else frame.to_json(file, orient="records")
    plain = write_rows(tmp_path / "plain.jsonl", rows)
    ours, theirs = (in_process("data", "show", each, "--json", cwd=tmp_path) for each in (file, plain))
    assert ours == theirs
    assert json.loads(ours.splitlines()[1])["labels"] == [None, "wrong", None]


def test_outcomes_label_the_training_logs_that_have_no_step_label(collected):
    rows = list(agent_logs(60))
    splits = split(collected(*rows, *(row | {"labels": [True, None, None]} for row in rows[:30])), PrepareParams())
    sources = {tuple(label.source for label in tree.labels) for tree in splits.labelled["train"]}
    assert sources == {("outcome",) * 3, ("log",)}
    assert all(each.value == tree.logs[0].correct for tree in splits.labelled["train"] for each in tree.labels[1:])
    held_out = splits.labelled["validation"]
    assert {label.source for tree in held_out for label in tree.labels} == {"log"}
    assert {tree.problem.extra["topic"] for tree in held_out} == {"shop", "farm"}


def test_a_shared_template_makes_no_near_duplicates_and_a_system_prompt_moves_no_question(collected):
    template = " ".join(f"word{chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(300))
    questions = [own_text(tree.problem.question) for tree in collected(*agent_logs(60)).labelled]
    rows = [
        {"messages": chat(f"{template} {question}", system=system), "passed": True}
        for question in questions
        for system in ("It is Monday.", "It is Friday.")
    ]
    splits = split(collected(*rows), PrepareParams())
    asked = {name: {own_text(tree.problem.question) for tree in own} for name, own in splits.labelled.items()}
    assert len(asked["train"]) > 30
    assert asked["train"].isdisjoint(asked["validation"] | asked["test"])


def test_real_agent_logs_keep_every_label(public_data):
    found = collect(PrepareParams(data=str(public_data / "agents")), MathDomain(), Splitter("paragraph"))
    labels = [label for tree in found.labelled for label in tree.labels]
    assert (len(found.labelled), sum(tree.logs[0].correct for tree in found.labelled), found.skipped) == (250, 163, [])
    assert (len(labels), sum(not each.value for each in labels), sum(each.neutral for each in labels)) == (734, 179, 56)
