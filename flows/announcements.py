"""What a run leaves in Prefect: an artifact, and word to the notification blocks."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun, State

from prmflow.config.document import read_document
from prmflow.core.errors import InputError
from prmflow.core.files import read_json, write_json
from prmflow.core.progress import note
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.live_run import close_crashed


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


def notify_of_crash(flow: object, flow_run: FlowRun, state: State[Any]) -> None:
    """A hook. A run that is killed can tell nobody, so the schedule or the worker that started it calls this."""
    if flow_run.deployment_id:  # Otherwise it is Ctrl-C, which the user knows of.
        note(f"error: the run crashed. {state.message}")
        notify(workspace := Workspace(Path(flow_run.parameters["root"])), "the run crashed", state.message or "")
        close_crashed(workspace)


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
