"""Samples and grades solutions to one split's problems, and writes a tree for each."""

from prmflow.config.params import Params
from prmflow.core.files import write_json
from prmflow.core.problem import read_problems
from prmflow.core.tree import tree_writer
from prmflow.domains.domain import get_domain
from prmflow.sampling.sampler import generate_trees, open_policy
from prmflow.workspace.dvc.lock_file import refill_journal
from prmflow.workspace.folder import Workspace
from prmflow.workspace.migration import carry_over_samples
from prmflow.workspace.preflight import check_generation

from .entry import run_stage


async def generate(workspace: Workspace, params: Params, split: str) -> None:
    stage, output, concurrency = f"generate@{split}", workspace.samples(split), params.runtime.concurrency
    problems = read_problems(workspace.problems(split))
    must_be_right = check_generation(problems, split, params)
    samples = None if getattr(params.generate.logged, split) else getattr(params.generate.samples, split)
    async with open_policy(params.policy, get_domain(params), params.runtime, workspace.journals) as policy:
        carry_over_samples(workspace, params, policy, output)
        refill_journal(policy.journal, workspace, output)
        with tree_writer(output) as write:
            counts = await generate_trees(
                problems, samples, policy, write, concurrency=concurrency, title=stage, must_be_right=must_be_right
            )
    write_json(workspace.metrics(stage), counts.metrics())
    counts.report(stage)


if __name__ == "__main__":
    run_stage(generate)
