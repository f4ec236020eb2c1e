"""`prmflow schedule`."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.pipeline.prefect_server import connect_prefect, is_configured
from prmflow.pipeline.preflight import check_models
from prmflow.pipeline.workspace import Workspace


def schedule(cron: str, timezone: str, port: int) -> None:
    workspace, first = Workspace.current(), _first_firing(cron, timezone)
    check_models(workspace, workspace.params())
    is_local = not is_configured()
    await_server = connect_prefect(workspace, port)
    from prmflow.flows.schedule import serve

    await_server()
    if is_local:
        note(f"Prefect's server and its web page are at http://127.0.0.1:{port}")
    note(f"Retraining {workspace.root} on `{cron}`, first at {first:%Y-%m-%d %H:%M %Z}. Ctrl-C pauses that.")
    serve(workspace.root, cron, timezone)


def _first_firing(cron: str, timezone: str) -> datetime:
    try:
        now = datetime.now(ZoneInfo(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"There is no time zone {timezone!r}. Give one such as UTC or Europe/Paris.") from None
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it does not have five fields")
        return next(CronSim(cron, now))
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"{cron!r} is no cron expression that ever fires ({error}). Mondays at 02:00 are --cron '0 2 * * 1'."
        ) from None
