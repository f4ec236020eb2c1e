"""What `prmflow doctor` checks. Each check returns what it found, or raises an error with the remedy."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from joblib import cpu_count
from rich.filesize import decimal

from prmflow.annotators.annotator import get_annotator
from prmflow.config.hub import pinned_backbone, policy_source
from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.problem import Problem
from prmflow.core.progress import listed
from prmflow.core.tree import ROOT
from prmflow.data.collection import collect
from prmflow.data.splits import Splits, split
from prmflow.domains.domain import get_domain
from prmflow.hardware.gpus import host_memory, present_gpus
from prmflow.model.servers.pool import server_command
from prmflow.sampling.judge import open_judge
from prmflow.sampling.sampler import open_policy
from prmflow.training.launch import warnings_about
from prmflow.training.parent import parent_of
from prmflow.workspace import prefect_server
from prmflow.workspace.dvc import storage
from prmflow.workspace.dvc.dependencies import plugin_paths
from prmflow.workspace.folder import Workspace
from prmflow.workspace.inputs import given_splits
from prmflow.workspace.needs import local_models, needs_policy
from prmflow.workspace.preflight import check_data_files, check_models

TRIAL_SECONDS = 120

Finding = tuple[str, str | Exception]
"""A check's name, and what it saw or why it failed."""


def describe_hardware() -> str:
    import torch

    from prmflow.hardware.devices import has_bf16

    gpus = present_gpus()
    machine = f"{cpu_count()} cores, {decimal(host_memory())} of memory"
    devices = f"{gpus} ({torch.cuda.get_device_name()})" if gpus.count else gpus
    return f"{machine}, {devices}, {'BF16' if has_bf16() else 'no BF16, so models run in fp32 or int8, and slower'}"


class RegistryChecks(NamedTuple):
    """The registry is built on the workspace, so the doctor is handed what it asks there."""

    with_parent: Callable[[Workspace, Params], Params]
    describe: Callable[[Workspace, str], str]


class Doctor:
    def __init__(self, workspace: Workspace, params: Params, registry: RegistryChecks) -> None:
        self._workspace, self._params, self._registry = workspace, params, registry
        self.splits: Splits | None = None
        self.server_speed: float | None = None
        """The measured tokens per second, if the policy is served at `runtime.urls`."""

    @property
    def params(self) -> Params:
        """After the checks, with the parent that the next run would start from."""
        return self._params

    def findings(self) -> Iterator[Finding]:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        for name in ("hardware", "data", "models", "plugins", "policy", "judge", "mlflow", "prefect", "remote"):
            try:
                if finding := getattr(self, name)():
                    yield name, finding
            except RunError as error:
                yield name, error

    def hardware(self) -> str:
        return describe_hardware()

    def data(self) -> str:
        check_data_files(self._workspace, self._params.prepare.data)
        prepare, domain = self._params.prepare, get_domain(self._params)
        collection = collect(prepare, domain, domain.prompt(self._params.policy).splitter)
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
        if self._params.train.is_warm:
            self._params = self._registry.with_parent(self._workspace, self._params)
        check_models(self._workspace, self._params)
        found = ", ".join(f"{source.parameter} {source.name}" for source in local_models(self._params))
        if not (parent := parent_of(pinned_backbone(self._params.train))):
            return found
        return " ".join([f"{found}. The parent is {parent.name}.", *warnings_about(parent, self._params.train)])

    def plugins(self) -> str:
        return ", ".join(f"{parameter} {path}" for parameter, path in plugin_paths(self._params))

    def policy(self) -> str:
        runtime = self._params.runtime
        if not needs_policy(self._params):
            return "none is needed"
        if runtime.urls:
            return asyncio.run(self._trial())
        if runtime.engine == "vllm":
            words = server_command(runtime, policy_source(self._params.policy))
            return f"each stage will start {next((word for word in words if 'vllm' in word), words[0])}"
        return "the embedded engine"

    def judge(self) -> str | None:
        async def ask() -> None:
            async with open_judge(self._params.annotate.judge, self._params.runtime) as judge:
                assert judge is not None
                await judge.first_error(Problem("What is 2 + 3?", "5"), ("2 + 3 = 5.",))

        if not get_annotator(self._params.annotate).needs_judge:
            return None
        asyncio.run(ask())
        return f"{self._params.annotate.judge.model} answers"

    def mlflow(self) -> str:
        return self._registry.describe(self._workspace, self._params.registry.name)

    def prefect(self) -> str:
        blocks, is_configured = self._params.runtime.notify, prefect_server.is_configured()
        if is_configured or blocks:
            prefect_server.connect_prefect(self._workspace)()
        for slug in blocks:
            from prefect.blocks.core import Block

            try:
                Block.load(slug)
            except ValueError:
                raise InputError(
                    f"Prefect has no block {slug}. Create it there, or take it out of runtime.notify."
                ) from None
        location = "the configured server answers" if is_configured else "a server of the workspace's own"
        return f"{location}; notifies {', '.join(blocks)}" if blocks else location

    def remote(self) -> str:
        if not (options := storage.default_remote(self._workspace)):
            return "none, so outputs stay in the local cache"
        storage.check_reachable(self._workspace)
        return str(storage.public_part(options)["url"])

    async def _trial(self) -> str:
        """Sends as many real requests as a run would have in flight, and stores none of them."""
        runtime = self._params.runtime.model_copy(update={"retry_seconds": 3.0, "request_seconds": TRIAL_SECONDS})
        problems = (
            self.splits.problems["validation"][: runtime.concurrency] if self.splits else [Problem("2 + 3?", "5")]
        )
        async with open_policy(self._params.policy, get_domain(self._params), runtime) as policy:
            await policy.sample(problems[0], ROOT, range(1, 2))
            started = time.monotonic()
            drawn = [
                each for [each] in await asyncio.gather(*(policy.sample(each, ROOT, range(1)) for each in problems))
            ]
            policy.failures.require_few(of=len(drawn))
            self.server_speed = sum(each.tokens for each in drawn) / (time.monotonic() - started)
        right, cut = sum(bool(each.correct) for each in drawn), sum(each.end == "cut" for each in drawn)
        return f"{right} of {len(drawn)} trial solutions are right and {cut} cut; {self.server_speed:.0f} tokens/s"
