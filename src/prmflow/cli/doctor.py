"""`prmflow doctor`: checks of the set-up, the plan for the GPUs, and the next run's cost."""

import asyncio
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from joblib import cpu_count
from rich.filesize import decimal

from prmflow.annotators.annotator import get_annotator
from prmflow.config.document import read_document, validate
from prmflow.config.hub import pinned_backbone, policy_source, start_lock
from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.problem import Problem
from prmflow.core.progress import clear_line, listed, note
from prmflow.core.tree import ROOT
from prmflow.data.collection import collect
from prmflow.data.splits import Splits, split
from prmflow.domains.domain import get_domain
from prmflow.hardware.devices import has_bf16
from prmflow.hardware.gpus import Gpus, host_memory, present_gpus
from prmflow.model.servers.pool import server_command
from prmflow.sampling.judge import open_judge
from prmflow.sampling.sampler import open_policy
from prmflow.training.launch import warnings_about
from prmflow.training.parent import parent_of
from prmflow.workspace import prefect_server
from prmflow.workspace.dvc import storage
from prmflow.workspace.dvc.dependencies import plugin_paths
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.estimate import count_work, disk_bytes, duration, seconds_of
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import Plan, local_plan, plan_for_named
from prmflow.workspace.inputs import given_splits
from prmflow.workspace.needs import local_models, needs_policy, refuse_conflicts, running_backbone
from prmflow.workspace.preflight import check_data_files, check_models, update_params, warn_if_validation_is_small

TRIAL_PROBLEM = Problem("What is 2 + 3?", "5")
TRIAL_SECONDS = 120

Finding = tuple[str, str | Exception]
"""A check's name, and what it saw or why it failed."""


def doctor(assignments: Sequence[str]) -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    workspace = Workspace.current()
    if assignments:
        with workspace.locked():
            update_params(workspace, assignments)
    checks = Checks(workspace, refuse_conflicts(workspace.params()))
    failures = _print_findings(checks.findings())
    params, splits = checks.params, checks.splits
    if not failures and (plan := local_plan(params)).gpus.count:
        print()
        failures = _print_plan(plan)
    if failures or splits is None:
        kind = InputError if all(isinstance(error, InputError) for error in failures) else RunError
        raise kind("A run would fail. Fix what is marked FAIL, and check again.")
    _print_cost(workspace, params, splits, checks.server_speed)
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

    _print_findings([("hardware", Checks.hardware())])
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


def _print_cost(workspace: Workspace, params: Params, splits: Splits, server_speed: float | None) -> None:
    if not (stale := stale_stages(workspace)):
        print("\nNo stage is stale, so the next run has nothing to compute.")
        return
    params = params.model_copy(update={"train": running_backbone(params.train)})
    work = count_work(workspace, params, splits, stale)
    seconds = seconds_of(work, params, server_speed)
    times = ", ".join(f"{name} {duration(own)}" for name, own in seconds.items())
    needed, free = disk_bytes(work, params.train), shutil.disk_usage(workspace.root).free
    print("\nThe next run, roughly:")
    print(f"  rollouts  {work.solutions} new ({work.stored_solutions} are stored), up to {work.max_probes} to annotate")
    print(f"  tokens    {work.sampled_tokens:,.0f} sampled, {work.trained_tokens:,.0f} trained on")
    print(f"  time      {duration(sum(seconds.values()))}: {times}")
    print(f"  disk      up to {decimal(needed)}; {decimal(free)} are free")
    if needed > free:
        print("warning: the disk may run out. Free some space, as with `prmflow gc`.")


