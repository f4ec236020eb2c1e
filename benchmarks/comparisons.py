"""Labels, losses, annotators and selection at equal sampled tokens, in a `cpu` workspace that has been run.

Each row is a head on the workspace's frozen backbone, for each seed. A seed draws the training problems from one pool,
and the folds. Figures are means over the seeds, with intervals over the held-out problems and the seeds' standard
deviation. A `_lead` is the paired difference from the row named in `against`.
"""

import argparse
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean, pstdev

import harness
import numpy as np
from label_sets import Selector, annotated, at_cost
from public import public_file

from prmflow.annotate.annotation import labels_up_to
from prmflow.config.preparation import Prepare
from prmflow.data.collection import read_sources
from prmflow.data.sources import read_file
from prmflow.domains import get_domain
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.samples import collect_samples
from prmflow.evaluation.step_metrics import STEP_METRICS, Statistic
from prmflow.evaluation.votes import accuracy, ranking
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

SEARCH: Record = {"budget": 8, "rollouts_per_probe": 4}
MUTANTS: Record = {"mutation": {"right_solutions": 1, "mutants_per_line": 2}}
LABEL_SETS: dict[str, Record] = {
    "omegaprm": {"method": "omegaprm"} | SEARCH,
    "adaptive": {"method": "adaptive"} | SEARCH,
    "every_step": {"method": "every_step", "budget": 8, "rollouts_per_probe": 2},
    "outcome": {"method": "outcome"},
    "mutants": {"method": "outcome"} | MUTANTS,
}
ROWS = {
    "omegaprm": ("omegaprm", "soft"),
    "outcome_only": ("outcome", "outcome"),
    "outcome_as_steps": ("outcome", "soft"),
    "outcome_and_mutants": ("mutants", "soft"),
    "adaptive": ("adaptive", "soft"),
    "every_step": ("every_step", "soft"),
    **{loss: ("omegaprm", loss) for loss in ("hard", "visit_weighted", "pairwise")},
}
"""A label set and a loss. The first row is the one that the others are set against."""

Figures = dict[str, Statistic]


class Comparison:
    def __init__(self, workspace: Workspace) -> None:
        self.params, self._domain = workspace.params(), get_domain(workspace.params())
        self._train = pinned_backbone(self.params.train)
        self._store = FeatureStore(workspace.features, self._train, Card.load(workspace.model))
        self._validation = list(read_trees(workspace.samples("validation")))
        mutated = annotated(self._validation, {"method": "outcome"} | MUTANTS, workspace, self.params)
        real = read_sources(
            [read_file(public_file("processbench/gsm8k.json"))], Prepare(), self._domain, "ProcessBench"
        )
        self._labelled = {
            "planted": [tree for tree in map(planted, mutated) if tree.labels],
            "processbench": real.labelled,
        }

    def fit(self, trees: Sequence[Tree], loss: str, seed: int) -> Selector:
        train = self._train.model_copy(update={"loss": loss, "seed": seed})
        fitted = fit_head(self._store, build_examples(trees, self._store.encoder, train), train)
        # An outcome-only model is read at a solution's end, and the others as the workspace's own is.
        card = replace(fitted.card, aggregation="last" if loss == "outcome" else self._aggregation)
        return Selector(StoredScorer(self._store, fitted.head), card)

    def measure(self, fitted: Selector) -> Figures:
        samples = [collect_samples(tree, self._domain, fitted.model) for tree in self._validation]
        figures = {
            "ranking": mean_of([rank for each in samples if (rank := ranking(each, fitted.card)) is not None]),
            "weighted_vote": mean_of([accuracy(each, "weighted_vote", 8, fitted.card) for each in samples]),
        }
        for name, trees in self._labelled.items():
            cases = score_cases(trees, fitted.model, name)
            found = {f"{name}_{metric}": of(cases, fitted.card) for metric, of in STEP_METRICS.items()}
            figures |= {key: statistic for key, statistic in found.items() if statistic}
        return figures

    @property
    def _aggregation(self) -> str:
        return self.params.evaluate.aggregation.replace("auto", "last")


def planted(tree: Tree) -> Tree:
    """A sample that ends right, and its mutants."""
    wrong = [label for label in tree.labels if label.source == "mutation" and not label.value]
    prefix = max((label.node[:-1] for label in wrong), key=len, default=None)
    right = (each.path for each in tree.rollouts if each.correct and prefix and each.path[: len(prefix)] == prefix)
    return Tree(tree.problem, labels=labels_up_to(path, -1, "sample") + wrong if (path := next(right, None)) else [])


def mean_of(values: list[float]) -> Statistic:
    array = np.array(values)
    return Statistic(len(values), lambda draws: float(draws @ array / draws.sum()))


def over_seeds(seeds: Sequence[Figures], name: str) -> Statistic:
    return Statistic(seeds[0][name].problems, lambda draws: fmean(each[name].of_draws(draws) for each in seeds))


def summary(seeds: Sequence[Figures], rivals: Sequence[Figures]) -> Record:
    row: Record = {}
    for name in seeds[0]:
        own = over_seeds(seeds, name)
        row |= own.interval(name) | {f"{name}_seed_deviation": pstdev(each[name].value for each in seeds)}
        if rivals is not seeds:
            row |= (own - over_seeds(rivals, name)).interval(f"{name}_lead")
            row[f"{name}_seeds_ahead"] = sum(a[name].value > b[name].value for a, b in zip(seeds, rivals, strict=True))
    return row


def compare(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace)
    with workspace.locked(), chdir(workspace.root):
        comparison, seeds = Comparison(workspace), range(arguments.seeds)
        pool, params = list(islice(read_trees(workspace.samples("train")), arguments.problems)), comparison.params
        labelled = {name: annotated(pool, settings, workspace, params) for name, settings in LABEL_SETS.items()}
        results: dict[str, list[Figures]] = {name: [] for name in (*ROWS, "uniform", "active")}
        problems = {}
        for seed in seeds:
            for name, (labels, loss) in ROWS.items():
                note(f"Seed {seed}: {name}")
                problems[name] = len(trees := at_cost(labelled[labels], arguments.tokens, seed))
                results[name].append(comparison.measure(comparison.fit(trees, loss, seed)))
            # Half of each problem's samples are labelled. The model of the uniform half is the selector.
            trees, selector = at_cost(pool, arguments.tokens, seed), None
            for name in ("uniform", "active"):
                settings = {"method": "outcome", "select": {"method": name, "solutions": 2, "wrong_share": 0.5}}
                selector = comparison.fit(annotated(trees, settings, workspace, params, selector), "soft", seed)
                results[name].append(comparison.measure(selector))
                problems[name] = len(trees)
    rivals = {name: "uniform" if name == "active" else next(iter(ROWS)) for name in results}
    return {
        name: {"training_problems": problems[name], "against": rivals[name]} | summary(own, results[rivals[name]])
        for name, own in results.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --preset cpu`, and run.")
    parser.add_argument("--problems", type=harness.positive, default=240, help="In the pool. Default: %(default)s.")
    parser.add_argument("--tokens", type=harness.positive, default=40_000, help="For a row. Default: %(default)s.")
    parser.add_argument("--seeds", type=harness.positive, default=5, help="Default: %(default)s.")
    harness.run(parser, compare)
