"""The annotate stage on a team's logs, with a judge behind a chat API."""

import asyncio
import re
import shutil
from contextlib import chdir, nullcontext

import pytest
from aiohttp import web
from prmflow.stages.annotate import annotate
from prmflow.stages.generate import generate
from prmflow.stages.prepare import prepare

from prmflow.core import concurrency
from prmflow.core.errors import InputError
from prmflow.core.files import read_json
from prmflow.core.problem import Problem
from prmflow.core.steps import MARK
from prmflow.core.tree import read_trees
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.model.servers import endpoint
from prmflow.sampling.judge import open_judge
from prmflow.training.objective import OUTCOME_ONLY
from prmflow.workspace import models
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import refuse_conflicts
from prmflow.workspace.preflight import check_data
from support.commands import dvc
from support.logs import agent_logs, write_rows
from support.server import StandIn, serving
from support.small import PROBLEMS, configure, write_problems

LOGS = list(agent_logs(60))


class LogJudge(StandIn):
    """Names the step that says `Oops`. `requests` has every request that arrived, whatever the reply."""

    @property
    def prompts(self):
        return [body["messages"][0]["content"] for body in self.requests]

    async def _chat(self, request):
        self.requests.append(body := await request.json())
        prompt = body["messages"][0]["content"]
        if self.failures and (status := self.failures.pop(0)) != 200:
            return web.Response(status=status, text="planted failure")
        if len(prompt) > 5000:
            return web.Response(status=400, text="This model's maximum context length is 1000 tokens.")
        wrong = re.search(r"<step (\d+)> Oops", prompt)
        choice = {"message": {"content": f"First wrong step: {wrong[1] if wrong else 'none'}"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"completion_tokens": 4}})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0)
    with serving("judge", LogJudge) as server:
        yield server


@pytest.fixture
def workspace(tmp_path, server):
    create_workspace(tmp_path / "work", "logs", [write_rows(tmp_path / "logs.jsonl", LOGS[:40])])
    workspace = Workspace(tmp_path / "work")
    labelled = [{"messages": row["messages"], "labels": [True, row["passed"], None]} for row in agent_logs(80)]
    write_rows(workspace.root / "data/labelled.jsonl", labelled[len(LOGS) :])
    judge = {"annotate__method": "judge", "annotate__judge__model": "judge", "runtime__judge_url": server.url}
    configure(workspace, prepare__near_duplicate=1, **judge)
    return workspace


def run(workspace, rows=None, **changes):
    """The stages up to annotate, without DVC. Returns its metrics."""
    if rows:
        write_rows(workspace.root / "data/logs.jsonl", rows)
    configure(workspace, **changes)
    params = refuse_conflicts(workspace.params())
    with chdir(workspace.root):
        prepare(workspace, params)
        check_data(workspace, params)
        asyncio.run(generate(workspace, params, "train"))
        asyncio.run(annotate(workspace, params))
    return read_json(workspace.metrics("annotate"))


def numbers_in(line):
    return re.findall(r"\d[\d:]*\d|\d", line)


def warning_about(parameter, capsys):
    [line] = (line for line in capsys.readouterr().err.splitlines() if line.startswith("warning") and parameter in line)
    return line


def training_logs(workspace):
    """Those that came with no step label."""
    trees = read_trees(workspace.imported("train"))
    return [tree for tree in trees if all(label.source == "outcome" for label in tree.labels)]


def judged(workspace):
    return {tree.problem.id: tree for tree in read_trees(workspace.labels) if tree.labels}


def test_the_judges_labels_replace_those_of_outcomes(workspace, server):
    metrics = run(workspace, annotate__spans=2, annotate__mutation__right_solutions=1)
    logs = training_logs(workspace)
    assert metrics["judge_requests"] == len(server.requests) == len(logs) > 10
    for tree, log in zip(read_trees(workspace.labels), logs, strict=True):
        assert tree.rollouts == log.rollouts
        values = [1, 1, 1] if tree.logs[0].correct else [1, 0]
        assert [(label.value, label.source) for label in tree.labels] == [(value, "judge") for value in values]
    failed = next(tree.problem.id for tree in logs if not tree.logs[0].correct)
    trained = [label for tree in workspace.training_trees() if tree.problem.id == failed for label in tree.labels]
    assert [(label.value, label.source) for label in trained] == [(1, "judge"), (0, "judge"), (0, "outcome")]


