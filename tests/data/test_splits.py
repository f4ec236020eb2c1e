import json
from collections import Counter

import pytest

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.data import near_duplicates
from prmflow.data.builtin import builtin_problems, written_problems
from prmflow.data.collection import Collection, collect
from prmflow.data.sources import Marks
from prmflow.data.splits import split
from prmflow.domains.math.problems import MathDomain

PROBLEMS = builtin_problems(600)


def places(problems, test_ids=(), **params):
    splits = split(Collection(problems, marks=Marks(dict.fromkeys(test_ids, "test"))), PrepareParams(**params))
    return {problem.id: name for name, members in splits.problems.items() for problem in members}


def test_adding_data_moves_no_problem():
    before, after = places(PROBLEMS[:300]), places(PROBLEMS[::-1])
    assert all(after[problem] == name for problem, name in before.items() if problem in after or name != "train")
    assert 0.1 < list(after.values()).count("test") / len(after) < 0.2


@pytest.mark.parametrize(
    "family",
    [
        [Problem(f"Add {number} to {number}.5 now", "0") for number in range(30)],
        [Problem(f"Wording {'x' * number}", "0", {"group": 7}) for number in range(30)],
    ],
)
def test_one_wording_or_group_stays_together(family):
    found = places(PROBLEMS + family)
    assert len({found[problem.id] for problem in family}) == 1


def test_a_sources_own_test_split_is_kept():
    own = {problem.id for problem in PROBLEMS[:20]}
    assert {problem for problem, name in places(PROBLEMS, own, test_share=0).items() if name == "test"} == own


def test_a_near_twin_of_a_held_out_problem_leaves_training():
    held_out = Problem("Nine grey herons wait beside the old mill pond for 3 hours", "3")
    twins = [Problem(f"{held_out.question} {word}", "3") for word in ("today", "again", "daily", "there", "alone")]
    strict, loose = (places([*PROBLEMS, held_out, *twins], [held_out.id], near_duplicate=level) for level in (0.8, 1))
    assert "train" in [loose[twin.id] for twin in twins]
    assert "train" not in [strict.get(twin.id) for twin in twins]


def test_every_problem_is_kept_or_counted():
    splits = split(Collection(PROBLEMS), PrepareParams(limit={"train": 5, "validation": 4, "test": 3}))
    assert [len(members) for members in splits.problems.values()] == [5, 4, 3, 0]
    assert sum(splits.left_out.values()) == len(PROBLEMS) - 12


def test_an_empty_split_names_its_parameter():
    with pytest.raises(InputError, match=r" 0 .*prepare\.test_share"):
        places(PROBLEMS, test_share=0)


def test_training_drops_and_counts_what_an_evaluation_set_holds():
    def run(held_out):
        labelled = [labelled_path(problem, ["A step."], [1], "people") for problem in PROBLEMS]
        return split(Collection(PROBLEMS, labelled, held_out=held_out), PrepareParams(near_duplicate=1))

    before = run({})
    trained, tuned_on = before.problems["train"], before.problems["validation"]
    cases = [labelled_path(problem, ["A step."], [0], "people") for problem in [*trained[3:5], tuned_on[0]]]
    after = run({"a": Collection(trained[:3]), "b": Collection(labelled=cases)})
    assert {tree.problem for tree in after.labelled["train"]} == set(after.problems["train"]) == set(trained[5:])
    assert {tree.problem for tree in after.labelled["validation"]} == set(tuned_on[1:])
    assert [
        after.left_out[name] - before.left_out[name] for name in ("near_duplicates", "imported_near_duplicates")
    ] == [5, 6]


@pytest.mark.parametrize("name", ["train", "validation", "test"])
def test_a_problem_that_is_also_in_a_held_out_set_lands_only_there(name):
    before = split(Collection(PROBLEMS), PrepareParams())
    both = before.problems[name][0]
    labelled = [labelled_path(problem, ["A step."], [1], "people") for problem in PROBLEMS]
    after = split(Collection(PROBLEMS, labelled, held_out={"set": Collection([both])}), PrepareParams())
    assert [name for name, members in after.problems.items() if both in members] == ["extra"]
    assert both not in [tree.problem for trees in after.labelled.values() for tree in trees]


def test_a_problem_with_no_answer_is_never_held_out():
    unanswered = [Problem(f"Logged {'x' * number}", "") for number in range(30)]
    found = places(PROBLEMS + unanswered)
    assert {found[problem.id] for problem in unanswered} == {"train"}


def test_minhash_finds_nearly_all_near_duplicates_and_no_others(monkeypatch):
    problems = builtin_problems(3000)
    exact = set(near_duplicates.without_near_duplicates(problems[1000:], problems[:1000], 0.7))
    monkeypatch.setattr(near_duplicates, "MAX_PAIRS", 0)
    proposed = set(near_duplicates.without_near_duplicates(problems[1000:], problems[:1000], 0.7))
    assert 200 < len(exact) < 1800
    assert exact <= proposed
    assert len(proposed - exact) <= 0.01 * (2000 - len(exact))


def labelled(problems, source, steps):
    return [
        labelled_path(Problem(each.question, "", {"source": source}), "abcd"[:steps], [1] * steps, "trl")
        for each in problems
    ]


def test_each_source_gets_the_same_number_of_steps():
    collection = Collection(labelled=labelled(PROBLEMS[:500], "long", 4) + labelled(PROBLEMS[500:], "short", 1))
    trees = split(collection, PrepareParams(near_duplicate=1, limit={"train": 3, "steps_per_source": 20})).labelled[
        "train"
    ]
    assert Counter(tree.source for tree in trees) == {"long": 5, "short": 20}


def test_step_labels_alone_need_no_problems_but_some_to_hold_out():
    splits = split(Collection(labelled=labelled(PROBLEMS[:50], "x", 2)), PrepareParams(test_share=0))
    assert not any(splits.problems.values())
    assert [bool(splits.labelled[name]) for name in ("train", "validation", "test")] == [True, True, False]
    with pytest.raises(InputError, match=r" 0 .* 2 .*prepare\.validation_share"):
        split(Collection(labelled=labelled(PROBLEMS[:2], "x", 2)), PrepareParams(validation_share=0.001, test_share=0))


def test_built_in_problems_come_only_without_step_labels(tmp_path):
    params = PrepareParams(data=str(tmp_path), builtin=7)
    assert len(collect(params, MathDomain()).problems) == 7 + len(written_problems())
    row = {"prompt": "Why?", "completions": ["So."], "labels": [True], "source": "ours"}
    (tmp_path / "labels.jsonl").write_text(json.dumps(row))
    alone = collect(params, MathDomain())
    assert (alone.problems, alone.labelled[0].source) == ([], "ours")
