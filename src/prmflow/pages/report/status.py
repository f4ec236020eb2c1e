"""What the registry says of the workspace's model, and the report's place there."""

from dataclasses import dataclass
from pathlib import Path

from prmflow.core.errors import without_credentials
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.label_metrics import LABEL_METRICS
from prmflow.registry.connection import CHAMPION, Registry
from prmflow.registry.decisions import decisions_on
from prmflow.registry.lineage import weights_hash
from prmflow.registry.registration import versions_of
from prmflow.workspace.folder import Workspace

REPORT, REPORTED_TAG = "report.html", "prmflow.reported"


@dataclass(frozen=True)
class Status:
    headline: str
    reason: str
    is_promoted: bool = False
    lead: str = ""
    """By how much, where the gate measured that."""
    time: str = ""

    @property
    def stamp(self) -> str:
        """Tells one status on a run from the next."""
        return f"{self.headline} {self.time}"


def read_status(registry: Registry, workspace: Workspace) -> Status:
    versions = versions_of(registry, weights_hash(workspace.model), Calibration.load(workspace.calibration).scoring)
    if not versions:
        remedy = "If another registry does, name it in MLFLOW_TRACKING_URI. `prmflow run` registers it in this one."
        return Status("Not in this registry", f"No version of {registry.name} holds this model. {remedy}")
    if not (decisions := decisions_on(versions[-1])):
        return Status("Not decided", "This model has not been through the gate. `prmflow run` puts it through.")
    number, last = str(versions[-1].version), decisions[-1]
    champion, reason = registry.aliases().get(CHAMPION), last["reason"][:1].upper() + last["reason"][1:]
    state = "Promoted" if last["promoted"] else "Not promoted"
    if last.get("awaits_approval"):
        state = "Awaits approval"
    elif last.get("by") == "rollback":
        state = "Restored" if last["promoted"] else "Rolled back"
    if champion != number:
        reason += f" The champion is version {champion}." if champion else " There is no champion."
    headline = f"{state}: {registry.name} version {number}"
    return Status(headline, reason, last["promoted"], _lead(last), last.get("time", ""))


def is_logged(registry: Registry, run_id: str, status: Status) -> bool:
    return bool(registry.client.get_run(run_id).data.tags.get(REPORTED_TAG) == status.stamp)


def log_report(registry: Registry, run_id: str, status: Status, page: str) -> None:
    registry.client.log_text(run_id, page, REPORT)
    registry.client.set_tag(run_id, REPORTED_TAG, status.stamp)


def report_link(registry: Registry, run_id: str) -> str:
    """To the run's own copy, which later runs leave alone."""
    run, server = registry.client.get_run(run_id).info, without_credentials(str(registry.client.tracking_uri))
    if server.startswith("http"):
        return f"{server.rstrip('/')}/#/experiments/{run.experiment_id}/runs/{run_id}/artifacts/{REPORT}"
    place = without_credentials(f"{run.artifact_uri}/{REPORT}")
    return Path(place).as_uri() if place.startswith("/") else place


def _lead(decision: dict[str, dict[str, float]]) -> str:
    figures = decision["figures"]
    if (metric := next((name for name in figures if f"{name}_to_beat" in figures), None)) is None:
        return ""
    title, first_rival = metric.replace("_", " "), "chance"
    if metric in LABEL_METRICS:
        title, first_rival = LABEL_METRICS[metric].title, f"{LABEL_METRICS[metric].baseline} alone"
    rival = f"version {decision['champion']}" if decision.get("champion") else first_rival
    lead = figures[metric] - figures[f"{metric}_to_beat"]
    points = f"{100 * lead:+z.1f} points of {title} against {rival}"
    if figures["lead_low"] > 0:
        return f"{points}, and at least {100 * figures['lead_low']:+z.1f} allowing for noise"
    return f"Not shown to be better: {points}{', which is within noise' if lead > 0 else ''}"