def test_the_judge_sees_context_apart_from_the_steps(workspace, server):
    run(workspace)
    assert not any(MARK in prompt for prompt in server.prompts)
    assert re.search(
        r"\n<context>\nSystem: Be brief.\nUser: .+\n</context>\n<step 1> Call price.+\n"
        r"<context>\nResult of price: 3\n</context>\n<step 2> \w+, that gives \d+.\n<step 3> The answer is \d+.\n\n",
        server.prompts[0],
    )


def test_a_plain_solution_keeps_its_released_prompt_and_key(workspace, server):
    async def ask():
        params = workspace.params()
        async with open_judge(params.annotate.judge, params.runtime, workspace.journals) as judge:
            return await judge.first_error(Problem("Why?", ""), ("One.\n", "Oops.\n"))

    assert asyncio.run(ask()) == 1
    assert server.prompts[0].startswith(
        "Check this solution, one step at a time.\n\nProblem: Why?\n\n<step 1> One.\n<step 2> Oops.\n\nA step is wrong"
    )
    [journal] = workspace.journals.rglob("*.jsonl")
    assert '"policy": "judge@main#55209558f5b2"' in journal.read_text()


class LogTeacher:
    async def score(self, question, steps):
        return ScoringConfig().read(StepProbabilities([float("Oops" not in step) for step in steps], []))


def test_a_teacher_labels_logs_by_the_same_path(workspace, monkeypatch, backbone):
    monkeypatch.setattr(models, "_incremental", lambda *_, **__: nullcontext(LogTeacher()))
    run(workspace, annotate__method="teacher", annotate__teacher__model=backbone)
    labelled = judged(workspace)
    assert len(labelled) == len(training_logs(workspace))
    assert {(tree.logs[0].correct, *(label.value for label in tree.labels)) for tree in labelled.values()} == {
        (True, 1, 1, 1),
        (False, 1, 0),
    }


def test_a_teacher_that_waits_for_samples_is_not_loaded(workspace, capsys):
    metrics = run(workspace, annotate__method="teacher", prepare__prefer_outcomes=False)
    assert "labels" not in metrics
    assert "teacher" in warning_about("prepare.prefer_outcomes", capsys)


def test_logs_with_step_labels_or_reviews_are_not_sent(workspace, server):
    run(workspace, annotate__method="outcome")
    assert (list(read_trees(workspace.labels)), server.requests) == ([], [])
    labelled, reviewed, *others = training_logs(workspace)
    rows = [row | ({"labels": [None, True, None]} if row["id"] == labelled.problem.extra["id"] else {}) for row in LOGS]
    review = {"source": "review", "problem": reviewed.problem.question, "steps": reviewed.logs[0].steps}
    write_rows(workspace.root / "data/reviews.jsonl", [review | {"labels": ["right", None, None]}])
    run(workspace, rows[:40], annotate__method="judge")
    assert list(judged(workspace)) == [tree.problem.id for tree in others]
    assert len(server.requests) == len(others)


def test_logs_with_no_outcome_are_labelled(workspace):
    rows = [{"messages": row["messages"]} for row in LOGS[:40]]
    assert run(workspace, rows)["labelled_problems"] == len(training_logs(workspace)) > 10


def test_a_log_that_is_too_long_is_counted_and_skipped(workspace, capsys):
    run(workspace, annotate__method="outcome")
    long = training_logs(workspace)[0].problem.extra["id"]
    more = [{"role": "assistant", "content": "And so on. " * 500}]
    rows = [row | {"messages": row["messages"] + more} if row["id"] == long else row for row in LOGS[:40]]
    metrics = run(workspace, rows, annotate__method="judge")
    assert (metrics["logs_too_long"], metrics["solutions_without_verdict"]) == (1, 0)
    assert metrics["labelled_problems"] == len(training_logs(workspace)) - 1
    assert numbers_in(warning_about("annotate.judge.max_tokens", capsys)) == ["1"]


def test_the_budget_goes_to_failed_logs_and_is_announced(workspace, server, capsys, monkeypatch):
    monkeypatch.setattr(concurrency, "sleep", lambda seconds: asyncio.sleep(0))
    metrics = run(workspace, annotate__judge__max_requests=5, runtime__judge_requests_per_minute=2)
    left, said = len(training_logs(workspace)) - 5, capsys.readouterr().err
    assert len(server.requests) == metrics["judge_requests"] == 5
    assert (metrics["solutions_over_judge_budget"], metrics["solutions_without_verdict"]) == (left, 0)
    assert [tree.logs[0].correct for tree in judged(workspace).values()] == [False] * 5
    lines = [numbers_in(line) for line in said.splitlines() if line.startswith("annotate")]
    assert ["5", "0:02:30", "2", str(5 + left), "0", str(left)] in lines
    assert ["5", str(left)] in lines


