"""The check before the `champion` alias moves."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from prmflow.core.errors import RunError, without_credentials
from prmflow.core.files import file_digest, read_json
from prmflow.core.progress import note
from prmflow.registry.backbones import SharedFiles, store_uri
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import WEIGHTS_TAG, weights_hash
from prmflow.registry.mlflow_internals import delete_artifacts
from prmflow.registry.registration import PROBE, scoring_of
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig

# Scores that are computed in bf16 shift in the second decimal with the batch.
TOLERANCE = 0.05
# In int8 they shift as little on average, but a single one by up to 0.11: see docs/performance.md.
TOLERANCE_OF_ONE_IN_INT8 = 0.25
TIMEOUT_SECONDS = 3600


class UnfitError(RunError):
    """A version does not load, or is not the model that was measured."""


def check_loading(registry: Registry, number: str, timed: Sequence[Solution] = ()) -> float | None:
    """The version must load in a new process, and give its recorded scores. Returns its median ms on `timed`."""
    note(f"Loading version {number} in a new process")
    version = registry.own_version(number)

    def unfit(cause: str) -> UnfitError:
        return UnfitError(f"Version {number} cannot become the champion: {cause}")

    with registry.checkpoint(number) as folder:
        if weights_hash(folder) != version.tags[WEIGHTS_TAG]:
            if (shared := registry.shared_files(version)) and _remove_damaged(shared, folder):
                raise unfit("a file of its backbone was damaged. `prmflow run` stores it again.")
            raise unfit(f"its stored weights are damaged. `prmflow reproduce {number}` rebuilds them.")
    with registry.record(version, PROBE) as file:
        solutions = read_json(file)["solutions"]
    try:
        result = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("probe.py"), f"models:/{registry.name}/{number}"],
            input=json.dumps([*((each["problem"], each["steps"]) for each in solutions), *timed]),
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
    scores, seconds = seen["scores"][: len(solutions)], seen["seconds"][len(solutions) :]
    if difference := mismatch(scores, [solution["scores"] for solution in solutions], scoring_of(version)):
        raise unfit(f"{difference}. Check this machine's packages against its own.")
    return 1000 * float(median(seconds)) if seconds else None


def _remove_damaged(shared: SharedFiles, checkpoint: Path) -> bool:
    """Or every later version would rest on such a file too. Returns whether there was one."""
    damaged = [digest for name, digest in shared.hashes.items() if file_digest(checkpoint / name) != digest]
    for digest in damaged:
        delete_artifacts(store_uri(shared.model_id), digest)
    return bool(damaged)


def mismatch(
    seen: Sequence[Sequence[float]], recorded: Sequence[Sequence[float]], scoring: ScoringConfig
) -> str | None:
    """How the solutions' step scores differ, if rounding does not explain it."""
    # `auto` is int8 on some machines, and the scores may have been recorded on another than this.
    largest = TOLERANCE_OF_ONE_IN_INT8 if scoring.precision == "auto" else TOLERANCE
    gaps = []
    for now, then in zip(seen, recorded, strict=True):
        own = [abs(a - b) for a, b in zip(now, then, strict=False)]
        if len(now) != len(then) or not all(gap <= largest for gap in own):
            return f"it gives {_rounded(now)} where {_rounded(then)} was recorded"
        gaps += own
    if gaps and fmean(gaps) > TOLERANCE:
        return f"its scores are on average {fmean(gaps):.2f} from what was recorded"
    return None


def _rounded(scores: Sequence[float]) -> list[float]:
    return [round(score, 3) for score in scores]
