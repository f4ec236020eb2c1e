"""A small workspace on a tiny backbone and a simulated policy's server."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from prmflow.config.document import assign, read_document, write_document
from prmflow.data.builtin import builtin_problems
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace

SECONDS_TO_STOP = 300
PROBLEMS = builtin_problems(400)
FINE_TUNED = {
    "prepare.builtin": 1000,
    "prepare.test_share": 0.15,
    "generate.samples.train": 4,
    "annotate.budget": 8,
    "evaluate.threshold": "null",
    "registry.guards.gaming": False,  # It cannot learn which problem a solution belongs to.
    "annotate.mutation.right_solutions": 0,
    "train.mode": "fine_tune",
    "train.loss": "soft",
    "train.stop_at_first_error": False,
    "train.precision": "fp32",
    "train.learning_rate": "3e-3",
    "train.head_learning_rate": "1e-2",
    "evaluate.aggregation": "auto",
    "evaluate.tuning_share": 0.25,
    "search.method": "none",
    "search.max_steps": 5,
    "search.aggregation": "last",
}
"""What turns the demo preset into a recipe for a tiny model, whose frozen features would tell little."""


def write_problems(path, problems):
    path.write_text("".join(json.dumps({"question": each.question, "answer": each.answer}) + "\n" for each in problems))


def configure(workspace, **changes):
    document = read_document(workspace.params_file)
    for key, value in changes.items():
        assign(document, f"{key.replace('__', '.')}={'null' if value is None else value}")
    write_document(workspace.params_file, document)


def small_workspace(root, backbone, server, problems=PROBLEMS[:300], **changes):
    create_workspace(root, "demo", [])
    workspace = Workspace(root)
    write_problems(root / "data/problems.jsonl", problems)
    settings = {f"prepare__limit__{split}": None for split in ("train", "validation", "test")} | {
        "prepare__near_duplicate": 1,
        "policy__model": server.model,
        "runtime__urls": [server.url],
        "train__backbone": backbone,
        "generate__samples__validation": 8,
        "generate__samples__test": 8,
        "search__split": "test",
        "search__problems": 2,
    }
    configure(workspace, **FINE_TUNED | settings | changes)
    return workspace


@contextmanager
def started(*arguments, cwd, log):
    """A command in the background, in a process group of its own."""
    command = [sys.executable, "-m", "prmflow", *map(str, arguments)]
    with log.open("wb") as output:
        # A shell has its background jobs ignore Ctrl-C, and these tests may be one.
        command = ["env", "--default-signal=INT", *command]
        process = subprocess.Popen(command, cwd=cwd, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(SECONDS_TO_STOP)
        finally:
            process.kill()


def family(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def running(program, process):
    """The descendants of `process` that run `program`, and not their keepers."""
    found = []
    for each in family(process):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (program in each.cmdline() and "prmflow.core.supervisor" not in each.cmdline())
    return found
