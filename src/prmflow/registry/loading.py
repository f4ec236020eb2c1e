"""The check before the `champion` alias moves."""

import json
import os
import subprocess
import sys
from pathlib import Path

from prmflow.errors import RunError, without_credentials
from prmflow.files import read_json
from prmflow.progress import note
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import WEIGHTS_TAG, weights_hash
from prmflow.registry.records import PROBE

# Scores that are computed in bf16 shift in the second decimal with the batch.
TOLERANCE = 0.05
TIMEOUT_SECONDS = 3600


class UnfitError(RunError):
    """A version does not load, or is not the model that was measured."""


def check_loading(registry: Registry, number: str) -> float | None:
    """The version must load in a new process, and give its recorded scores. Returns its latency, in milliseconds."""
    note(f"Loading version {number} in a new process")
    version = registry.own_version(number)

    def unfit(cause: str) -> UnfitError:
        return UnfitError(f"Version {number} cannot become the champion: {cause}")

    with registry.checkpoint(number) as folder:
        if weights_hash(folder) != version.tags[WEIGHTS_TAG]:
            raise unfit(f"its stored weights are damaged. `prmflow reproduce {number}` rebuilds them.")
    with registry.record(version, PROBE) as file:
        solutions = read_json(file)["solutions"]
    try:
        result = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py"), f"models:/{registry.name}/{number}"],
            input=json.dumps(solutions),
            env=os.environ | {"MLFLOW_TRACKING_URI": registry.client.tracking_uri},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise unfit(f"it did not load within {TIMEOUT_SECONDS} seconds. Check the artifact store.") from None
    if result.returncode:
        cause = without_credentials(result.stderr.strip().rpartition("\n")[2])
        raise unfit(f"it does not load here ({cause}). Check this machine's packages and memory.")
    seen = json.loads(result.stdout.splitlines()[-1])
    for solution, scores in zip(solutions, seen["scores"], strict=True):
        recorded = solution["scores"]
        if len(scores) != len(recorded) or not all(
            abs(a - b) <= TOLERANCE for a, b in zip(scores, recorded, strict=True)
        ):
            raise unfit(
                f"it gives {scores} where {recorded} was recorded. Check this machine's packages against its own."
            )
    latency: float | None = seen["latency_ms"]
    return latency
