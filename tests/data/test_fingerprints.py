import random
from dataclasses import replace

import pytest

from prmflow.core.problem import FROM_LOG, Problem, write_problems
from prmflow.data.near_duplicates import FINGERPRINTS, QUESTIONS, Fingerprints
from support import TESTS

TEMPLATE = " ".join(f"Follow rule {letter}{other} of the shop." for letter in "abcdefgh" for other in "ijklmnop")
STORED = Problem("A crate holds 6 jars, and a van takes 7 crates to the market. How many jars does it take?", "42")


def words(count, rng):
    return ["".join(rng.choices("abcdefghiklmnoprstu", k=7)) for _ in range(count)]


def pairs(shared, count=200):
    """Of questions of 40 words that have `shared` of them in common."""
    rng = random.Random(shared)
    firsts = [words(40, rng) for _ in range(count)]
    seconds = [[*own[:shared], *words(40 - shared, rng)] for own in firsts]
    return ([Problem(" ".join(own), "") for own in side] for side in (firsts, seconds))


@pytest.mark.parametrize(("shared", "similarity", "found"), [(38, 0.8, 200), (32, 0.8, 0), (39, 1, 0), (0, 0.1, 0)])
def test_near_duplicates_are_told_from_other_problems(shared, similarity, found):
    trained, held_out = pairs(shared)
    assert len(Fingerprints.of(trained).seen(held_out, similarity)) == found


def test_a_problem_with_other_numbers_is_seen_at_any_similarity():
    twin = replace(STORED, question=STORED.question.replace("6", "11"))
    assert Fingerprints.of([STORED]).seen([twin], 1) == {twin.id}


def test_those_that_were_stored_still_match():
    stored = Fingerprints.load(TESTS / "fixtures/records-2" / FINGERPRINTS)
    assert (stored.ids, stored.bands.tolist()) == ({STORED.id}, Fingerprints.of([STORED]).bands.tolist())


@pytest.mark.parametrize("file", [FINGERPRINTS, QUESTIONS])
def test_an_applications_template_makes_no_logs_alike(tmp_path, file):
    rng = random.Random(0)
    logs = [Problem(f"{TEMPLATE} {' '.join(words(12, rng))}", "", {FROM_LOG: True}) for _ in range(40)]
    Fingerprints.of(logs[:20]).save(tmp_path)
    write_problems(tmp_path / QUESTIONS, (Problem(each.question, "") for each in logs[:20]))
    again = replace(logs[0], question=logs[0].question.upper())
    assert Fingerprints.load(tmp_path / file).seen([again, *logs[20:]], 0.8) == {again.id}


def test_a_union_knows_both_and_an_empty_set_nothing(tmp_path):
    first, second = pairs(0, 3)
    Fingerprints.of([]).save(tmp_path)
    empty = Fingerprints.load(tmp_path / FINGERPRINTS)
    assert empty.seen(first, 0.8) == set()
    assert len((empty | Fingerprints.of(first) | Fingerprints.of(second)).seen([*first, *second, STORED], 0.8)) == 6
