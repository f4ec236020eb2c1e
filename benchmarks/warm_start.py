"""A warm start against a cold one, after 10% new problems were added, on MAWPS's equations and their mutants.

A parent is fine-tuned on the old problems. Then one model starts from the backbone, and one from the parent, with the
same data and settings. `ratio` is the cold training's time over the warm one's, each with its start-up and export.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import harness
from equations import labelled_equations

from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.files import Record
from prmflow.core.tree import Tree, tree_writer
from prmflow.data.near_duplicates import without_near_duplicates
from prmflow.evaluation.held_out import labelled_solutions, up_to_first_error, with_scores
from prmflow.evaluation.intervals import Bootstrap
from prmflow.evaluation.step_metrics import step_auc
from prmflow.model.checkpoint import load_folder
from prmflow.model.scores import ScoringConfig
from prmflow.training.launch import train_model
from prmflow.training.parent import Ancestry, label_hashes

SETTINGS = TrainParams(backbone="HuggingFaceTB/SmolLM2-135M-Instruct", loss="hard", batch_size=5, learning_rate=1e-4)
PARTS = {"validation": slice(150), "test": slice(150, 400)}
NEAR_DUPLICATE = 0.8


def split(trees: list[Tree]) -> tuple[list[Tree], dict[str, list[Tree]]]:
    """The problems to train on, of which none is like a held-out one, and the held-out parts."""
    held_out = {name: trees[part] for name, part in PARTS.items()}
    problems = [tree.problem for own in held_out.values() for tree in own]
    rest = trees[len(problems) :]
    ids = {each.id for each in without_near_duplicates([tree.problem for tree in rest], problems, NEAR_DUPLICATE)}
    return [tree for tree in rest if tree.problem.id in ids], held_out


def train(params: TrainParams, trees: Sequence[Tree], folder: Path) -> Record:
    with tree_writer(file := folder.with_suffix(".jsonl")) as write:
        for tree in trees:
            write(tree)
    with harness.timed(folder.name) as timing:
        report = train_model(params, [file], folder, ScoringConfig(), RuntimeParams(), folder.parent / "state")
    metrics = report["metrics"]
    tokens = metrics.get("tokens_trained", metrics["tokens_per_epoch"] * params.epochs)
    return {"tokens_trained": tokens, "seconds": timing.seconds, "seconds_in_steps": report["seconds"]}


def auc_of(folder: Path, trees: Sequence[Tree]) -> Bootstrap:
    network, solutions = load_folder(folder, fast=True), labelled_solutions(trees)
    probabilities = network.probabilities(map(up_to_first_error, solutions))
    auc = step_auc(list(map(with_scores, solutions, probabilities)), network.scoring)
    assert auc is not None
    return auc


def compare(arguments: argparse.Namespace) -> Record:
    pool, held_out = split(labelled_equations())
    old, total = arguments.problems, arguments.problems + max(1, arguments.problems // 10)
    harness.require(total <= len(pool), f"There are only {len(pool)} problems to train on (lower --problems)")
    params = SETTINGS.model_copy(update={"seed": arguments.seed})
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        sides = {"parent": train(params, pool[:old], root / "parent")}
        # The record that the registry keeps with a version.
        Ancestry(label_hashes(pool[:old]), [], params.model_dump(), {}).save(root / "parent")
        sides["cold"] = train(params, pool[:total], root / "cold")
        from_parent = params.model_copy(update={"backbone": str(root / "parent")})
        sides["warm"] = train(from_parent, pool[:total], root / "warm")
        aucs = {name: auc_of(root / name, held_out[arguments.part]) for name in sides}

    figures: Record = {"part": arguments.part, "held_out_problems": len(held_out[arguments.part])}
    figures |= {"old_problems": old, "new_problems": total - old}
    figures |= {name: sides[name] | aucs[name].estimate().named("step_auc") for name in sides}
    for ours, theirs in (("warm", "cold"), ("warm", "parent"), ("cold", "parent")):
        figures |= (aucs[ours] - aucs[theirs]).estimate().named(f"{ours}_minus_{theirs}")
    cold, warm = sides["cold"], sides["warm"]
    return figures | {
        "ratio_of_tokens": cold["tokens_trained"] / warm["tokens_trained"],
        "ratio": cold["seconds"] / warm["seconds"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=350, help="The parent's. Default: %(default)s.")
    parser.add_argument("--part", choices=list(PARTS), default="test", help="Try recipes on validation only.")
    parser.add_argument("--seed", type=int, default=0, help="Orders the problems and draws the replay.")
    harness.run(parser, compare)
