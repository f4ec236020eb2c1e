"""`prmflow doctor --test`: a tiny random model through each kind of work that a run does on this machine."""

import inspect
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.processes import child_environment
from prmflow.doctor.checks import Finding
from prmflow.doctor.probes import SelfTest
from prmflow.inference.gpus import present_gpus
from prmflow.pipeline.workspace import Workspace


async def run_self_test(workspace: Workspace | None) -> AsyncIterator[Finding]:
    with tempfile.TemporaryDirectory() as scratch:
        test = SelfTest(_local_runtime(workspace), Path(scratch))
        yield await _check("attention", test.attention)
        yield await _check("training", test.training)
        async with test.side_by_side() as (policy, scorer):
            yield (sampling := await _check("sampling", partial(test.sampling, policy)))
            if isinstance(sampling[1], str):
                yield await _check("scoring", partial(test.scoring, policy, scorer))


async def _check(name: str, check: Callable[[], object]) -> Finding:
    try:
        finding = check()
        return name, str(await finding if inspect.isawaitable(finding) else finding)
    except (RunError, RuntimeError) as error:  # A broken driver or kernel raises the second.
        return name, error


def _local_runtime(workspace: Workspace | None) -> Runtime:
    """Outside a workspace, vLLM is tested if it is installed and has a GPU."""
    if workspace:
        return workspace.params().runtime.model_copy(update={"urls": [], "launcher": None})
    has_vllm = shutil.which("vllm", path=child_environment()["PATH"]) and present_gpus().count
    return Runtime(engine="vllm" if has_vllm else "embedded")
