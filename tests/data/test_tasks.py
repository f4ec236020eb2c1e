"""A task stays in one split, and logs that only open alike are different tasks."""

from collections import defaultdict

import pytest

from prmflow.config.data_stages import PrepareParams
from prmflow.core.tree import REVIEW
from prmflow.data.builtin import builtin_problems
from prmflow.data.collection import collect
from prmflow.data.placement import SplitsLock
from prmflow.data.splits import split
from prmflow.domains.math.problems import MathDomain
from support import TESTS
from support.logs import chat, write_rows

QUESTIONS = [problem.question for problem in builtin_problems(160)]
BOILERPLATE = "You are in the folder of the shop and may run any command that you need."


def opened(opening, question):
    return [{"role": "user", "content": opening}, {"role": "assistant", "content": "Hello."}, *chat(question)[1:]]


@pytest.fixture
def splits_of(tmp_path):
    def run(rows, lock=None, **params):
        path = write_rows(tmp_path / "logs.jsonl", rows) if isinstance(rows, list) else rows
        params = PrepareParams(data=str(path), prefer_outcomes=True, **params)
        return split(collect(params, MathDomain()), params, lock)

    return run


def places(splits, column):
    found = defaultdict(set)
    for name, trees in splits.labelled.items():
        for tree in trees:
            found[tree.problem.extra[column]].add(name)
    return found


def trials(column):
    return [
        {"messages": chat(question), "passed": True, column: n // 4, "n": n} for n, question in enumerate(QUESTIONS)
    ]


@pytest.mark.parametrize(("column", "named"), [("task_id", None), ("session_id", None), ("ticket", "ticket")])
def test_the_trials_of_a_task_share_a_split(splits_of, column, named):
    found = places(splits_of(trials(column), group_column=named), column).values()
    assert set(map(frozenset, found)) == {frozenset([name]) for name in ("train", "validation", "test")}


def test_an_id_of_one_log_moves_it_nowhere(splits_of):
    rows = trials("other")
    assert places(splits_of([row | {"session_id": row["n"]} for row in rows]), "n") == places(splits_of(rows), "n")


def test_splits_that_were_given_without_tasks_stand_and_a_divided_task_grows_in_train(splits_of):
    rows, lock = trials("task_id"), SplitsLock()
    before = places(splits_of([{**row, "task_id": None} for row in rows if row["n"] % 4], lock), "n")
    after = splits_of(rows, lock)
    assert {n: own for n, own in places(after, "n").items() if n in before} == before
    trained = {n // 4 for n, own in before.items() if own == {"train"}}
    assert all(own == {"train"} for n, own in places(after, "n").items() if n not in before and n // 4 in trained)
    assert after.unmoved


@pytest.mark.parametrize("opening", ["Hi", BOILERPLATE])
@pytest.mark.parametrize("has_ids", [False, True])
def test_logs_that_open_alike_are_split_by_what_follows(splits_of, opening, has_ids):
    rows = [
        {"messages": opened(opening, question), "passed": passed, "n": n} | ({"task_id": n} if has_ids else {})
        for n, question in enumerate(QUESTIONS)
        for passed in (True, False)
    ]
    splits = splits_of(rows)
    assert all(len(own) == 1 for own in places(splits, "n").values())
    assert (len(splits.labelled["train"]) > 80, len(splits.labelled["validation"]) > 20) == (True, True)


def test_boilerplate_that_only_some_logs_have_makes_them_no_one_task(splits_of):
    rows = [
        {"messages": opened("Hi" if n % 4 else BOILERPLATE, each), "passed": True, "n": n}
        for n, each in enumerate(QUESTIONS)
    ]
    assert len(splits_of(rows).labelled["train"]) == len(
        splits_of([row | {"messages": chat(QUESTIONS[row["n"]])} for row in rows]).labelled["train"]
    )


def test_ids_tell_tasks_apart_where_the_user_always_says_the_same(splits_of):
    splits = splits_of([{"messages": chat(BOILERPLATE, price=str(n)), "passed": True, "task_id": n} for n in range(60)])
    assert (len(places(splits, "task_id")), len(splits.labelled["validation"]) > 3) == (60, True)


def test_rollouts_of_one_question_stay_together_however_the_user_goes_on(splits_of):
    rows = [
        {"messages": opened(QUESTIONS[n // 4], question), "passed": True, "n": n // 4}
        for n, question in enumerate(QUESTIONS)
    ]
    assert all(len(own) == 1 for own in places(splits_of(rows, validation_share=0.4), "n").values())


def test_a_review_finds_its_task(splits_of):
    rows = [{"messages": opened("Hi", question), "passed": True} for question in QUESTIONS]
    tree = splits_of(rows).labelled["validation"][0]
    steps = tree.logs[0].steps
    review = {"source": REVIEW, "problem": "Hi", "steps": steps, "labels": [*[None] * (len(steps) - 1), "wrong"]}
    [rated] = (each for each in splits_of([*rows, review]).labelled["validation"] if each.labels)
    assert (rated.problem.id, rated.labels[0].node) == (tree.problem.id, steps)


def test_all_tasks_behind_one_boilerplate_message_are_used(splits_of):
    sizes = [
        len(trees) for trees in splits_of(TESTS / "fixtures/cases/logs/same-opening-message.jsonl.gz").labelled.values()
    ]
    assert (sum(sizes), min(sizes[:3]) > 10) == (150, True)


def test_no_task_of_tau_bench_is_in_two_splits(splits_of, public_data):
    found = places(splits_of(public_data / "tau_bench/tau_airline.json.gz"), "task_id")
    assert (len(found), {len(own) for own in found.values()}) == (50, {1})
