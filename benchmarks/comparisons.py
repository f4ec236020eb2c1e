"""Labels, losses, annotators and selection at equal sampled tokens, in a `cpu` workspace that has been run.

Each row is a head on the workspace's frozen backbone, fitted once for each seed. A seed draws the training problems
from one pool, and sets the folds. A `_lead` is the paired difference from the row named in `against`.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import harness
from held_out import Figures, HeldOut, over_seeds
from label_sets import Trained, annotated, at_cost

from prmflow.errors import InputError
from prmflow.files import Record
from prmflow.models.pins import pinned_backbone
from prmflow.progress import note
from prmflow.reward.card import Card
from prmflow.training.frozen.examples import build_examples
from prmflow.training.frozen.scorer import StoredScorer
from prmflow.training.frozen.selection import fit_head
from prmflow.training.frozen.store import FeatureStore
from prmflow.tree import Tree, read_trees
from prmflow.workspace.layout import Workspace

LABEL_SETS: dict[str, Record] = {
    "outcome": {"method": "outcome"},
    "mutants": {"method": "outcome", "mutation": {"right_solutions": 1}},
    "omegaprm": {"method": "omegaprm", "budget": 8, "rollouts_per_probe": 4},
    "adaptive": {"method": "adaptive", "budget": 8},
    "every_step": {"method": "every_step", "budget": 16, "rollouts_per_probe": 2, "filter": "mixed"},
}
ROWS = {
    "omegaprm": ("omegaprm", "soft"),
    "outcome_only": ("outcome", "outcome"),
    **{labels: (labels, "soft") for labels in ("outcome", "mutants", "adaptive", "every_step")},
    **{loss: ("omegaprm", loss) for loss in ("hard", "visit_weighted", "pairwise")},
}
"""A label set and a loss. The first row is the one that the others are set against."""
SELECTIONS = ("uniform", "active")


class Heads:
    def __init__(self, workspace: Workspace) -> None:
        self._params = pinned_backbone(workspace.params().train)
        if self._params.mode != "frozen":
            raise InputError("The comparisons need train.mode: frozen. Use a workspace of the preset cpu.")
        self._store = FeatureStore(workspace.features, self._params, Card(view=self._params.view))

    def fit(self, trees: Sequence[Tree], loss: str, seed: int) -> Trained:
        params = self._params.model_copy(update={"loss": loss, "seed": seed})
        examples = build_examples(trees, self._store.encoder, params)
        self._store.fill(examples.steps, "read new steps")
        fitted = fit_head(self._store, examples, params)
        return Trained(StoredScorer(self._store, fitted.head), fitted.card)


def half_labelled(method: str) -> Record:
    return {"method": "outcome", "select": {"method": method, "solutions": 2, "wrong_share": 0.5}}


def compare(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    heads, held_out = Heads(workspace), HeldOut(workspace, arguments.real_errors)
    sampled = list(read_trees(workspace.samples("train")))
    pool, others = sampled[: arguments.problems], sampled[arguments.problems :]
    if not others:
        raise InputError(f"Active selection needs other problems for its selector. Set --problems under {len(pool)}.")
    selector = heads.fit(annotated(others, LABEL_SETS["outcome"], workspace), "soft", 0)
    settings = LABEL_SETS | {method: half_labelled(method) for method in SELECTIONS}
    labelled = {name: annotated(pool, own, workspace, selector) for name, own in settings.items()}

    results, sizes = defaultdict[str, list[Figures]](list), defaultdict[str, list[int]](list)
    for name, (labels, loss) in (ROWS | {method: (method, "soft") for method in SELECTIONS}).items():
        for seed in range(arguments.seeds):
            note(f"Comparing: {name}, seed {seed}")
            trees = at_cost(labelled[labels], arguments.tokens, seed)
            results[name].append(held_out.measure(heads.fit(trees, loss, seed)))
            sizes[name].append(len(trees))
    figures: Record = {"problems": len(held_out.sampled)}
    figures |= {f"{name}_problems": len(trees) for name, trees in held_out.labelled.items()}
    for name, seeds in results.items():
        rival = "uniform" if name in SELECTIONS else next(iter(ROWS))
        figures[name] = {"training_problems": fmean(sizes[name]), "against": rival} | over_seeds(seeds, results[rival])
    return figures


def in_workspace(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    workspace.params()  # Refuses a folder that is no workspace, before anything is made in it.
    with workspace.locked(), chdir(workspace.root):
        return compare(arguments)


def full_path(text: str) -> Path:
    return Path(text).resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=full_path, help="Made by `prmflow init DIR --preset cpu`, and run.")
    parser.add_argument("--real-errors", type=full_path, metavar="FILE", help="Step labels to report on too.")
    parser.add_argument("--problems", type=harness.positive, default=160, help="In the pool. Default: %(default)s.")
    parser.add_argument("--tokens", type=harness.positive, default=25_000, help="For a row. Default: %(default)s.")
    parser.add_argument("--seeds", type=harness.positive, default=5, help="Default: %(default)s.")
    harness.run(parser, in_workspace)
