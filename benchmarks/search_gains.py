"""Each search at several budgets against both votes, with the model of a workspace that has been run.

The votes get the fewest samples that cost at least the search's sampled tokens. `read_tokens` is the reward model's own
cost: what it must read for a problem, with each prefix counted once. Samples and features stay in the workspace.
"""

import argparse
import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import harness
from transformers import AutoTokenizer

from prmflow.config.model_stages import SearchParams
from prmflow.core.concurrency import for_each
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree, read_trees
from prmflow.evaluation.held_out import answered, score_trees
from prmflow.evaluation.measures import Graded, measure_methods, measure_searches, searched
from prmflow.model.encoder import Encoder
from prmflow.model.prefixes import trie_size
from prmflow.model.scores import Scored, Scorer, Solution
from prmflow.search.explorer import SearchModels
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_search_models

SETTINGS: dict[str, Record] = {
    "beam 1x2": {"method": "beam", "beams": 1, "candidates": 2},
    "beam 1x4": {"method": "beam", "beams": 1, "candidates": 4},
    "beam 2x4": {"method": "beam", "beams": 2, "candidates": 4},
    "dvts 2x2": {"method": "dvts", "beams": 2, "candidates": 2},
    "dvts 2x4": {"method": "dvts", "beams": 2, "candidates": 4},
    "mcts 2x2": {"method": "mcts", "walks": 2, "candidates": 2},
    "mcts 2x4": {"method": "mcts", "walks": 2, "candidates": 4},
    "hgs 2": {"method": "hgs", "candidates": 2},
    "hgs 4": {"method": "hgs", "candidates": 4},
    "hgs 8": {"method": "hgs", "candidates": 8},
}
"""What is not set here is the workspace's."""


@dataclass
class Recording:
    scorer: Scorer
    solutions: list[Solution] = field(default_factory=list)

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        self.solutions.append((question, steps))
        return await self.scorer.score(question, steps)


class Search(NamedTuple):
    graded: Graded
    read: list[Solution]


async def search_all(
    problems: Sequence[Problem], contenders: Mapping[str, tuple[SearchModels, SearchParams]], concurrency: int
) -> dict[str, list[Search]]:
    """A problem goes through all contenders in turn, since they share many steps, whose prefixes are then cached."""
    rows: list[dict[str, Search]] = []

    async def search(problem: Problem) -> dict[str, Search]:
        row = {}
        for name, (models, params) in contenders.items():
            scorer = Recording(models.scorer)
            row[name] = Search(await searched(replace(models, scorer=scorer), params, problem), scorer.solutions)
            progress.advance()
        return row

    with Progress("search", len(problems) * len(contenders), "searches") as progress:
        await for_each(problems, search, rows.append, concurrency)
    return {name: [row[name] for row in rows] for name in contenders}


async def compare(workspace: Workspace, split: str, settings: Mapping[str, Record]) -> Record:
    params, trees = workspace.params(), list(read_trees(workspace.samples(split)))
    if not any(tree.rollouts for tree in trees):
        raise SystemExit(f"The votes need samples of {split}. Raise generate.samples.{split}, and run the workspace.")
    async with open_search_models(params, workspace.model, workspace) as models:
        scored = await score_trees(trees, len(trees), models.domain, models.reranker, "score the votes")
        contenders = {name: (models, params.search.model_copy(update=own)) for name, own in settings.items()}
        results = await search_all([each for each, _ in scored], contenders, params.runtime.concurrency)
    samples, scoring = [own for _, own in scored], models.reranker.scoring
    encoder = Encoder(AutoTokenizer.from_pretrained(workspace.model), scoring)

    def read_tokens(problems: Sequence[Sequence[Solution]]) -> float:
        return fmean(trie_size(part.tokens for each in own for part in encoder.encode(*each)) for own in problems)

    figures: Record = {"problems": len(samples)}
    for n in range(1, max(map(len, samples)) + 1):
        votes = {name: own.to_record() for name, own in measure_methods(samples, n, scoring).items()}
        first = [answered(Tree(tree.problem, tree.rollouts[:n])) for tree in trees]
        figures[f"votes of {n}"] = votes | {"read_tokens": read_tokens(first)}
    for name, own in results.items():
        measured = measure_searches(samples, {name: [each.graded for each in own]}, scoring)
        figures[name] = measured.methods[name].to_record() | {"read_tokens": read_tokens([each.read for each in own])}
    return figures


def in_workspace(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace.resolve())
    workspace.params()  # Refuses a folder that is no workspace, before anything is made in it.
    with workspace.locked():
        return asyncio.run(compare(workspace, arguments.split, SETTINGS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="validation", help="Never tune on test.")
    harness.run(parser, in_workspace)
