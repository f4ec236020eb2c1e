"""`prmflow report`."""

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.pages.report.page import write_report
from prmflow.pages.report.status import read_status
from prmflow.registry.connection import open_registry
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.folder import Workspace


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
