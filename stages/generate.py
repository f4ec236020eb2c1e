"""One split's problems in; a tree of graded solutions for each out."""

from prmflow.config.params import Params
from prmflow.errors import InputError
from prmflow.files import write_json
from prmflow.policy.census import Census
from prmflow.policy.concurrency import for_each
from prmflow.policy.sampler import open_policy
from prmflow.policy.solutions import logged_tree, sampled_tree
from prmflow.problem import LOGGED, Problem, read_problems
from prmflow.progress import Progress, note
from prmflow.tree import Tree, tree_writer
from prmflow.workspace.layout import Workspace
from prmflow.workspace.refill import refill
from prmflow.workspace.supply import check_supply

from .entry import run_stage


async def generate(workspace: Workspace, params: Params, split: str) -> None:
    check_supply(workspace, params)
    problems, samples = read_problems(workspace.problems(split)), getattr(params.generate.samples, split)
    logged = sum(len(problem.extra.get(LOGGED, [])) for problem in problems)
    if (takes_logged := getattr(params.generate.logged, split)) and problems and not logged:
        raise InputError(
            f"generate.logged.{split} is true, and no {split} problem has a logged solution. Put rows with a "
            "`response` into the data folder, or set it to false."
        )
    if logged and not takes_logged:
        note(f"generate@{split}: {logged} logged solutions are not used. generate.logged.{split} would take them.")
    if split == "train" and samples and params.annotate.method == "mutation" and params.annotate.filter != "mixed":
        note("warning: mutation does not use the training samples. generate.samples.train: 0 would save their time.")
    census, total = Census(), logged if takes_logged else len(problems) * samples

    async def first_solutions(problem: Problem) -> Tree:
        tree = await (logged_tree(problem, policy) if takes_logged else sampled_tree(problem, policy, samples))
        census.add(tree)
        if split == "train" and not takes_logged and samples and params.annotate.needs_right_solutions:
            census.require_some_right(finished=census.problems == len(problems))
        progress.advance(len(tree.rollouts))
        return tree

    async with open_policy(params, workspace.store) as policy:
        refill(policy.store, workspace, workspace.samples(split))
        with (
            tree_writer(workspace.samples(split)) as write,
            Progress(f"generate@{split}", total, "solutions") as progress,
        ):
            progress.advance(0, "the first batch is under way")
            await for_each(problems, first_solutions, write, params.runtime.concurrency)

    write_json(workspace.metrics(f"generate-{split}"), census.metrics())
    if total:
        note(f"generate@{split}: {census}")


if __name__ == "__main__":
    run_stage(generate)
