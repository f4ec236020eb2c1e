"""What a run leaves in Prefect: an artifact, and word to the notification blocks."""

import re
from collections.abc import Sequence
from contextlib import suppress

from prefect.artifacts import create_markdown_artifact
from prefect.blocks.core import Block

from prmflow.config.document import read_document
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.pipeline.workspace import Workspace


def leave_artifact(workspace: Workspace, paragraphs: Sequence[str], tables: Sequence[str] = ()) -> None:
    """Under one key for each workspace, so that Prefect lists its runs together."""
    key = re.sub(r"[^a-z0-9]+", "-", f"prmflow-{workspace.root.name.lower()}").strip("-")
    blocks = [*paragraphs, *(["\n".join(["```", *tables, "```"])] if tables else [])]
    create_markdown_artifact("\n\n".join(blocks), key, paragraphs[0])


def notify(workspace: Workspace, subject: str, body: str) -> None:
    """A notification that fails is reported, and changes no outcome."""
    for slug in _blocks(workspace):
        try:
            Block.load(slug).notify(body, f"prmflow in {workspace.root.name}: {subject}")  # type: ignore[union-attr]
        except Exception as error:  # Its text is left out: a webhook's URL is a secret.
            note(f"warning: the notification block {slug} failed ({type(error).__name__}). Try it in Prefect.")


def _blocks(workspace: Workspace) -> list[str]:
    """Read without validation, since bad parameters are a failure to be told of."""
    with suppress(InputError, OSError, KeyError, TypeError):
        return list(map(str, read_document(workspace.params_file)["runtime"]["notify"]))
    return []
