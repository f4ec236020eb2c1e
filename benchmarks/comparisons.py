"""Labels, losses, annotators and selection at equal sampled tokens, in a `cpu` workspace that has been run.

Each row is a head on the workspace's frozen backbone, fitted once for each seed. A seed draws among the workspace's
training problems, and sets the folds. A `_lead` is the paired difference from the row named in `against`.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import harness
from held_out import Figures, TestSets, over_seeds
from label_sets import Trained, annotated, at_cost

from prmflow.config.hub import pinned_backbone
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.core.tree import Tree, read_trees
from prmflow.evaluation.calibration import Calibration
from prmflow.model.scores import ScoringConfig
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import StoredScorer
from prmflow.training.frozen.training_set import build_examples
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import own_model_loader

OMEGAPRM = {"method": "omegaprm", "budget": 8, "rollouts_per_probe": 4}
LABEL_SETS: dict[str, Record] = {
    "omegaprm": OMEGAPRM,
    "outcome": {"method": "outcome"},
    "adaptive": {"method": "adaptive", "budget": 8},
    "every_step": {"method": "every_step", "budget": 16, "rollouts_per_probe": 2, "filter": "mixed"},
    "mutants": OMEGAPRM | {"mutation": {"right_solutions": 1}},
}
ROWS = {
    **{labels: (labels, "soft") for labels in LABEL_SETS},
    "outcome_only": ("outcome", "outcome"),
    **{loss: ("omegaprm", loss) for loss in ("chain", "hard", "visit_weighted", "pairwise")},
}
"""A label set and a loss."""
SELECTIONS = ("uniform", "active")


class Heads:
    def __init__(self, workspace: Workspace) -> None:
        self._params = pinned_backbone(workspace.params().train)
        if self._params.mode != "frozen":
            raise InputError("The comparisons need train.mode: frozen. Use a workspace of the preset cpu.")
        self._store = FeatureStore(workspace.features, self._params, ScoringConfig(view=self._params.view))

    def fit(self, trees: Sequence[Tree], loss: str, seed: int) -> Trained:
        params = self._params.model_copy(update={"loss": loss, "seed": seed})
        examples = build_examples(trees, self._store, params)
        self._store.fill(examples.parts, "read new steps")
        fitted = fit_head(self._store, examples, params)
        return Trained(StoredScorer(self._store, fitted.head), fitted.scoring)


def fitted_rows(workspace: Workspace, tokens: int, seeds: int) -> Iterator[tuple[str, int, Trained]]:
    """For each row and seed: its name, the number of its training problems, and its head."""
    heads, pool = Heads(workspace), list(read_trees(workspace.samples("train")))
    labelled = {name: annotated(pool, settings, workspace) for name, settings in LABEL_SETS.items()}
    for seed in range(seeds):
        for name, (labels, loss) in ROWS.items():
            trees = at_cost(labelled[labels], tokens, seed)
            yield name, len(trees), heads.fit(trees, loss, seed)

        # Half of each problem's samples are labelled. The selector learns from the problems that were not drawn.
        drawn = at_cost(pool, tokens, seed)
        ids = {tree.problem.id for tree in drawn}
        selector = heads.fit([tree for tree in labelled["outcome"] if tree.problem.id not in ids], "soft", seed)
        for name in SELECTIONS:
            settings = {"method": "outcome", "select": {"method": name, "solutions": 2, "wrong_share": 0.5}}
            yield name, len(drawn), heads.fit(annotated(drawn, settings, workspace, selector), "soft", seed)


def compare(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    held_out = TestSets(workspace, arguments.real_errors)
    model = own_model_loader(workspace.model, workspace, workspace.params())()
    own = [held_out.measure(Trained(model, Calibration.load(workspace.calibration).scoring))]
    figures = held_out.description() | {"own_model": over_seeds(own, own)}

    results, sizes = defaultdict[str, list[Figures]](list), defaultdict[str, list[int]](list)
    for name, problems, trained in fitted_rows(workspace, arguments.tokens, arguments.seeds):
        note(f"Measuring {name}, seed {len(results[name])}")
        results[name].append(held_out.measure(held_out.calibrated(trained)))
        sizes[name].append(problems)
    for name, seeds in results.items():
        rival = "uniform" if name in SELECTIONS else "omegaprm"
        figures[name] = {"training_problems": fmean(sizes[name]), "against": rival} | over_seeds(seeds, results[rival])
    return figures


def in_workspace(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    workspace.params()  # Refuses a folder that is no workspace, before anything is made in it.
    with workspace.locked():
        return compare(arguments)


def full_path(text: str) -> Path:
    return Path(text).resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=full_path, help="Made by `prmflow init DIR --preset cpu`, and run.")
    parser.add_argument("--real-errors", type=full_path, metavar="FILE", help="Step labels to report on too.")
    parser.add_argument("--tokens", type=harness.positive, default=20_000, help="For a row. Default: %(default)s.")
    parser.add_argument("--seeds", type=harness.positive, default=5, help="Default: %(default)s.")
    harness.run(parser, in_workspace)
