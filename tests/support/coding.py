"""Small code tasks in the public layouts, and a stand-in server that writes their solutions, with slips."""

import random
from itertools import islice, product

from support.server import StandIn

NAMES = ["".join(letters) for letters in product("bdfgklmp", "aeiou", "nrst")]
BODY = ["    y = x + x\n", "    return y * 1\n"]
SLIP = "    y = x - x\n"


def mbpp_rows(count):
    for number, name in enumerate(islice(NAMES, count)):
        yield {
            "task_id": number,
            "text": f"Write a function to double a {name}.",
            "code": "".join([f"def {name}(x):\n", *BODY]).replace("\n", "\r\n"),
            "test_setup_code": "",
            "test_list": [f"assert {name}(3) == 6", f"assert {name}(5) == 10"],
        }


def humaneval_rows(count):
    for number, name in enumerate(NAMES[-count:]):
        yield {
            "task_id": f"HumanEval/{number}",
            "prompt": f'\n\ndef {name}(x):\n    """Doubles x."""\n',
            "entry_point": name,
            "canonical_solution": "".join(BODY),
            "test": "\n\nMETADATA = {}\n\n\ndef check(candidate):\n    assert candidate(3) == 6\n",
        }


def rest_of_program(prompt, arithmetic_mutants):
    """What follows a prompt that ends inside a code block."""
    question, _, written = prompt.rpartition("Problem: ")[2].partition("```python\n")
    lines = [
        f"def {question.partition('Signature: ')[2].partition(chr(10))[0]}:\n",
        SLIP if arithmetic_mutants else BODY[0],
        BODY[1],
    ]
    return "".join(lines[sum(not line.endswith('"""') for line in written.splitlines()) :]) + "```\n\nProblem:"


class CodingStandIn(StandIn):
    def answer(self, body, seed):
        return rest_of_program(body["prompt"], body["temperature"] > 0 and random.Random(seed).random() < 0.4)
