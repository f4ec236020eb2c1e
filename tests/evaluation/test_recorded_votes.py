"""Our votes against those that search-and-learn recorded for the same solutions and scores."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import islice

from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.held_out import collect_samples
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import accuracy
from prmflow.model.scores import ScoringConfig

METHODS = {"maj": "majority_vote", "naive": "best_of_n", "weighted": "weighted_vote"}
DOMAIN = MathDomain()


def or_last_number(text):
    return DOMAIN.extract(text) or [None, *re.findall(r"-?\d*\.?\d+", text.replace(",", ""))][-1]


def chances_of_agreeing(row, extract):
    """For each recorded vote, our chance of picking the same answer: 1, less in a tie, or 0."""
    # Some recorded answers have their backslashes doubled.
    recorded = {key: value.replace("\\\\", "\\") for key, value in row.items() if key.startswith("pred_")}
    texts = [*row["completions"], *recorded.values()]
    rollouts = [Rollout((), (text,), "finished", 1, "", 0, extract(text)) for text in texts]
    samples = collect_samples(Tree(Problem(row["problem"], ""), rollouts), DOMAIN).samples
    for key, winner in zip(recorded, samples[len(row["completions"]) :], strict=True):
        method, n = key.removeprefix("pred_").split("@")
        own = [
            replace(sample, correct=sample.vote == winner.vote, scores=[score])
            for sample, score in zip(samples[: int(n)], row["agg_scores"], strict=False)
        ]
        yield accuracy(ProblemSamples("", own), METHODS[method], int(n), ScoringConfig())


def test_votes_agree_but_for_ties_and_for_solutions_that_state_no_answer(public_data):
    found = Counter()
    # The larger file is cut off in its fourth line.
    for name, rows in (("llama32_1b_bon4.jsonl", 10), ("llama32_1b_bon256_TRUNCATED.jsonl", 3)):
        with (public_data / "model_outputs" / name).open() as file:
            for row in map(json.loads, islice(file, rows)):
                probabilities = (chances_of_agreeing(row, extract) for extract in (DOMAIN.extract, or_last_number))
                for ours, with_stray_numbers in zip(*probabilities, strict=True):
                    found["same" if ours == 1 else "tie" if ours else "stray" if with_stray_numbers else "other"] += 1
    assert found == {"same": 135, "tie": 25, "stray": 11}
