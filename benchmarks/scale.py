"""Time and memory at the papers' sizes, and at a tenth of them.

`labels`: OmegaPRM's 1.5 million. The annotate stage grows trees against a server that answers at once. Then the prepare
stage imports those labels, and the trainer's loader tokenises and packs them. Each runs in a process of its own, on one
core, and is timed with its start. `ratio` is annotate's rollouts a second over 1,000. `growth` is 1 where time grows
linearly.

`held_out`: the 500 problems of 1,860 samples of "Let's Verify Step by Step", with 30 steps each, through evaluation,
the gate and the report, with a scorer that answers at once. `depth`: a tree of 256 solutions, of 100 and 1,000 steps.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import held_out_scale

from prmflow.config.document import assign, read_document, write_document
from prmflow.config.params import Params
from prmflow.core.files import Record, read_json
from prmflow.core.problem import Problem
from prmflow.core.processes import free_port, quiet_tools, supervised
from prmflow.core.tree import ROOT, Rollout, Tree, read_trees
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace

LABELS_A_PROBLEM = 200
"""A little under what the settings below give."""
SETTINGS = ["generate.samples.train=8", "annotate.budget=24", "annotate.rollouts_per_probe=8", "policy.max_tokens=512"]
SEARCH_ALONE = ["annotate.method=omegaprm", "annotate.mutation.right_solutions=0"]
ALL_FOR_TRAINING = ["prepare.limit.train=null", "prepare.validation_share=0.02", "prepare.test_share=0.02"]


def new_workspace(root: Path, url: str) -> Workspace:
    create_workspace(root, "demo", [])
    document = read_document((workspace := Workspace(root)).params_file)
    for assignment in (*SETTINGS, *ALL_FOR_TRAINING, *SEARCH_ALONE, f"runtime.urls=[{url}]"):
        assign(document, assignment)
    write_document(workspace.params_file, document)
    return workspace


def write_problems(file: Path, count: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("aeioubdklmnprst", k=4)) for _ in range(5000)]
    rows = ({"question": f"How many is {' '.join(rng.sample(words, 20))}?", "answer": "1"} for _ in range(count))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(workspace: Workspace, *program: str) -> Record:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *program], cwd=workspace.root, stdout=sys.stderr)
    os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(program)} failed.")
    return {"seconds": time.perf_counter() - started, "peak_mib": usage.ru_maxrss / 1024}


def load(file: Path) -> None:
    """What a training process does before its first step."""
    from transformers import AutoTokenizer

    from prmflow.config.hub import backbone_source
    from prmflow.model.encoder import Encoder
    from prmflow.model.scores import ScoringConfig
    from prmflow.training.examples import build_examples

    params = Params().train
    examples = build_examples(
        read_trees(file), Encoder(backbone_source(params).load(AutoTokenizer), ScoringConfig()), params, True
    )
    file.with_suffix(".count").write_text(str(examples.counts["labels"]))


def at_size(labels: int, url: str) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        workspace = new_workspace(Path(folder), url)
        write_problems(problems := workspace.root / "data/problems.jsonl", labels // LABELS_A_PROBLEM)
        measure(workspace, "-m", "prmflow.stages.prepare")
        measure(workspace, "-m", "prmflow.stages.generate", "train")
        stages = {"annotate": measure(workspace, "-m", "prmflow.stages.annotate")}
        counts = read_json(workspace.metrics("annotate"))
        stages["loader"] = measure(workspace, str(Path(__file__).resolve()), "--load", str(workspace.labels))
        workspace.labels.replace(problems.with_name("labels.jsonl"))
        stages["prepare"] = measure(workspace, "-m", "prmflow.stages.prepare")
        imported = sum(read_json(workspace.metrics("prepare"))["imported_labels"].values())
        loaded = int(workspace.labels.with_suffix(".count").read_text())
    if not counts["labels"] == imported == loaded:
        raise SystemExit(f"Of {counts['labels']} labels, prepare kept {imported} and the loader {loaded}.")
    speed = counts["rollouts"] / stages["annotate"]["seconds"]
    return {"labels": counts["labels"], "rollouts": counts["rollouts"], "rollouts_per_second": speed, **stages}


def held_out(samples: int) -> Record:
    def at(size: int) -> Record:
        with tempfile.TemporaryDirectory() as folder:
            workspace = held_out_scale.new_workspace(Path(folder), size)
            stages = {part: measure(workspace, held_out_scale.__file__, part) for part in held_out_scale.PARTS}
        return {"samples": size, "seconds": sum(each["seconds"] for each in stages.values()), **stages}

    small, large = at(samples // 10), at(samples)
    return {"small": small, "large": large, "times_as_long": large["seconds"] / small["seconds"]}


def depth() -> Record:
    """The memory that a tree takes once it is counted, labelled, stored and read again."""
    mib = {}
    for steps in (100, 1000):
        tracemalloc.start()
        paths = (tuple(f"{visit} {step}\n" for step in range(steps)) for visit in range(256))
        rollouts = (Rollout(ROOT, path, "finished", 0, "", visit, "1", True) for visit, path in enumerate(paths))
        tree = Tree(Problem("?", "1"), rollouts)
        tree.labels = tree.rollout_labels()
        Tree.from_record(tree.to_record())
        mib[f"peak_mib_at_{steps}_steps"] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    return mib


def compare(labels: int) -> Record:
    port, server = free_port(), Path(__file__).with_name("instant_server.py")
    with supervised([sys.executable, str(server), Params().policy.model, str(port)]):
        small, large = (at_size(size, f"http://127.0.0.1:{port}") for size in (labels // 10, labels))
    growth = {
        stage: (large[stage]["seconds"] / large["labels"]) / (small[stage]["seconds"] / small["labels"])
        for stage in ("annotate", "prepare", "loader")
    }
    return {"small": small, "large": large, "growth": growth, "ratio": large["rollouts_per_second"] / 1000}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["labels", "held_out", "depth"])
    parser.add_argument("--samples", type=int, default=1860)
    parser.add_argument("--labels", type=int, default=1_500_000)
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    quiet_tools()
    if arguments.load:
        load(arguments.load)
    else:
        figures = compare(arguments.labels) if arguments.only in (None, "labels") else {}
        if arguments.only in (None, "held_out"):
            figures["held_out"] = held_out(arguments.samples)
        if arguments.only in (None, "depth"):
            figures["depth"] = depth()
        print(json.dumps(figures))
