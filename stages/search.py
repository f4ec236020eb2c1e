"""The model and held-out problems in; how well it guides the policy, step by step, out."""

from prmflow.config.params import Params
from prmflow.core.progress import note
from prmflow.core.tree import read_trees
from prmflow.data.near_duplicates import FINGERPRINTS, Fingerprints
from prmflow.evaluation.figures import write_figures, write_search_plot
from prmflow.evaluation.measures import evaluate_searches
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_search_models

from .entry import run_stage


async def search(workspace: Workspace, params: Params) -> None:
    sets, split = {}, params.search.split
    if params.search.methods and not any(tree.rollouts for tree in read_trees(workspace.samples(split))):
        note(f"search: {split} has no samples, so it is not searched. Raise generate.samples.{split} for that.")
    elif params.search.methods:
        trained_on = Fingerprints.load(workspace.model / FINGERPRINTS)
        trees = trained_on.unseen_trees(workspace.samples(split), params.prepare.near_duplicate)
        async with open_search_models(params, workspace.model, workspace) as models:
            sets = await evaluate_searches(trees, models, params.search, params.runtime.concurrency)
    write_figures(workspace.metrics("search"), {name: figures for name, (figures, _) in sets.items()})
    write_search_plot(workspace.plot("search"), sets)


if __name__ == "__main__":
    run_stage(search)
