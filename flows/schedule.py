"""Serving the retraining flow on a schedule, and making sure that the schedule can fire."""

import asyncio
import multiprocessing
import re
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.sorting import FlowRunSort
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.server.schemas.schedules import CronSchedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from prmflow.core.errors import InputError, RunError
from prmflow.core.files import digest
from prmflow.core.progress import note
from prmflow.registry.parents import with_next_parent
from prmflow.workspace.folder import Workspace
from prmflow.workspace.prefect_server import OwnServer

from .retrain import block_names, notify, retrain

SECONDS_BETWEEN_CHECKS = 5
SLACK_SECONDS = 30
"""What a server may take to answer, and its scheduler to end a round."""


async def read_cron(cron: str, timezone: str) -> CronSchedule:
    """Reads it as Prefect's scheduler does, since cron libraries differ on some expressions."""
    try:
        ZoneInfo(timezone)
        CronSchedule(cron="* * * * *", timezone=timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"There is no time zone {timezone!r}. Give one such as UTC or Europe/Paris.") from None
    with suppress(ValueError):
        times = CronSchedule(cron=cron, timezone=timezone)
        if len(cron.split()) == 5 and await times.get_dates(1):
            return times
    raise InputError(
        f"{cron!r} is no cron expression of five fields that ever fires. Mondays at 02:00 are --cron '0 2 * * 1'."
    )


def pool_deployment() -> dict[str, str]:
    """A build step of prefect.yaml. A name written in that file would be shared by every copy of the workspace."""
    root = Workspace.current().root
    return {"name": f"retrain-{_name(root)}", "root": str(root)}


def serve(workspace: Workspace, times: CronSchedule, server: OwnServer | None) -> None:
    """Until it is stopped, which pauses the schedule, or until the schedule cannot fire.

    Prefect's own limit on a deployment is a lease that a restart of its server can void, ending hours of training. So
    this runner takes one run at a time, and the workspace's lock keeps out all others.
    """
    with_next_parent(workspace, workspace.params())  # A parent that is missing is reported now, and not at night.
    served = _Served(workspace, times, server)
    try:
        with suppress(asyncio.CancelledError):
            asyncio.run(served.run())
    except Exception as errors:
        error = _innermost(errors)
        cause = str(error) if isinstance(error, RunError) else f"Prefect failed ({type(error).__name__})."
        advice = server.last_words() if server else "Check that the server runs with its scheduler, and read its log."
        notify(workspace, "the schedule has stopped", f"{cause} Nothing is retrained until it restarts.", served.blocks)
        raise RunError(f"The schedule cannot fire. {cause} {advice}") from None


class _Runner(Runner):
    def handle_sigterm(self, *_: object, **__: object) -> None:
        """Left to the event loop. Prefect would exit from inside a task, and could leave a thread running for ever."""


class _Served:
    """A server whose scheduler is off or broken still answers as healthy, so this looks for the runs that it plans."""

    def __init__(self, workspace: Workspace, times: CronSchedule, server: OwnServer | None) -> None:
        self._workspace, self._times, self._server = workspace, times, server
        self._runner = _Runner(_name(workspace.root), limit=1)
        self._scheduler = get_current_settings().server.services.scheduler
        self._told: datetime | None = None
        """The next run's time as it was last printed. None while the schedule is paused."""
        self.blocks: dict[str, Block] = {}
        """Loaded ahead, because a server that has died cannot give them."""

    async def run(self) -> None:
        if this := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
        [self._told] = await self._times.get_dates(1)
        root, cron = self._workspace.root, self._times.cron
        note(f"Retraining {root} on `{cron}`, first at {self._local(self._told)}. Ctrl-C pauses that.")
        deployment = await self._runner.aadd_flow(
            retrain,
            name=_name(root),
            schedule=Cron(cron, timezone=self._times.timezone),
            paused=False,
            parameters={"root": str(root)},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._watch(deployment))
            await self._runner.start()
            watching.cancel()

    async def _watch(self, deployment: UUID) -> None:
        patience, last_sound = self._scheduler.loop_seconds + SLACK_SECONDS, time.monotonic()
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
            if self._server and self._server.has_ended():
                fault = "Prefect's server has ended."
                for run in multiprocessing.active_children():  # The runner would wait for it. The next run resumes.
                    run.kill()
                break
            try:
                async with asyncio.timeout(SLACK_SECONDS):
                    await self._load_blocks()
                    if await self._is_sound(deployment):
                        last_sound = time.monotonic()
                fault = f"Prefect's server has planned no run for {patience:.0f} seconds."
            except Exception as error:
                fault = f"Prefect's server does not answer for the deployment ({type(error).__name__})."
            if time.monotonic() - last_sound > patience and self._runner.has_slots_available():  # A run may end first.
                break
        self._runner.pause_on_shutdown = False  # That would wait for the server.
        raise RunError(fault)

    async def _is_sound(self, deployment: UUID) -> bool:
        now = datetime.now(UTC)
        async with get_client() as client:
            stored = await client.read_deployment(deployment)
            planned = await client.read_flow_runs(
                deployment_filter=filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=[deployment])),
                flow_run_filter=filters.FlowRunFilter(
                    expected_start_time=filters.FlowRunFilterExpectedStartTime(after_=now)
                ),
                sort=FlowRunSort.EXPECTED_START_TIME_ASC,
                limit=1,
            )
        if stored.paused or not any(each.active for each in stored.schedules):  # Someone chose that.
            if self._told and self._runner.started:
                note("warning: the schedule was paused in Prefect. No run starts until it is resumed there.")
            self._told = None
            return True
        if not planned:
            [due] = await self._times.get_dates(1)
            return due > now + self._scheduler.max_scheduled_time  # The scheduler looks no further ahead.
        if (start := planned[0].expected_start_time) and start != self._told:
            note(f"The next run is at {self._local(start)}.")
            self._told = start
        return True

    async def _load_blocks(self) -> None:
        for slug in block_names(self._workspace):
            with suppress(Exception):  # It may not be saved yet. `notify` reports one that is still missing.
                self.blocks[slug] = await Block.aload(slug)

    def _local(self, moment: datetime) -> str:
        return f"{moment.astimezone(ZoneInfo(self._times.timezone or 'UTC')):%Y-%m-%d %H:%M %Z}"


def _name(root: Path) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', root.name)}-{digest(str(root))[:6]}"


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
