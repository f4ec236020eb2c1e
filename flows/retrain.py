"""The retraining flow: each DVC stage, then registration, the gate and the report, and word of how it ended."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun, State
from prefect.runtime import deployment, flow_run

from prmflow.config.document import read_document
from prmflow.config.params import Params
from prmflow.core.errors import DiskFullError, InputError, RunError, detect_full_disk
from prmflow.core.files import read_json, write_json
from prmflow.core.progress import note
from prmflow.core.tree import read_trees
from prmflow.evaluation.figures import AnswerFigures
from prmflow.evaluation.gate import Decision
from prmflow.evaluation.tables import caution
from prmflow.pages.report import summary
from prmflow.pages.report.exhibits import marked_example
from prmflow.registry.card import state_of
from prmflow.registry.comparison import guard_labels
from prmflow.registry.connection import open_registry
from prmflow.registry.lineage import recorded_params
from prmflow.registry.parents import pin_parent
from prmflow.registry.promotion import promote
from prmflow.registry.provenance import commit_command, tag_commits
from prmflow.registry.registration import check_registry, register
from prmflow.registry.tracking import LiveRun, close_crashed, log_run
from prmflow.workspace.dvc import repro, storage
from prmflow.workspace.dvc.lock_file import HEADLINE, STAGES
from prmflow.workspace.folder import BusyError, Workspace
from prmflow.workspace.gpu_plan import check_fit
from prmflow.workspace.parents import parent_lines
from prmflow.workspace.preflight import check_models, pin_models, update_params, warn_if_validation_is_small

RETRY_DELAY_SECONDS = 10
NOTHING_NEW = "Nothing is new: the data, the parameters and the models are as they were in the last run."


def notify_of_crash(flow: object, flow_run: FlowRun, state: State[Any]) -> None:
    """A hook. A run that is killed can tell nobody, so the schedule or the worker that started it calls this."""
    if flow_run.deployment_id:  # Otherwise it is Ctrl-C, which the user knows of.
        note(f"error: the run crashed. {state.message}")
        notify(workspace := Workspace(Path(flow_run.parameters["root"])), "the run crashed", state.message or "")
        close_crashed(workspace)


def _run_name() -> str:
    return f"{Path(flow_run.parameters['root']).resolve().name}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


@flow(name="prmflow-retrain", flow_run_name=_run_name, on_crashed=[notify_of_crash])
def retrain(root: Path) -> None:
    """A challenger that is refused is a normal outcome, and so is a run with nothing to do."""
    workspace = Workspace(root)
    block_names(workspace)  # Keeps them for a later run that cannot read params.yaml.
    try:
        with detect_full_disk(workspace.root), workspace.locked(), ExitStack() as to_the_end:
            live = LiveRun(workspace)
            try:
                _retrain(workspace, live, to_the_end)
            except BaseException as error:
                live.fail(error)
                raise
    except Exception as error:
        if deployment.id:  # No command is there to print it.
            note(f"error: {error}")
        what = "was skipped" if isinstance(error, BusyError) else "failed"
        notify(workspace, f"the run {what}", str(error))
        with suppress(Exception):  # The run's own error is the one to report.
            leave_artifact(workspace, [f"The run {what}.", str(error)])
        raise


def _retrain(workspace: Workspace, live: LiveRun, to_the_end: ExitStack) -> None:
    params, stale = _run_stages(workspace, live, to_the_end)
    retries = _retries(params)
    if storage.default_remote(workspace):
        with live.stage("push"):
            push_outputs.with_options(**retries)(workspace)
    with live.stage("register"):
        version, is_new, run_id = register_model.with_options(**retries)(workspace, params, live.id)
    with live.stage("promote"):
        decision, is_news = promote_model.with_options(**retries)(workspace, params, version)

    name, tables = params.registry.name, summary.results(workspace)
    outcome = summary.decision_lines(name, version, is_new, decision)
    if decision.promoted and not is_news:
        outcome[-1] = "It is the champion already."
    outcome[1:1] = parent_lines(workspace, params)
    if is_idle := not (stale or is_new or is_news):
        outcome.insert(0, NOTHING_NEW)
    get_run_logger().info(" ".join(outcome))
    if is_news and (decision.promoted or decision.awaits_approval):
        state = "is the champion" if decision.promoted else "awaits approval"
        notify(workspace, f"{name} version {version} {state}", "\n".join(outcome))
    try:
        link = publish_report(workspace, params, run_id, stale)
        on_report, ending = f"[The report](<{link}>)", [f"The report is {workspace.report}", *_example(workspace)]
    except Exception as error:  # The decision stands, and a failed run would tell the team that it does not.
        on_report = f"warning: the report could not be written ({error}). `prmflow report` tries again."
        ending = []
        note(on_report)
    to_commit = []
    if command := commit_command(workspace, f"Train {name} version {version}"):
        to_commit = ["To trace this version to a commit, run:", f"    {command}"]
    leave_artifact(workspace, [*outcome, on_report, *to_commit], tables)
    if is_idle and run_id != live.id:
        live.discard()
    else:
        elsewhere = [] if run_id == live.id else [f"Its results are those of the run {run_id}."]
        verdict = state_of(asdict(decision)).lower()
        live.finish(f"{name} version {version}: {verdict}", "\n\n".join([*outcome, *elsewhere, *to_commit]))
    if deployment.id:  # A schedule's log is read for what is new.
        print("\n".join([*tables, *outcome, *to_commit] if is_new else outcome), flush=True)
    else:
        next_command = summary.next_command(workspace, params, version, decision.promoted)
        print("\n".join(["", *tables, *outcome, *to_commit, *ending, "", "Next:", f"  {next_command}"]), flush=True)


def _run_stages(workspace: Workspace, live: LiveRun, to_the_end: ExitStack) -> tuple[Params, bool]:
    """Returns the parameters that they ran with, and whether any of them was stale."""
    repro.recover(workspace)
    update_params(workspace)
    storage.repair_cache(workspace)
    check_registry(workspace, workspace.params().registry.name, live.open)
    params = pin_parent(workspace)
    outdated = repro.stale_stages(workspace, *STAGES, HEADLINE)
    stale = bool(stages := [stage for stage in outdated if stage != HEADLINE])
    if stale:
        to_the_end.enter_context(repro.forking_stages())
        check_models(workspace, params)
        check_fit(params, stages)
    else:
        pin_models(workspace, params)
        _log("Every stage is up to date.")
    if labels := params.registry.guards.labels:
        guard_labels(workspace.root / labels, params)

    for stage in _in_order(params):
        if stale and stage == "train" and params.train.is_warm:
            params = pin_parent(workspace)  # Only now is it known whether the labels have changed.
        with live.stage(stage):
            run_stage.with_options(name=stage, task_run_name=stage, **_retries(params))(workspace, stage, stale)
        if stale and stage == "prepare":
            problems = read_json(workspace.metrics(stage))["problems"]["validation"]
            warn_if_validation_is_small(problems, read_trees(workspace.imported("validation")), params)
    if outdated:
        repro.reproduce(workspace, HEADLINE)
    if recorded_params(workspace.params()) != recorded_params(params):
        raise RunError("params.yaml was edited during the run, so nothing was registered. Run again to finish.")
    return params, stale


def _in_order(params: Params) -> list[str]:
    """Fine-tuning is watched by its loss on validation's samples, so it comes after them."""
    stages = list(STAGES)
    if params.train.mode == "fine_tune":
        stages.remove("generate@validation")
        stages.insert(stages.index("train"), "generate@validation")
    return stages


