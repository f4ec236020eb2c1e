"""Questions that share no words, a row of each format for them, and the splits that they get."""

import random
import string
from collections import defaultdict

from prmflow.config.data_stages import PrepareParams
from prmflow.core.splitter import Splitter
from prmflow.core.steps import own_text
from prmflow.data.collection import collect
from prmflow.data.splits import split
from prmflow.domains.math.problems import MathDomain
from support.logs import chat

RATED = {"steps": [{"completions": [{"text": "So.", "rating": 1}], "chosen_completion": 0}]}
FORMATS = {
    "problem": lambda text: {"question": text, "answer": "7"},
    "log": lambda text: {"messages": chat(text), "passed": True},
    "trl": lambda text: {"prompt": text, "completions": ["So."], "labels": [True]},
    "processbench": lambda text: {"problem": text, "steps": ["So."], "label": 0},
    "prm800k": lambda text: {"question": {"problem": text}, "label": RATED},
    "flat": lambda text: {"instruction": text, "responses": [], "next_response": "So.", "rating": 1},
    "shepherd": lambda text: {"input": f"{text} Step 1: So. ки", "label": f"{text} Step 1: So. +"},
    "openr": lambda text: {"question": text, "reasoning_steps": [{"solution_prefix": f"{text} So.", "mc_value": 1}]},
}


def question(number):
    rng = random.Random(number)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(10))


def prepared(folder, lock=None, **params):
    params = PrepareParams(data=str(folder), **params)
    return split(collect(params, MathDomain(), Splitter("paragraph")), params, lock)


def splits_of(splits):
    """For each question, the splits that hold it."""
    found = defaultdict(set)
    for name, problems in splits.problems.items():
        for problem in (*problems, *(tree.problem for tree in splits.labelled[name])):
            found[own_text(problem.question)].add(name)
    return dict(found)
