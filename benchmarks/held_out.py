"""What the comparisons measure each head on, and how the figures of its seeds are put together."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from label_sets import Trained

from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.mutation import mutants_of_right_solutions
from prmflow.config.data_stages import AnnotateParams, Mutation, PrepareParams
from prmflow.core.completions import Policy
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.tree import Tree, read_trees
from prmflow.data.collection import read_sources
from prmflow.data.sources import read_file
from prmflow.domains.domain import get_domain
from prmflow.evaluation.figures import Estimate
from prmflow.evaluation.first_errors import word_baseline
from prmflow.evaluation.held_out import answered, collect_samples, score_solutions
from prmflow.evaluation.intervals import RESAMPLES, Bootstrap, Floats
from prmflow.evaluation.step_metrics import STEP_METRICS
from prmflow.evaluation.votes import outcomes, ranking
from prmflow.model.batcher import UNMERGED, Batcher
from prmflow.model.local import LocalBackend
from prmflow.model.scores import AGGREGATIONS
from prmflow.workspace.folder import Workspace


class Figure(NamedTuple):
    value: float
    resampled: Floats
    """Over problems, which are drawn alike for every head."""


Figures = dict[str, Figure]


class TestSets:
    def __init__(self, workspace: Workspace, real_errors: Path | None) -> None:
        self._domain = get_domain(workspace.params())
        self._validation, test, extra = (
            [tree for tree in read_trees(workspace.samples(split)) if tree.rollouts]
            for split in ("validation", "test", "extra")
        )
        if not test:
            raise InputError("The comparisons report on test, which has no samples. Raise generate.samples.test.")
        self._sampled = test + extra
        models = Models(cast(Policy, None), self._domain)  # Mutation samples nothing.
        self._labelled = {"planted": [own for tree in test if (own := _planted(tree, models)).labels]}
        if real_errors:
            self._labelled["real"] = read_sources(
                [read_file(real_errors)], PrepareParams(), self._domain, real_errors
            ).labelled

    def description(self) -> Record:
        """The sizes of the sets, and what a step's position and words alone reach on them."""
        figures: Record = {"problems": len(self._sampled)}
        for name, trees in self._labelled.items():
            solutions, scoring = word_baseline(trees)
            figures |= {f"{name}_problems": len({each.problem_id for each in solutions})}
            figures |= {f"{name}_solutions": len(solutions)}
            metrics = {f"{name}_baseline_{metric}": of(solutions, scoring) for metric, of in STEP_METRICS.items()}
            figures |= {key: round(each.value, 4) for key, each in metrics.items() if each}
        return figures

    def calibrated(self, trained: Trained) -> Trained:
        """With the aggregation that ranks best on validation, since no one suits all kinds of labels."""
        problems = [
            collect_samples(tree, self._domain, trained.model.probabilities(answered(tree)))
            for tree in self._validation
        ]
        choices = [replace(trained.scoring, aggregation=name) for name in AGGREGATIONS]
        return replace(
            trained, scoring=max(choices, key=lambda scoring: sum(ranking(each, scoring) or 0 for each in problems))
        )

    def measure(self, trained: Trained) -> Figures:
        scoring, problems = (
            trained.scoring,
            [
                collect_samples(tree, self._domain, trained.model.probabilities(answered(tree)))
                for tree in self._sampled
            ],
        )
        ranks, vote, majority = (
            outcomes(problems, name, scoring) for name in ("ranking", "weighted_vote", "majority_vote")
        )
        metrics = {"ranking": _mean(np.array(ranks.values)), "vote_gain": _mean(np.array((vote - majority).values))}
        for name, trees in self._labelled.items():
            scorer = Batcher(LocalBackend(trained.model), batch_size=UNMERGED)
            solutions = asyncio.run(score_solutions(trees, scorer, f"score the {name} errors"))
            metrics |= {f"{name}_{metric}": of(solutions, scoring) for metric, of in STEP_METRICS.items()}
        return {name: Figure(each.value, each.resampled()) for name, each in metrics.items() if each}


def over_seeds(seeds: Sequence[Figures], rivals: Sequence[Figures]) -> Record:
    """Means over the seeds, and their paired leads over `rivals`."""
    row: Record = {}
    for name in seeds[0]:
        own = [each[name] for each in seeds]
        row |= _interval(name, own)
        if rivals is not seeds:
            pairs = zip(own, (each[name] for each in rivals), strict=True)
            row |= _interval(f"{name}_lead", [Figure(a.value - b.value, a.resampled - b.resampled) for a, b in pairs])
    return row


def _interval(name: str, seeds: Sequence[Figure]) -> Record:
    """Seeds are resampled as problems are, so the interval covers both kinds of chance."""
    drawn = np.random.default_rng(0).integers(len(seeds), size=(len(seeds), RESAMPLES))
    means = np.take_along_axis(np.array([each.resampled for each in seeds]), drawn, 0).mean(0)
    figures = np.mean([each.value for each in seeds]), *np.percentile(means, [2.5, 97.5])
    return Estimate(*np.round(figures, 4).tolist()).named(name)


def _planted(tree: Tree, models: Models) -> Tree:
    """A solution that ends right, and its mutants."""
    annotation = Annotation(tree, models, AnnotateParams())
    return Tree(tree.problem, labels=mutants_of_right_solutions(annotation, Mutation(right_solutions=1)))


def _mean(values: Floats) -> Bootstrap | None:
    return Bootstrap(len(values), lambda draws: float(draws @ values / draws.sum())) if len(values) else None