def _example(workspace: Workspace) -> list[str]:
    """A model that may rank no better than chance has no finds to show."""
    figures = AnswerFigures.read(workspace.metrics("evaluate")).get("validation")
    return marked_example(workspace) if figures and not caution(figures.ranking) else []


# Prefect's cache knows nothing of files, so no task uses it.
@task(cache_policy=NO_CACHE)
def run_stage(workspace: Workspace, stage: str, anything_stale: bool) -> None:
    if anything_stale:
        note(f"Starting {stage}")
        _log(f"{stage}: {'done' if repro.reproduce(workspace, stage) else 'up to date'}")


@task(name="push", cache_policy=NO_CACHE)
def push_outputs(workspace: Workspace) -> None:
    storage.push(workspace)
    _log("push: the DVC remote has all outputs")


@task(name="register", cache_policy=NO_CACHE)
def register_model(workspace: Workspace, params: Params, live: str | None) -> tuple[str, bool, str]:
    """Returns the version, whether it is new, and the MLflow run that holds the results."""
    note("Registering the model")
    with open_registry(workspace, params.registry.name) as registry:
        run_id = log_run(registry, workspace, params, live)
        version, is_new = register(registry, workspace, params, run_id)
        tag_commits(registry, workspace)
        return version, is_new, run_id


