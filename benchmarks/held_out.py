"""What the comparisons measure each head on, and how the figures of its seeds are put together."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from search_gains import search_all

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
from prmflow.evaluation.held_out import score_solutions, score_trees
from prmflow.evaluation.intervals import RESAMPLES, Bootstrap, Floats
from prmflow.evaluation.step_metrics import STEP_METRICS
from prmflow.evaluation.votes import outcomes
from prmflow.model.batcher import Batcher
from prmflow.sampling.sampler import open_policy
from prmflow.search.explorer import SearchModels
from prmflow.workspace.folder import Workspace


class Figure(NamedTuple):
    value: float
    resampled: Floats
    """Over problems, which are drawn alike for every head."""


Figures = dict[str, Figure]


class TestSets:
    def __init__(self, workspace: Workspace, split: str, real_errors: Path | None) -> None:
        self._workspace, self._params, self._domain = workspace, workspace.params(), get_domain(workspace.params())
        self._sampled = [tree for tree in read_trees(workspace.samples(split)) if tree.rollouts]
        if not self._sampled:
            raise InputError(f"There are no samples of {split} to report on. Raise generate.samples.{split}.")
        models = Models(cast(Policy, None), self._domain)  # Mutation samples nothing.
        self._labelled = {"planted": [own for tree in self._sampled if (own := _planted(tree, models)).labels]}
        if real_errors:
            sources = [read_file(real_errors)]
            self._labelled["real"] = read_sources(sources, PrepareParams(), self._domain, real_errors).labelled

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

    async def measure(self, scorers: Sequence[Batcher]) -> list[Figures]:
        """The search is the workspace's."""
        params, problems, figures = self._params, [tree.problem for tree in self._sampled], []
        settings = params.search.applied_to(params.policy)
        async with open_policy(settings, self._domain, params.runtime, self._workspace.journals) as policy:
            models = [SearchModels(policy, scorer, policy, self._domain, scorer) for scorer in scorers]
            contenders = {str(index): (own, params.search) for index, own in enumerate(models)}
            searches = await search_all(problems, contenders, params.runtime.concurrency)
        for scorer, own in zip(scorers, searches.values(), strict=True):
            metrics = {"search": _mean([each.graded.is_right for each in own])} | await self._on_stored(scorer)
            metrics["search_tokens"] = _mean([each.graded.tokens for each in own])
            figures.append({name: Figure(each.value, each.resampled()) for name, each in metrics.items() if each})
        return figures

    async def _on_stored(self, scorer: Batcher) -> dict[str, Bootstrap | None]:
        scored = await score_trees(self._sampled, len(self._sampled), self._domain, scorer, "rerank")
        samples, scoring = [own for _, own in scored], scorer.scoring
        metrics = {name: _mean(outcomes(samples, name, scoring).values) for name in ("ranking", "weighted_vote")}
        for name, trees in self._labelled.items():
            solutions = await score_solutions(trees, scorer, f"score the {name} errors")
            metrics |= {f"{name}_{metric}": of(solutions, scoring) for metric, of in STEP_METRICS.items()}
        return metrics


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


def _mean(values: Sequence[float]) -> Bootstrap | None:
    own = np.array(values, float)
    return Bootstrap(len(values), lambda draws: float(draws @ own / draws.sum())) if values else None
