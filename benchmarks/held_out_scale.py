"""The held-out part of `scale.py`: made-up samples, and the programs that are timed on them.

Only the reward model and the registry are stand-ins. The rest is what a run does.
"""

import asyncio
import json
import random
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from prmflow.core.files import write_json
from prmflow.core.problem import Problem, write_problems
from prmflow.core.tree import ROOT, Rollout, Tree, tree_writer
from prmflow.model.batcher import Batcher
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities
from prmflow.pages.report.summary import results
from prmflow.sampling.sampler import SampleCounts
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace

PROBLEMS, STEPS, ANSWERS = 500, 30, 200
SPLITS = ("train", "validation", "test", "extra")


class InstantScorer:
    scoring = ScoringConfig()

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    async def probabilities(self, solutions: Iterable[Solution]) -> list[StepProbabilities]:
        return [StepProbabilities(self._rng.random(len(steps), np.float32).tolist(), []) for _, steps in solutions]


def new_workspace(root: Path, samples: int) -> Workspace:
    """As after the train stage. All the samples are validation's, so that the gate has them too."""
    create_workspace(root, "verify", [])
    workspace, rng, counts = Workspace(root), random.Random(0), SampleCounts()
    words = ["".join(rng.choices("aeioubdklmnprst", k=4)) for _ in range(5000)]
    problems = [Problem(f"How many is {' '.join(rng.sample(words, 20))}?", "0") for _ in range(PROBLEMS)]
    for file in (*map(workspace.samples, SPLITS), *map(workspace.imported, SPLITS), workspace.labels):
        with tree_writer(file):
            pass
    write_problems(workspace.problems("validation"), problems)
    for split in ("train", "test"):
        write_problems(workspace.problems(split), [])
    with tree_writer(workspace.samples("validation")) as write:
        for problem in problems:
            counts.add(tree := Tree(problem, (_solution(visit, rng) for visit in range(samples))))
            write(tree)
    for split in SPLITS:
        write_json(
            workspace.metrics(f"generate-{split}"), (counts if split == "validation" else SampleCounts()).metrics()
        )
    write_json(
        workspace.metrics("prepare"),
        {"problems": {"validation": PROBLEMS}, "imported_labels": {}, "left_out": {"over_limit": 0}},
    )
    write_json(workspace.metrics("annotate"), {"rollouts": 0, "tokens": 0, "judge_tokens": 0, "grader_timeouts": 0})
    write_json(workspace.metrics("train"), {"steps": 1, "tokens_per_epoch": 0})
    write_json(workspace.metrics("search"), {})
    write_json(workspace.plot("loss"), {"points": [{"step": 1, "loss": 1.0}]})
    ScoringConfig().save(workspace.weights)
    return workspace


def _solution(visit: int, rng: random.Random) -> Rollout:
    number = 0 if rng.random() < 0.4 else rng.randrange(ANSWERS)
    answer = rf"\frac{{{number}}}{{7}}" if number % 2 else str(number)
    steps = [f"Adding {visit} to both sides of equation {step} leaves the same value.\n" for step in range(STEPS - 1)]
    return Rollout(ROOT, (*steps, f"The answer is {answer}."), "finished", 600, "made up", visit, answer, not number)


def evaluate(workspace: Workspace) -> None:
    from prmflow.stages import evaluate as stage

    with patch.object(results, "workspace_scorer", lambda *_: nullcontext(Batcher(InstantScorer(0)))):
        asyncio.run(stage.evaluate(workspace, workspace.params()))


def gate(workspace: Workspace) -> None:
    """Against a champion, which has to score the samples too."""
    from prmflow.registry import comparison
    from prmflow.registry.lineage import RECORDS_TAG, SCORING_TAG, SELECTION_TAG
    from prmflow.registry.parents import CALIBRATION

    tags = {SCORING_TAG: json.dumps(ScoringConfig().to_record()), SELECTION_TAG: "best_of_n", RECORDS_TAG: "2"}
    version: Any = SimpleNamespace(version=1, tags=tags)
    registry: Any = SimpleNamespace(
        record=lambda _, name: nullcontext(workspace.calibration if name == CALIBRATION else workspace.model / name),
        checkpoint=lambda _: nullcontext(workspace.model),
    )
    with patch.object(comparison, "folder_scorer", lambda *_: nullcontext(Batcher(InstantScorer(1)))):
        decision, _ = asyncio.run(
            comparison.compare_versions(registry, workspace, workspace.params(), version, version)
        )
    print(decision.reason)


def report(workspace: Workspace) -> None:
    from prmflow.pages.report import summary
    from prmflow.pages.report.exhibits import marked_example
    from prmflow.pages.report.page import write_report
    from prmflow.pages.report.summary import Status

    write_report(workspace, Status("Not decided", ""))
    print("\n".join([*summary.results(workspace), *marked_example(workspace)]))


PARTS = {"evaluate": evaluate, "gate": gate, "report": report}

if __name__ == "__main__":
    PARTS[sys.argv[1]](Workspace(Path.cwd()))
