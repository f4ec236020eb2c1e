"""`prmflow report`."""

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.pipeline.dvc.repro import STAGES, stale_stages
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import open_registry
from prmflow.report.page import write_report
from prmflow.report.status import read_status


def report() -> None:
    workspace = Workspace.current()
    params = workspace.params()
    with workspace.locked():
        needed = [*map(workspace.metrics, STAGES), workspace.model, workspace.calibration]
        if missing := next((file for file in needed if not file.exists()), None):
            raise InputError(
                f"There is no whole run to report on: {missing} is missing. Make one with `prmflow run`, or fetch it "
                "with `dvc pull`."
            )
        with open_registry(workspace, params.registry.name) as registry:
            status = read_status(registry, workspace)
        write_report(workspace, status, stale := stale_stages(workspace))
    note(f"{status.headline}. {status.reason}")
    if stale:
        note(f"warning: these results are out of date from {stale[0]} on. `prmflow run` renews them.")
    print(workspace.report)
