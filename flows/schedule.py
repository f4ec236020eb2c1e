"""Serving the retraining flow on a schedule."""

import re
from pathlib import Path

from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from prmflow.core.files import digest
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.parents import with_next_parent

from .retrain import retrain


def serve(root: Path, cron: str, timezone: str) -> None:
    """Until it is stopped, which pauses the schedule.

    Prefect's own limit on a deployment is a lease that a restart of its server can void, ending hours of training. So
    this runner takes one run at a time, and the workspace's lock keeps out all others.
    """
    workspace = Workspace(root)
    with_next_parent(workspace, workspace.params())  # A parent that is missing is reported now, and not at night.
    retrain.serve(
        name=f"{re.sub(r'[^A-Za-z0-9]+', '-', root.name)}-{digest(str(root))[:6]}",
        schedule=Cron(cron, timezone=timezone),
        parameters={"root": str(root)},
        limit=1,
        entrypoint_type=EntrypointType.MODULE_PATH,
        print_starting_message=False,
    )
