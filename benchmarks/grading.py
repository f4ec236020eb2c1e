"""prmflow's grader against math-verify on each solution, on GSM8K's 5,276 recorded solutions."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from math_verify import parse, verify
from public import public_file

from prmflow.domains.math.problems import MathDomain

Case = tuple[str, str, bool]
"""A gold answer, a solution, and its recorded verdict."""

LEAST_AGREEMENT = 0.999


def read_cases(file: Path) -> list[Case]:
    rows = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [
        (row["ground_truth"].rpartition("A:")[2].strip(), entry["solution"], entry["is_correct"])
        for row in rows
        for entry in row.values()
        if isinstance(entry, dict)
    ]


def ours(gold: str, solution: str) -> bool:
    domain = MathDomain()
    return (answer := domain.extract(solution)) is not None and bool(domain.grade(gold, answer))


def theirs(gold: str, solution: str) -> bool:
    return bool(verify(parse(gold), parse(solution)))


def measure(grade: Callable[[str, str], bool], cases: Sequence[Case]) -> dict[str, float]:
    """After one call, so that neither side is timed on its imports or on starting workers."""
    grade("2x", "The answer is $x + x$.")
    started = time.perf_counter()
    agreement = fmean(grade(gold, solution) == verdict for gold, solution, verdict in cases)
    return {"seconds": time.perf_counter() - started, "agreement": agreement}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="GSM8K's example_model_solutions.jsonl")
    file = parser.parse_args().file or public_file("gsm8k/example_model_solutions.jsonl")
    cases = read_cases(file)
    results = {"prmflow": measure(ours, cases), "math_verify": measure(theirs, cases)}
    if results["prmflow"]["agreement"] < max(LEAST_AGREEMENT, results["math_verify"]["agreement"]):
        raise SystemExit(f"prmflow's verdicts are not as good, so its speed means nothing: {results}")
    ratio = results["math_verify"]["seconds"] / results["prmflow"]["seconds"]
    print(json.dumps({"solutions": len(cases), **results, "ratio": ratio}))
