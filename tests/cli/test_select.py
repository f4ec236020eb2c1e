"""`prmflow select`, and TRL's trainers on what it writes."""

import json
import re

import pytest
from datasets import load_dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from typer.testing import CliRunner

from prmflow import InputError
from prmflow.cli import scoring
from prmflow.cli.app import app
from support.logs import chat, write_rows
from support.reward_models import save_disliking

GOOD, FAIR, BAD = "So 2 + 3 = 5.", "So 2 + 3 = 5, with 7 left over of them.", "7 7"
ROWS = [
    {"id": "a-bad", "problem": "A?", "response": BAD},
    {"id": "b-good", "problem": "B?", "steps": [GOOD, GOOD]},
    {"id": "a-good", "problem": "A?", "response": GOOD},
    {"id": "c-alone", "problem": "C?", "response": BAD},
    {"id": "b-fair", "problem": "B?", "response": FAIR},
    {"id": "a-fair", "problem": "A? ", "response": FAIR},
    {"id": "a-long", "problem": "A?", "response": "5\n" * 500},
    {"id": "a-cut", "problem": "A?", "response": "5", "finish_reason": "length"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return save_disliking(tmp_path_factory.mktemp("model"), tokenizer, "7")


def select(model, folder, rows, *options):
    file = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    result = CliRunner().invoke(app, ["select", str(file), "--model", model, *map(str, options)])
    return list(map(json.loads, result.stdout.splitlines())), result


def account(result):
    """The numbers of the summary, and how many solutions were left out for each reason."""
    lines = result.stderr.splitlines()
    reasons = [line for line in lines if line.startswith("  ")]
    summary = lines[lines.index(reasons[0]) - 1]
    return list(map(int, re.findall(r"\d+", summary))), {each: int(re.search(r"\d+", each)[0]) for each in reasons}


def left_out_by(name, result):
    return [count for reason, count in account(result)[1].items() if name in reason]


def test_sft_keeps_each_problems_best_and_accounts_for_every_other(model, tmp_path):
    rows, result = select(model, tmp_path, ROWS, "--to", "sft", "--min-score", 0.5)
    assert [(row["id"], row["prompt"], row["completion"]) for row in rows] == [
        ("b-good", [{"role": "user", "content": "B?"}], [{"role": "assistant", "content": f"{GOOD}\n{GOOD}"}]),
        ("a-good", [{"role": "user", "content": "A?"}], [{"role": "assistant", "content": GOOD}]),
    ]
    summary, reasons = account(result)
    assert (summary, list(reasons.values())) == ([2, 8, 3, 2], [3, 1, 1, 1])
    assert left_out_by("--min-score", result) == left_out_by("finish_reason", result) == [1]


def test_dpo_pairs_the_best_with_the_worst_if_they_are_far_enough_apart(model, tmp_path):
    rows, result = select(model, tmp_path, ROWS, "--to", "dpo", "--min-gap", 0.5)
    assert [(row["chosen_id"], row["rejected_id"]) for row in rows] == [("a-good", "a-bad")]
    assert (list(account(result)[1].values()), left_out_by("--min-gap", result)) == ([2, 1, 1, 1, 1], [2])


def test_a_list_of_responses_is_one_problem_and_copies_make_no_pair(model, tmp_path):
    given = [{"id": 1, "problem": "A?", "responses": [BAD, GOOD]}, {"id": 2, "problem": "B?", "responses": [GOOD] * 2}]
    [row], result = select(model, tmp_path, given, "--to", "dpo")
    assert (row["id"], row["chosen"][0]["content"], row["rejected"][0]["content"]) == (1, GOOD, BAD)
    assert (list(account(result)[1].values()), left_out_by("--min-gap", result)) == ([2], [])


def test_with_gold_answers_a_well_scored_courtesy_is_rejected_and_never_chosen(model, tmp_path):
    right = "7 - 2 = 5.\nThe answer is 5."
    given = [
        {"problem": name, "responses": ["Thanks!", right], "Answer": gold} for name, gold in (("A?", 5), ("B?", 6))
    ]
    assert select(model, tmp_path, given, "--to", "dpo")[0][0]["chosen"][0]["content"] == "Thanks!"
    [row], result = select(model, tmp_path, given, "--to", "dpo", "--answer-column", "answer")
    assert (row["chosen"][0]["content"], row["rejected"][0]["content"], row["rejected_score"]) == (right, "Thanks!", 0)
    assert (list(account(result)[1].values()), left_out_by("--min-", result)) == ([2], [])
    _, result = select(model, tmp_path, given, "--to", "sft", "--answer-column", "gold")
    assert re.search("line 1.*'gold'.*--answer-column", str(result.exception))


def test_a_chat_is_split_after_the_users_last_message_and_earlier_turns_do_not_count(model, tmp_path):
    history = [
        {"role": "user", "content": "A?"},
        {"role": "assistant", "content": BAD},
        {"role": "user", "content": "B?"},
    ]
    given = [{"messages": [*history, {"role": "assistant", "content": text}]} for text in (FAIR, GOOD)]
    [row], _ = select(model, tmp_path, given, "--to", "sft", "--min-score", 0.5)
    assert (row["prompt"], row["completion"]) == (history, [{"role": "assistant", "content": GOOD}])


def test_rows_are_written_while_later_ones_are_still_unread(model, tmp_path, monkeypatch, capsys):
    file, read = write_rows(tmp_path / "rows.jsonl", [{"problem": f"{n}?", "response": GOOD} for n in range(300)]), []
    reader, seen = scoring.read_each_row, []
    monkeypatch.setattr(scoring, "read_each_row", lambda path: (read.append(row) or row for row in reader(path)))
    monkeypatch.setattr(scoring, "clear_line", lambda: seen.append(len(read) - 300))
    assert len(select(model, tmp_path, file, "--to", "sft")[0]) == 300
    assert max(rows_read - written for written, rows_read in enumerate(seen)) <= 2 * scoring.SOLUTIONS_AT_ONCE


def test_a_bad_row_is_named_and_the_others_are_kept(model, tmp_path):
    _, result = select(model, tmp_path, [{"problem": "A?"}, *ROWS], "--to", "sft", "-o", tmp_path / "out.jsonl")
    assert isinstance(result.exception, InputError)
    assert re.match(r"1 .*line 1\b", str(result.exception))
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("--to", "kto"), "--to"),
        (("--to", "sft", "--min-gap", 0.1), "--min-gap"),
        (("--to", "sft", "-o", "rows.jsonl"), "--output"),
    ],
)
def test_bad_options_are_refused(model, tmp_path, monkeypatch, options, named):
    monkeypatch.chdir(tmp_path)
    error = select(model, tmp_path, ROWS, *options)[1].exception
    assert isinstance(error, InputError)
    assert str(error).startswith(named)


@pytest.mark.parametrize(("to", "trainer", "config"), [("sft", SFTTrainer, SFTConfig), ("dpo", DPOTrainer, DPOConfig)])
def test_trl_trains_on_the_file(model, backbone, tmp_path, to, trainer, config):
    tools = [{"type": "function", "function": {"name": "price"}}]
    chats = [
        {"id": f"chat-{n}", "messages": [*chat()[:-1], {"role": "assistant", "content": text}], "tools": tools}
        for n, text in enumerate((GOOD, BAD))
    ]
    select(model, tmp_path, [*ROWS, *chats], "--to", to, "-o", (file := tmp_path / "out.jsonl"))
    data = load_dataset("json", data_files=str(file), split="train", cache_dir=tmp_path / "cache")
    settings = config(str(tmp_path), max_steps=1, bf16=False, use_cpu=True, report_to="none", save_strategy="no")
    training = trainer(
        backbone, args=settings, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(backbone)
    )
    assert len(training.train_dataset) == {"sft": 4, "dpo": 3}[to]
    assert training.train().training_loss > 0
