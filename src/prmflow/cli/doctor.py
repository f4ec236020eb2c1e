"""`prmflow doctor`."""

import asyncio
import shutil
from collections.abc import Iterable, Sequence

from rich.filesize import decimal

from prmflow.config.document import read_document, validate
from prmflow.config.hub import start_lock
from prmflow.core.errors import InputError, RunError
from prmflow.core.progress import clear_line, note
from prmflow.hardware.gpus import Gpus
from prmflow.workspace.doctor import Doctor, Finding, RegistryChecks, describe_hardware
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.estimate import Cost, duration, estimate_cost
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import Plan, local_plan, plan_for_named
from prmflow.workspace.needs import refuse_conflicts, running_backbone
from prmflow.workspace.preflight import update_params, warn_if_validation_is_small


def doctor(assignments: Sequence[str]) -> None:
    from prmflow.registry.connection import describe_registry
    from prmflow.registry.parents import pin_parent_if_idle

    workspace = Workspace.current()
    if assignments:
        with workspace.locked():
            update_params(workspace, assignments)
    checks = Doctor(
        workspace, refuse_conflicts(workspace.params()), RegistryChecks(pin_parent_if_idle, describe_registry)
    )
    failures = _print_findings(checks.findings())
    params = checks.params
    if not failures and (plan := local_plan(params)).gpus.count:
        print()
        failures = _print_plan(plan)
    if failures or (splits := checks.splits) is None:
        kind = InputError if all(isinstance(error, InputError) for error in failures) else RunError
        raise kind("A run would fail. Fix what is marked FAIL, and check again.")
    if stale := stale_stages(workspace):
        as_run = params.model_copy(update={"train": running_backbone(params.train)})
        cost = estimate_cost(workspace, as_run, splits, stale, checks.server_speed)
        _print_cost(cost, workspace)
    else:
        print("\nNo stage is stale, so the next run has nothing to compute.")
    warn_if_validation_is_small(len(splits.problems["validation"]), splits.labelled["validation"], params)


def plan_for(named: str, assignments: Sequence[str]) -> None:
    """The GPUs are only supposed, and so are the settings: one that was tried must not reach the next run."""
    gpus, workspace = Gpus.named(named), Workspace.current()
    params = refuse_conflicts(validate(read_document(workspace.params_file), workspace.root, assignments))
    if assignments:
        note("With --gpus, --set only tries a setting out. `prmflow run --set` keeps it.")
    start_lock(workspace.root)
    if params.train.is_warm:
        from prmflow.registry.parents import with_next_parent

        params = with_next_parent(workspace, params)
    if _print_plan(plan_for_named(params, gpus)):
        raise InputError(f"A run would not fit {gpus}. Fix what is marked FAIL, and check again.")


def self_test() -> None:
    from prmflow.workspace.self_test import run_self_test

    async def failures() -> list[Exception]:
        return [error async for finding in run_self_test(Workspace.find()) for error in _print_findings([finding])]

    _print_findings([("hardware", describe_hardware())])
    if asyncio.run(failures()):
        raise RunError("A run would fail on this machine. Fix what is marked FAIL, and test again.")
    print("\nAll passed. The speeds are those of a tiny model, and serve to compare machines.")


def _print_findings(findings: Iterable[Finding]) -> list[Exception]:
    """Returns the failures."""
    failures = []
    for name, finding in findings:
        clear_line()
        print(f"{'ok' if isinstance(finding, str) else 'FAIL':<6}{name:<10}{finding}", flush=True)
        if not isinstance(finding, str):
            failures.append(finding)
    return failures


def _print_plan(plan: Plan) -> list[Exception]:
    findings = list(plan.findings())
    print(f"The plan for {plan.gpus}. Memory is estimated from the models' configs.")
    return _print_findings(findings)


def _print_cost(cost: Cost, workspace: Workspace) -> None:
    work, free = cost.work, shutil.disk_usage(workspace.root).free
    times = ", ".join(f"{name} {duration(seconds)}" for name, seconds in cost.seconds.items())
    lines = {
        "rollouts": f"{work.solutions} new ({work.stored_solutions} are stored), up to {work.max_probes} to annotate",
        "tokens": f"{work.sampled_tokens:,.0f} sampled, {work.trained_tokens:,.0f} trained on",
        "time": f"{duration(sum(cost.seconds.values()))}: {times}",
        "disk": f"{decimal(cost.kept_bytes)}, and up to {decimal(cost.temporary_bytes)} more while training; "
        f"{decimal(free)} are free",
    }
    print("\n".join(["", "The next run, roughly:", *(f"  {name:<10}{line}" for name, line in lines.items())]))
    if cost.kept_bytes + cost.temporary_bytes > free:
        print("warning: the disk may run out. Free some space, as with `prmflow gc`.")
