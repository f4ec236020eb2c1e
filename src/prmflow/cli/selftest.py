"""`prmflow doctor --test`."""

import asyncio
import inspect
import shlex
import shutil
import tempfile
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial

from prmflow.cli.checks import describe_hardware, show
from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.processes import with_own_python
from prmflow.doctor.self_test import SelfTest
from prmflow.inference.gpus import present_gpus
from prmflow.pipeline.workspace import Workspace


def self_test() -> None:
    show("ok", "hardware", describe_hardware())
    runtime = _runtime(Workspace.find())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        passed = asyncio.run(_run(SelfTest(runtime)))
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
    runtime = workspace.params().runtime
    changes: dict[str, object] = {"urls": [], "launcher": None}
    with suppress(ValueError):  # Starting the server will say what is wrong with the quotes.
        words = shlex.split(runtime.vllm_command)
        # The test runs in another folder.
        words = [
            str(workspace.root / word) if "/" in word and (workspace.root / word).exists() else word for word in words
        ]
        changes["vllm_command"] = shlex.join(words)
    return runtime.model_copy(update=changes)
