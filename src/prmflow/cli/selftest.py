"""`prmflow doctor --test`."""

import asyncio
import inspect
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prmflow.cli.doctor import show
from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.processes import with_own_python
from prmflow.doctor.checks import describe_hardware
from prmflow.doctor.self_test import SelfTest
from prmflow.inference.gpus import present_gpus
from prmflow.pipeline.workspace import Workspace


def self_test() -> None:
    show("ok", "hardware", describe_hardware())
    runtime = _runtime(Workspace.find())
    with tempfile.TemporaryDirectory() as scratch:
        passed = asyncio.run(_run(SelfTest(runtime, Path(scratch))))
    if not all(passed):
        raise RunError("A run would fail on this machine. Mend what is marked FAIL, and test again.")
    print("\nAll passed. The speeds are those of a tiny model, and serve to compare machines.")


async def _run(test: SelfTest) -> list[bool]:
    passed = [await _check("attention", test.attention), await _check("training", test.training)]
    async with test.side_by_side() as (policy, scorer):
        passed.append(await _check("sampling", partial(test.sampling, policy)))
        if passed[-1]:
            passed.append(await _check("scoring", partial(test.scoring, policy, scorer)))
    return passed


async def _check(name: str, check: Callable[[], object]) -> bool:
    try:
        finding = check()
        show("ok", name, str(await finding if inspect.isawaitable(finding) else finding))
    except (RunError, RuntimeError) as error:  # A broken driver or kernel raises the second.
        show("FAIL", name, str(error))
        return False
    return True


def _runtime(workspace: Workspace | None) -> Runtime:
    """A workspace's own, but on this machine alone. Outside one, vLLM is tested if it is there and has a GPU."""
    if workspace is None:
        has_vllm = shutil.which("vllm", path=with_own_python()["PATH"]) and present_gpus().count
        return Runtime(engine="vllm" if has_vllm else "embedded")
    return workspace.params().runtime.model_copy(update={"urls": [], "launcher": None})
