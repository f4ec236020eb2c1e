"""The model and held-out problems in; how well it guides the policy, step by step, out."""

from prmflow.config.params import Params
from prmflow.data.near_duplicates import FINGERPRINTS, Fingerprints
from prmflow.evaluation.figures import write_figures, write_search_plot
from prmflow.evaluation.measures import evaluate_searches
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_search_models

from .entry import run_stage


async def search(workspace: Workspace, params: Params) -> None:
    figures = {}
    if params.search.methods:
        trained_on = Fingerprints.load(workspace.model / FINGERPRINTS)
        trees = trained_on.unseen_trees(workspace.samples(params.search.split), params.prepare.near_duplicate)
        async with open_search_models(params, workspace.model, workspace.journals) as models:
            figures = await evaluate_searches(trees, models, params.search, params.runtime.concurrency)
    write_figures(workspace.metrics("search"), figures)
    write_search_plot(workspace.plot("search"), figures)


if __name__ == "__main__":
    run_stage(search)
