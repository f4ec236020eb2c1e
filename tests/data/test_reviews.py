"""A reviewed label replaces the others of its step, and adding reviews changes nothing else."""

import re
from collections import Counter

import pytest

from prmflow import InputError
from prmflow.config.data_stages import Limits, PrepareParams
from prmflow.config.model_stages import TrainParams
from prmflow.core.labels import training_trees
from prmflow.core.problem import Problem
from prmflow.core.splitter import Splitter
from prmflow.core.tree import Label, Tree, tree_writer
from prmflow.data.collection import collect
from prmflow.data.splits import split
from prmflow.domains.math.problems import MathDomain
from prmflow.training.objective import get_objective
from prmflow.training.terms import tree_terms, warn_of_unknown_sources
from support.logs import agent_logs, write_rows


def prepared(folder, **params):
    params = PrepareParams(data=str(folder), **params)
    return split(collect(params, MathDomain(), Splitter("paragraph")), params)


def review(question, steps, labels):
    return {"source": "review", "problem": question, "steps": list(steps), "labels": labels}


def trained_on(folder, *files):
    paths = [folder / f"trees-{number}" for number in range(len(files))]
    for path, trees in zip(paths, files, strict=True):
        with tree_writer(path) as write:
            list(map(write, trees))
    return [(len(each.node), each.value, each.source) for tree in training_trees(paths) for each in tree.labels]


def test_a_review_replaces_a_machine_label_and_leaves_the_problems_as_they_were(tmp_path):
    (data := tmp_path / "data").mkdir()
    before = prepared(data, limit=Limits(train=5))
    problem, steps = before.problems["train"][0], ("One.\n", "Two.\n", "Three.")
    rows = [review(problem.question, ["One.", "Two."], [None, rating]) for rating in ("right", "wrong")]
    write_rows(data / "reviews.jsonl", rows)
    after = prepared(data, limit=Limits(train=5))
    machine = Tree(problem, labels=[Label(steps[:depth], 1.0, 8, "rollouts") for depth in (1, 2, 3)])
    assert after.problems == before.problems
    assert trained_on(tmp_path, [machine], after.labelled["train"]) == [
        (1, 1, "rollouts"),
        (3, 1, "rollouts"),
        (2, 0, "review"),
    ]


def test_a_review_and_a_judge_replace_outcome_labels(tmp_path):
    write_rows(tmp_path / "data/logs.jsonl", agent_logs(60))
    failed = next(tree for tree in prepared(tmp_path / "data").labelled["train"] if not tree.logs[0].correct)
    [log] = failed.logs
    write_rows(tmp_path / "data/reviews.jsonl", [review(failed.problem.question, log.steps, [None, None, "neutral"])])
    own = [tree for tree in prepared(tmp_path / "data").labelled["train"] if tree.problem == failed.problem]
    judged = Tree(failed.problem, [log], [Label(log.steps[:1], 1.0, 0, "judge")])
    assert trained_on(tmp_path, [judged], own) == [(1, 1, "judge"), (2, 0, "outcome"), (3, 1, "review")]


def test_a_review_of_a_held_out_log_corrects_it_there_and_is_never_trained_on(tmp_path):
    write_rows(tmp_path / "logs.jsonl", (row | {"labels": [True, True, None]} for row in agent_logs(60)))
    before = prepared(tmp_path)
    held_out = before.labelled["validation"][0]
    question, steps = held_out.problem.question, held_out.logs[0].steps
    alike = review(question.replace("Be brief", "Be kind"), steps, ["right"] * 3)
    write_rows(tmp_path / "reviews.jsonl", [review(question, steps, [None, "wrong", "wrong"]), alike])
    after = prepared(tmp_path)
    assert [(each.value, each.source) for each in after.labelled["validation"][0].labels] == [
        (1, "log"),
        (0, "review"),
        (0, "review"),
    ]
    assert {name: len(own) for name, own in after.labelled.items()} == {
        name: len(own) for name, own in before.labelled.items()
    }
    assert after.left_out["reviews_like_held_out"] == 1


def test_reviews_of_a_later_format_are_refused(tmp_path):
    write_rows(tmp_path / "reviews.jsonl", [review("Why?", ["So."], ["right"]) | {"format": 2}])
    with pytest.raises(InputError, match=r"format.* 2"):
        prepared(tmp_path)


@pytest.mark.parametrize("loss", ["soft", "hard", "visit_weighted", "three_class"])
@pytest.mark.parametrize(
    ("weights", "column", "expected"),
    [
        ({}, {}, [1, 1, 8]),
        ({"judge": 0.5, "review": 2}, {}, [0.5, 1, 2]),
        ({"judge": 0}, {}, [1, 8]),
        ({"vendor": 3}, {"source": "vendor"}, [3, 3, 8]),
    ],
)
def test_sources_have_weights(loss, weights, column, expected):
    labels = [Label((source,), 1.0, 0, source) for source in ("judge", "trl", "review")]
    params, tree = TrainParams(loss=loss, source_weights=weights), Tree(Problem("Why?", "", column), labels=labels)
    assert [term.weight for term in tree_terms(tree, get_objective(params), params, Counter())] == expected


def test_a_weight_for_no_source_is_warned_of(capsys):
    trees = [Tree(Problem("Why?", "", {"source": "vendor"}), labels=[Label(("So.",), 1.0, 0, "judge")])]
    warn_of_unknown_sources(trees, TrainParams(source_weights={"jugde": 2, "vendor": 2, "review": 2}))
    assert re.findall("jugde|judge|vendor|review", capsys.readouterr().err) == ["jugde", "judge", "vendor"]
