"""`prmflow doctor`."""

import os
import shutil
from collections.abc import Sequence

from rich.filesize import decimal

from prmflow.config.document import assign, read_document, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.progress import clear_line, note
from prmflow.data.splits import Splits
from prmflow.doctor.checks import Doctor
from prmflow.inference.gpus import Gpus, present_gpus
from prmflow.inference.pins import start_lock
from prmflow.inference.source import policy_source
from prmflow.pipeline import estimate
from prmflow.pipeline.conflicts import refuse_conflicts
from prmflow.pipeline.data_checks import warn_of_few
from prmflow.pipeline.dvc import repro
from prmflow.pipeline.needs import local_models
from prmflow.pipeline.placement import local_plan, plan_for_named
from prmflow.pipeline.plan import Plan
from prmflow.pipeline.preflight import update_params
from prmflow.pipeline.workspace import Workspace

STARTUP_SECONDS = 120


def doctor(assignments: Sequence[str], gpus: str | None = None) -> None:
    named = None if gpus is None else Gpus.named(gpus)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    workspace, failures = Workspace.current(), list[RunError]()
    if named:
        _plan_for(named, workspace, assignments)
        return
    if assignments:
        with workspace.locked():
            update_params(workspace, assignments)
    params = refuse_conflicts(workspace.params())
    checks = Doctor(workspace, params)
    for check in (
        checks.hardware,
        checks.data,
        checks.models,
        checks.policy,
        checks.judge,
        checks.mlflow,
        checks.prefect,
        checks.remote,
    ):
        try:
            state, finding = "ok", check()
        except RunError as error:
            state, finding = "FAIL", str(error)
            failures.append(error)
        if finding:
            show(state, check.__name__, finding)
    if not failures and (plan := local_plan(params)).gpus.count:
        print()
        failures += _print_plan(plan)
    if failures or checks.splits is None:
        kind = InputError if all(isinstance(error, InputError) for error in failures) else RunError
        raise kind("A run would fail. Mend what is marked FAIL, and check again.")
    if stale := repro.stale_stages(workspace):
        _print_cost(workspace, params, checks.splits, stale, checks.server_speed)
    else:
        print("\nNo stage is stale, so the next run has nothing to compute.")
    warn_of_few(len(checks.splits.problems["validation"]), checks.splits.labelled["validation"], params)


def show(state: str, name: str, finding: str) -> None:
    clear_line()
    print(f"{state:<6}{name:<10}{finding}", flush=True)


def _plan_for(gpus: Gpus, workspace: Workspace, assignments: Sequence[str]) -> None:
    """The cards are only supposed, and so are the settings: one that was tried must not reach the next run."""
    document = read_document(workspace.params_file)
    for assignment in assignments:
        assign(document, assignment)
    params = refuse_conflicts(validate(document, workspace.root))
    if assignments:
        note("With --gpus, --set only tries a setting out. `prmflow run --set` keeps it.")
    start_lock(workspace.root)
    if _print_plan(plan_for_named(params, gpus, local_models(params))):
        raise InputError(f"A run would not fit {gpus}. Mend what is marked FAIL, and check again.")


def _print_plan(plan: Plan) -> list[InputError]:
    """Returns the refusals."""
    findings = list(plan.findings())
    print(f"The plan for {plan.gpus}. Memory is estimated from the models' configs.")
    for name, finding in findings:
        show("FAIL" if isinstance(finding, InputError) else "ok", name, str(finding))
    return [finding for _, finding in findings if isinstance(finding, InputError)]


def _print_cost(workspace: Workspace, params: Params, splits: Splits, stale: list[str], speed: float | None) -> None:
    work = estimate.count_work(workspace, params, splits, stale)
    sampling = 0.0
    if work.sampled_tokens:
        cards = max(present_gpus().count, 1) if params.runtime.engine == "vllm" else 1
        sampling = work.sampled_tokens / (speed or estimate.local_sampling_speed(policy_source(params.policy), cards))
    training, scoring = estimate.model_seconds(work, params)
    stays, passing = estimate.disk_bytes(work, params)
    if not set(stale) & set(repro.STAGES[: repro.STAGES.index("train") + 1]):
        training, stays, passing = 0, 0, 0
    free = shutil.disk_usage(workspace.root).free
    times = {
        "sampling": sampling,
        "training": training,
        "scoring": scoring,
        "starting and registering": STARTUP_SECONDS,
    }
    costs = {
        "rollouts": f"{work.solutions} new ({work.stored_solutions} are stored), up to {work.most_probes} to annotate",
        "tokens": f"{work.sampled_tokens:,.0f} sampled, {work.trained_tokens * bool(training):,.0f} trained on",
        "time": f"{_span(sum(times.values()))}: " + ", ".join(f"{name} {_span(each)}" for name, each in times.items()),
        "disk": f"{decimal(stays)}, and up to {decimal(passing)} more while training; {decimal(free)} are free",
    }
    print("\n".join(["", "The next run, roughly:", *(f"  {name:<10}{cost}" for name, cost in costs.items())]))
    if stays + passing > free:
        print("warning: the disk may run out. Free some space, as with `prmflow gc`.")


def _span(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
