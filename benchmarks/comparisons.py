"""Tree-search labels against outcomes alone, at equal sampled tokens, in a `cpu` workspace that has been run.

Each row is a head on the workspace's frozen backbone, fitted once for each seed. A seed draws among the workspace's
training problems, and sets the folds. A `_lead` is the paired difference from the first row.
"""

import argparse
import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import harness
from held_out import TestSets, over_seeds
from label_sets import annotated, at_cost

from prmflow.config.hub import pinned_backbone
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.core.tree import Tree, read_trees
from prmflow.model.batcher import Batcher
from prmflow.model.local import LocalBackend
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import StoredScorer
from prmflow.training.frozen.training_set import build_examples
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import initial_scoring, open_sampler

OMEGAPRM = {"method": "omegaprm", "budget": 8, "rollouts_per_probe": 4}
ROWS: dict[str, tuple[Record, str]] = {
    "outcomes": ({"method": "outcome"}, "chain"),
    "omegaprm": (OMEGAPRM, "chain"),
    "adaptive": ({"method": "adaptive", "budget": 8}, "chain"),
    "omegaprm, unfiltered": (OMEGAPRM | {"filter": "none"}, "chain"),
    "omegaprm, as values": (OMEGAPRM | {"filter": "none"}, "visit_weighted"),
    "outcomes and mutants": ({"method": "outcome", "mutation": {"right_solutions": 1}}, "chain"),
}
"""The `annotate` section and the loss."""


class Heads:
    """They share one backbone, and what it has read."""

    def __init__(self, workspace: Workspace) -> None:
        params = workspace.params()
        if params.train.mode != "frozen":
            raise InputError("The comparisons need train.mode: frozen. Use a workspace of the preset cpu.")
        self._params, self._aggregation = pinned_backbone(params.train), params.evaluate.aggregation
        self._store = FeatureStore(workspace.features, self._params, initial_scoring(params), is_incremental=True)

    def fit(self, trees: Sequence[Tree], loss: str, seed: int) -> Batcher:
        params = self._params.model_copy(update={"loss": loss, "seed": seed})
        examples = build_examples(trees, self._store, params)
        self._store.fill(examples.parts, "read new steps")
        fitted = fit_head(self._store, examples, params)
        scoring = replace(fitted.scoring, aggregation="min" if self._aggregation == "auto" else self._aggregation)
        scorer = Batcher(LocalBackend(StoredScorer(self._store, fitted.head)))
        scorer.scoring = scoring
        return scorer


async def compare(workspace: Workspace, arguments: argparse.Namespace) -> Record:
    params, heads, pool = workspace.params(), Heads(workspace), list(read_trees(workspace.samples("train")))
    scorers, sizes = dict[tuple[str, int], Batcher](), defaultdict[str, list[tuple[int, int]]](list)
    held_out = TestSets(workspace, arguments.split, arguments.real_errors)
    async with open_sampler(params, workspace.journals) as policy:
        for name, (settings, loss) in ROWS.items():
            labelled = await annotated(pool, settings, policy)
            for seed in range(arguments.seeds):
                note(f"Fitting {name}, seed {seed}")
                trees = at_cost(labelled, arguments.tokens, seed)
                scorers[name, seed] = heads.fit(trees, loss, seed)
                sizes[name].append((len(trees), sum(bool(tree.labels) for tree in trees)))
    measured = dict(zip(scorers, await held_out.measure(list(scorers.values())), strict=True))
    results = {name: [measured[name, seed] for seed in range(arguments.seeds)] for name in ROWS}
    figures = held_out.description()
    for name, seeds in results.items():
        problems, labelled_problems = map(fmean, zip(*sizes[name], strict=True))
        figures[name] = {"problems": problems, "labelled": labelled_problems} | over_seeds(seeds, results["outcomes"])
    return figures


def in_workspace(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace.resolve())
    workspace.params()  # Refuses a folder that is no workspace, before anything is made in it.
    with workspace.locked():
        return asyncio.run(compare(workspace, arguments))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --preset cpu`, and run.")
    parser.add_argument("--split", choices=["validation", "test"], default="validation", help="Never tune on test.")
    parser.add_argument("--real-errors", type=Path, metavar="FILE", help="Step labels to report on too.")
    parser.add_argument("--tokens", type=harness.positive, default=30_000, help="For a row. Default: %(default)s.")
    parser.add_argument("--seeds", type=harness.positive, default=3, help="Default: %(default)s.")
    harness.run(parser, in_workspace)
