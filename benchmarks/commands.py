"""What a user waits for where the model costs next to nothing: each command, on a tiny model and a simulated policy.

`--baseline` names the Python of another installation, such as an earlier release's, which is then timed on the same
work. `ratio` is the lowest speed-up over it among the first run, an idle run, scoring, listing and promotion.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import harness

from prmflow.core.files import Record
from prmflow.data.builtin import builtin_problems

SETTINGS = {
    "prepare.limit.train": 130,
    "prepare.limit.validation": 32,
    "prepare.limit.test": 40,
    "prepare.validation_share": 0.15,
    "prepare.test_share": 0.15,
    "generate.samples.train": 4,
    "generate.samples.validation": 8,
    "generate.samples.test": 8,
    "annotate.budget": 8,
    "annotate.mutation.right_solutions": 0,
    "train.mode": "fine_tune",
    "train.loss": "soft",
    "train.precision": "fp32",
    "train.learning_rate": "3e-3",
    "train.head_learning_rate": "1e-2",
    "search.method": "beam",
    "search.problems": 2,
    "registry.approval": "manual",
}
ROWS = (2, 2000)
COMPARED = ("first run", "idle run", "score 2", "models list", "models promote")


def write_rows(file: Path, count: int) -> Path:
    rows = (
        {"problem": each.question, "answer": each.answer, "response": "\n".join(each.extra["steps"])}
        for each in builtin_problems(count)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def time_commands(python: str, folder: Path, settings: Record) -> dict[str, float]:
    seconds, root = {}, folder / "workspace"

    def timed(title: str, *arguments: object, cwd: Path = root) -> None:
        with harness.timed(title) as timing:
            result = subprocess.run([python, "-m", "prmflow", *map(str, arguments)], cwd=cwd, capture_output=True)
        harness.require(not result.returncode, f"{title} failed: {result.stderr.decode()[-2000:]}")
        seconds[title] = round(timing.seconds, 2)

    folder.mkdir()
    timed("help", "--help", cwd=folder)
    timed("init", "init", root, "--preset", "demo", cwd=folder)
    write_rows(root / "data/problems.jsonl", 600)
    if "gaming" in (root / "params.yaml").read_text():  # A tiny model cannot pass that guard.
        settings = settings | {"registry.guards.gaming": False}
    timed("first run", "run", *(f"--set={key}={value}" for key, value in settings.items()))
    timed("models promote", "models", "promote", 1)
    timed("run after a promotion", "run")
    timed("idle run", "run")
    timed("models list", "models", "list")
    for count in ROWS:
        rows = write_rows(folder / "rows.jsonl", count)
        timed(f"score {count}", "score", rows)
        timed(f"data show {count}", "data", "show", rows)
    timed("report", "report")
    timed("gc", "gc", "--dry-run")
    return seconds


def compare(arguments: argparse.Namespace) -> Record:
    sys.path.append(str(harness.CHECKOUT / "tests"))
    tiny: Any = import_module("support.tiny")
    sides = {"prmflow": sys.executable} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    with tempfile.TemporaryDirectory() as scratch, import_module("support.server").serving("simulated") as policy:
        tiny.tiny_language_model(initializer_range=0.05).save_pretrained(backbone := Path(scratch) / "backbone")
        tiny.tiny_tokenizer().save_pretrained(backbone)
        settings = SETTINGS | {"policy.model": "simulated", "runtime.urls": [policy.url], "train.backbone": backbone}
        seconds = {name: time_commands(python, Path(scratch) / name, settings) for name, python in sides.items()}
    if not arguments.baseline:
        return {**seconds, "ratio": None}
    ratios = {title: round(seconds["baseline"][title] / own, 2) for title, own in seconds["prmflow"].items()}
    return {**seconds, "ratios": ratios, "ratio": min(ratios[title] for title in COMPARED)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON")
    harness.run(parser, compare)