def test_each_problem_gets_a_verdict_before_any_gets_a_second(workspace):
    failed = [row | {"passed": False} for row in LOGS[:40]]
    again = [row | {"messages": [*row["messages"], {"role": "assistant", "content": "Done."}]} for row in failed]
    assert run(workspace, failed + again, annotate__judge__max_requests=12)["labelled_problems"] == 12


def test_retries_come_out_of_the_budget(workspace, server, capsys):
    server.failures = [429, 200, 503, 500]
    metrics = run(workspace, annotate__judge__max_requests=8)
    assert len(server.requests) == metrics["judge_requests"] == 8
    assert len(judged(workspace)) == 5
    assert numbers_in(warning_about("annotate.judge.max_requests", capsys)) == ["3"]


def test_retries_keep_to_the_rate(workspace, server, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(concurrency, "sleep", sleep)
    monkeypatch.setattr(concurrency, "monotonic", lambda: sum(waits))
    server.failures = [429, 200, 503]
    run(workspace, runtime__judge_requests_per_minute=30)
    assert len(server.requests) == len(training_logs(workspace)) + 2
    assert waits == [0] + [2] * (len(server.requests) - 1)


def test_an_interrupted_run_goes_on_with_what_is_left_of_its_budget(workspace, server):
    server.failures = [200, 401, 401, 401, 401, 401]
    with pytest.raises(InputError, match=rf"{re.escape(server.url)}.*key"):
        run(workspace, annotate__judge__max_requests=6)
    server.failures = []
    assert run(workspace)["judge_requests"] == 5
    assert len(judged(workspace)) == 6


def test_a_budget_of_nothing_leaves_the_outcomes_to_train_on(workspace, server):
    assert run(workspace, annotate__judge__max_requests=0)["labels"] == 0
    assert server.requests == []


@pytest.mark.parametrize("missing", ["annotate__judge__model", "runtime__judge_url"])
def test_a_judge_that_is_not_set_is_refused(workspace, missing):
    configure(workspace, **{missing: None})
    with pytest.raises(InputError, match=missing.replace("__", r"\.")):
        refuse_conflicts(workspace.params())


def test_the_outcome_loss_takes_the_outcomes_of_logs(workspace):
    changes = {"train__loss": "outcome", "evaluate__aggregation": "last"}
    run(workspace, annotate__method="outcome", **changes)
    params = workspace.params().train
    terms = [term for tree in workspace.training_trees() for term in OUTCOME_ONLY.terms(tree, params)]
    assert [term.target for term in terms] == [tree.logs[0].correct for tree in training_logs(workspace)]
    with pytest.raises(InputError, match=r"train\.loss.*annotate\.method"):
        run(workspace, annotate__method="judge")


def test_logged_solutions_with_an_outcome_are_still_judged(workspace):
    rows = [
        {"problem": row["messages"][1]["content"], "response": row["messages"][-1]["content"], "correct": row["passed"]}
        for row in LOGS[:40]
    ]
    write_problems(workspace.root / "data/golds.jsonl", PROBLEMS[100:140])
    metrics = run(workspace, rows, prepare__prefer_outcomes=False, generate__logged__train=True)
    assert metrics["labelled_problems"] == len(training_logs(workspace)) > 10


@pytest.mark.flows
def test_each_week_adds_a_budget_of_verdicts_on_any_machine(workspace, server):
    def repro(*flags):
        before = len(server.requests)
        dvc("repro", *flags, "annotate", cwd=workspace.root)
        shutil.rmtree(workspace.state)  # A fresh clone has only what DVC pulls.
        return len(server.requests) - before

    configure(workspace, annotate__judge__max_requests=4)
    assert repro() == 4
    first, labels = judged(workspace), workspace.labels.read_bytes()
    assert repro("--force", "--single-item") == 0
    assert workspace.labels.read_bytes() == labels

    configure(workspace, annotate__judge__max_requests=6)
    assert repro() == 2

    corrected = next(iter(first.values()))
    review = {"source": "review", "problem": corrected.problem.question, "steps": corrected.logs[0].steps}
    write_rows(workspace.root / "data/reviews.jsonl", [review | {"labels": ["wrong", None, None]}])
    write_rows(workspace.root / "data/more.jsonl", LOGS[40:])
    assert repro() == 6
    assert len(judged(workspace)) == 12
    assert first.keys() < judged(workspace).keys()
