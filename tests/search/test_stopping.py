"""Selecting among samples, and stopping early."""

import random

import pytest

from prmflow.search.selection import SELECTIONS, Ballot, next_round, ranked


def drawn(ballots, selection):
    count = 0
    while more := next_round(ballots[:count], len(ballots), selection):
        count += more
    return count


def test_a_vote_adds_scores_and_a_sample_with_no_answer_comes_last():
    ballots = [Ballot(None, 1.0), Ballot(0, 0.9), Ballot(1, 0.5), Ballot(1, 0.6)]
    assert (ranked(ballots, "weighted_vote"), ranked(ballots, "best_of_n")) == ([3, 2, 1, 0], [1, 3, 2, 0])


@pytest.mark.parametrize("selection", SELECTIONS)
def test_agreement_stops_it_unless_the_model_doubts_the_answer(selection):
    assert drawn([Ballot(0, 0.95)] * 32, selection) <= 9
    assert drawn([Ballot(0, 0.002)] * 32, selection) > 16
    assert drawn([Ballot(None, 0.0)] * 32, selection) == 32


@pytest.mark.parametrize("limit", [1, 3, 5, 32])
def test_an_even_split_goes_to_the_limit_and_no_further(limit):
    assert drawn([Ballot(number % 2, 0.9) for number in range(limit)], "weighted_vote") == limit


def test_stopping_seldom_changes_the_winner():
    rng, changed, used = random.Random(0), 0, 0
    for _ in range(200):
        share = rng.random()
        ballots = [Ballot(0 if rng.random() < share else rng.randint(1, 3), rng.uniform(0.5, 1)) for _ in range(32)]
        used += (count := drawn(ballots, "weighted_vote"))
        early, whole = (ballots[ranked(ballots[:each], "weighted_vote")[0]].answer for each in (count, 32))
        changed += early != whole
    assert changed <= 20
    assert used < 0.7 * 200 * 32