@task(name="promote", cache_policy=NO_CACHE)
def promote_model(workspace: Workspace, params: Params, version: str) -> tuple[Decision, bool]:
    note(f"Putting version {version} through the gate")
    with open_registry(workspace, params.registry.name) as registry:
        return promote(registry, workspace, params, version)


@task(name="report", cache_policy=NO_CACHE)
def publish_report(workspace: Workspace, params: Params, run_id: str, anything_stale: bool) -> str:
    """Returns the link to MLflow's copy."""
    with open_registry(workspace, params.registry.name) as registry:
        current = summary.read_status(registry, workspace)
        if anything_stale or not workspace.report.exists() or not summary.is_logged(registry, run_id, current):
            from prmflow.pages.report.page import write_report  # A run with nothing new need not wait for matplotlib.

            without_examples = write_report(workspace, current)
            page = workspace.report.read_text(encoding="utf-8") if params.registry.copy_data else without_examples
            summary.log_report(registry, run_id, current, page)
        return summary.report_link(registry, run_id)


def _retries(params: Params) -> dict[str, Any]:
    retries = params.runtime.stage_retries
    return {"retries": retries, "retry_delay_seconds": RETRY_DELAY_SECONDS, "retry_condition_fn": _may_pass}


def _may_pass(_task: object, _run: object, state: State[Any]) -> bool:
    """Whether a failure is of a kind that a second try can get past."""
    error = state.data
    if may_pass := not isinstance(error, InputError | DiskFullError):
        note(f"warning: {error}")
    return may_pass


def _log(message: str) -> None:
    note(message)
    get_run_logger().info(message)


def leave_artifact(workspace: Workspace, paragraphs: Sequence[str], tables: Sequence[str] = ()) -> None:
    """Under one key for each workspace, so that Prefect lists its runs together."""
    key = re.sub(r"[^a-z0-9]+", "-", f"prmflow-{workspace.root.name.lower()}").strip("-")
    blocks = [*paragraphs, *(["\n".join(["```", *tables, "```"])] if tables else [])]
    create_markdown_artifact("\n\n".join(blocks), key, paragraphs[0])


def notify(workspace: Workspace, subject: str, body: str, loaded: Mapping[str, Block] | None = None) -> None:
    """A notification that fails is reported, and changes no outcome."""
    for slug in block_names(workspace):
        try:
            block = (loaded or {}).get(slug) or Block.load(slug)
            block.notify(body, f"prmflow in {workspace.root.name}: {subject}")  # type: ignore[union-attr]
        except Exception as error:  # Its text is left out: a webhook's URL is a secret.
            note(f"warning: the notification block {slug} failed ({type(error).__name__}). Try it in Prefect.")


def block_names(workspace: Workspace) -> list[str]:
    """Bad parameters are a failure to be told of. So these are read without validation, and kept for a broken file."""
    kept = workspace.state / "notify.json"
    known: list[str] = []
    with suppress(InputError, OSError, KeyError):
        known = read_json(kept)["blocks"]
    try:
        given = read_document(workspace.params_file).get("runtime", {}).get("notify", [])
        names = [given] if isinstance(given, str) else list(map(str, given))
    except (InputError, OSError, AttributeError, TypeError):
        return known
    if names != known:
        with suppress(OSError):
            write_json(kept, {"blocks": names})
    return names
