"""Labels, losses, views and selection, each changed alone, on the validation problems of a `cpu` workspace.

The rows share the workspace's samples, and one that has run before comes from DVC's cache. Each model is kept in the
workspace's folder `comparisons`. A `_lead` is the paired difference from the row named in `against`.
"""

import argparse
import shutil
from pathlib import Path

import harness

from prmflow.evaluation.leads import Outcomes, leads
from prmflow.files import Record, file_digest, read_json, staged
from prmflow.progress import note
from prmflow.workspace.grid import read_grid, side_workspace, trials
from prmflow.workspace.layout import Workspace
from prmflow.workspace.trials import run_trial

FOLDER = "comparisons"
SMALL_RUN = {
    "generate.samples.train": 4,
    "annotate.method": "omegaprm",
    "annotate.budget": 8,
    "annotate.rollouts_per_probe": 4,
    "train.backbone": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "train.view": "math",
    "train.loss": "soft",
    "train.epochs": 1,
    "train.batch_size": 2,
    "train.learning_rate": 1e-4,
}


class Comparison:
    def __init__(self, workspace: Workspace, side: Workspace, base: Record) -> None:
        self._workspace, self._side, self._base = workspace, side, base
        self._outcomes: dict[str, Outcomes] = {}
        self.rows: dict[str, Record] = {}

    def add(self, name: str, changes: Record, against: str | None = "process") -> None:
        note(f"Comparing: {name}")
        grid = read_grid([f"{key}={value}" for key, value in (self._base | changes).items()])
        [trial] = trials(self._workspace, grid)
        row, self._outcomes[name] = run_trial(self._side, trial)
        if against:
            row |= {"against": against} | leads(self._outcomes[name], self._outcomes[against])
        with staged(self._workspace.root / FOLDER / name) as draft:
            shutil.copytree(self._side.model, draft)
        self.rows[name] = row | {
            "training_problems": trial.params.prepare.limit.train,
            "sample_tokens": read_json(self._side.metrics("generate-train"))["tokens"],
            "aggregation": read_json(self._side.tuning)["card"]["aggregation"],
        }
        note(f"{name}: {self.rows[name]}")

    def weights(self, name: str) -> str:
        return "weights-" + file_digest(*(self._workspace.root / FOLDER / name).glob("*.safetensors"))


def at_equal_tokens(comparison: Comparison) -> Record:
    """Outcome labels spend on more problems what annotation cost."""
    process = comparison.rows["process"]
    problems = round(process["training_problems"] * process["label_tokens"] / process["sample_tokens"])
    return {"annotate.method": "outcome", "prepare.limit.train": problems}


def outcome_only(comparison: Comparison) -> None:
    comparison.add("outcome_only", at_equal_tokens(comparison) | {"train.loss": "outcome"})


def outcome(comparison: Comparison) -> None:
    comparison.add("outcome", at_equal_tokens(comparison))


def losses(comparison: Comparison) -> None:
    for loss in ("hard", "pairwise"):
        comparison.add(loss, {"train.loss": loss})


def views(comparison: Comparison) -> None:
    for view in ("last_expression", "next_thought", "full"):
        comparison.add(view, {"train.view": view})


def selection(comparison: Comparison) -> None:
    """Half of each problem's samples are labelled. The model of the uniform half is the selector."""
    half = {"annotate.method": "outcome", "annotate.select.solutions": 2, "annotate.select.wrong_share": 0.5}
    comparison.add("uniform", half | {"annotate.select.method": "uniform"})
    # A workspace knows a folder by its revision, and another size of run leaves other weights there.
    selector = {"annotate.select.model": f"{FOLDER}/uniform", "annotate.select.revision": comparison.weights("uniform")}
    comparison.add("active", half | selector | {"annotate.select.method": "active"}, against="uniform")


QUESTIONS = {each.__name__: each for each in (outcome_only, outcome, losses, views, selection)}


def compare(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    workspace.params()  # Refuses a folder that is no workspace, before anything is made in it.
    base = SMALL_RUN | {"prepare.limit.train": arguments.problems} | dict(arguments.set)
    (workspace.root / FOLDER).mkdir(exist_ok=True)
    with workspace.locked(), side_workspace(workspace) as side:
        comparison = Comparison(workspace, side, base)
        comparison.add("process", {}, against=None)
        for question in arguments.only:
            QUESTIONS[question](comparison)
    return comparison.rows


def setting(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --preset cpu`.")
    parser.add_argument("--problems", type=harness.positive, default=300, help="To train on. Default: %(default)s.")
    parser.add_argument("--only", nargs="+", choices=QUESTIONS, default=list(QUESTIONS), help="Default: all.")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="For every row.")
    harness.run(parser, compare)