class Checks:
    """Each method returns what it found, or raises an error with the remedy."""

    def __init__(self, workspace: Workspace, params: Params) -> None:
        self._workspace = workspace
        self.params = params
        """After the checks, with the parent that the next run would start from."""
        self.splits: Splits | None = None
        self.server_speed: float | None = None
        """The measured tokens per second, if the policy is served at `runtime.urls`."""

    def findings(self) -> Iterator[Finding]:
        for name in ("hardware", "data", "models", "plugins", "policy", "judge", "mlflow", "prefect", "remote"):
            try:
                if finding := getattr(self, name)():
                    yield name, finding
            except RunError as error:
                yield name, error

    @staticmethod
    def hardware() -> str:
        gpus = present_gpus()
        machine = f"{cpu_count()} cores, {decimal(host_memory())} of memory"
        devices = f"{gpus} ({torch.cuda.get_device_name()})" if gpus.count else gpus
        return f"{machine}, {devices}, {'BF16' if has_bf16() else 'no BF16, so models run in fp32 or int8, and slower'}"

    def data(self) -> str:
        check_data_files(self._workspace, self.params.prepare.data)
        prepare, domain = self.params.prepare, get_domain(self.params)
        collection = collect(prepare, domain, domain.prompt(self.params.policy).splitter)
        self.splits = split(collection, prepare, given_splits(self._workspace, collection, prepare))
        labels = sum(len(tree.labels) for trees in self.splits.labelled.values() for tree in trees)
        others = listed({"imported_labels": labels, "unusable_rows": len(collection.skipped)})
        over = sum(count for name, count in self.splits.left_out.items() if name.endswith("over_limit"))
        problems = listed({name: len(own) for name, own in self.splits.problems.items()})
        logs = listed({name: sum(len(tree.logs) for tree in own) for name, own in self.splits.labelled.items()})
        found = f"{problems} problems" if problems else f"{logs} logs" if logs else "nothing to sample"
        found += f"; prepare.limit leaves out {over} more" if over else ""
        found += f"; {others}" if others else ""
        return f"{found}, which `prmflow data show FILE` lists" if collection.skipped else found

    def models(self) -> str:
        if self.params.train.is_warm:
            from prmflow.registry.parents import pin_parent_if_idle

            self.params = pin_parent_if_idle(self._workspace, self.params)
        check_models(self._workspace, self.params)
        found = ", ".join(f"{source.parameter} {source.name}" for source in local_models(self.params))
        if not (parent := parent_of(pinned_backbone(self.params.train))):
            return found
        return " ".join([f"{found}. The parent is {parent.name}.", *warnings_about(parent, self.params.train)])

    def plugins(self) -> str:
        return ", ".join(f"{parameter} {path}" for parameter, path in plugin_paths(self.params))

    def policy(self) -> str:
        runtime = self.params.runtime
        if not needs_policy(self.params):
            return "none is needed"
        if runtime.urls:
            return asyncio.run(self._trial())
        if runtime.engine == "vllm":
            words = server_command(runtime, policy_source(self.params.policy))
            return f"each stage will start {next((word for word in words if 'vllm' in word), words[0])}"
        return "the embedded engine"

    def judge(self) -> str | None:
        async def ask() -> None:
            async with open_judge(self.params.annotate.judge, self.params.runtime) as judge:
                assert judge is not None
                await judge.first_error(TRIAL_PROBLEM, ("2 + 3 = 5.",))

        if not get_annotator(self.params.annotate).needs_judge:
            return None
        asyncio.run(ask())
        return f"{self.params.annotate.judge.model} answers"

    def mlflow(self) -> str:
        from prmflow.registry.connection import describe_registry

        return describe_registry(self._workspace, self.params.registry.name)

    def prefect(self) -> str:
        blocks, is_configured = self.params.runtime.notify, prefect_server.is_configured()
        if is_configured or blocks:
            prefect_server.connect_prefect(self._workspace)()
        for slug in blocks:
            from prefect.blocks.core import Block

            try:
                Block.load(slug)
            except ValueError:
                remedy = "Create it there, or take it out of runtime.notify."
                raise InputError(f"Prefect has no block {slug}. {remedy}") from None
        location = "the configured server answers" if is_configured else "a server of the workspace's own"
        return f"{location}; notifies {', '.join(blocks)}" if blocks else location

    def remote(self) -> str:
        if not (options := storage.default_remote(self._workspace)):
            return "none, so outputs stay in the local cache"
        storage.check_reachable(self._workspace)
        return str(storage.public_part(options)["url"])

    async def _trial(self) -> str:
        """Sends as many real requests as a run would have in flight, and stores none of them."""
        runtime = self.params.runtime.model_copy(update={"retry_seconds": 3.0, "request_seconds": TRIAL_SECONDS})
        problems = self.splits.problems["validation"][: runtime.concurrency] if self.splits else [TRIAL_PROBLEM]
        async with open_policy(self.params.policy, get_domain(self.params), runtime) as policy:
            await policy.sample(problems[0], ROOT, range(1, 2))
            started = time.monotonic()
            replies = await asyncio.gather(*(policy.sample(each, ROOT, range(1)) for each in problems))
            drawn = [rollout for [rollout] in replies]
            policy.failures.require_few(of=len(drawn))
            self.server_speed = sum(each.tokens for each in drawn) / (time.monotonic() - started)
        right, cut = sum(bool(each.correct) for each in drawn), sum(each.end == "cut" for each in drawn)
        return f"{right} of {len(drawn)} trial solutions are right and {cut} cut; {self.server_speed:.0f} tokens/s"
