"""Moving the aliases: through the gate, by hand, and back. No version becomes the champion unless it loads."""

import asyncio
import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError, without_credentials
from prmflow.core.files import digest, file_digest
from prmflow.core.fork_server import python_command
from prmflow.core.progress import note
from prmflow.evaluation.gate import Decision, with_latency
from prmflow.model.scores import ScoringConfig, Solution
from prmflow.registry.backbones import SharedFiles, store_uri
from prmflow.registry.card import decisions_on, record_decision
from prmflow.registry.comparison import compare_versions, typical_solutions
from prmflow.registry.connection import CHALLENGER, Registry
from prmflow.registry.history import History
from prmflow.registry.lineage import WEIGHTS_TAG, scoring_of, weights_hash
from prmflow.registry.mlflow_internals import delete_artifacts
from prmflow.registry.registration import PROBE
from prmflow.workspace.folder import Workspace

# Scores that are computed in bf16 shift in the second decimal with the batch.
TOLERANCE = 0.05
# In int8 they shift as little on average, but a single one by up to 0.11: see docs/performance.md.
TOLERANCE_OF_ONE_IN_INT8 = 0.25
TIMEOUT_SECONDS = 3600
MAX_ATTEMPTS = 5
UNSTATED_GUARDS: dict[str, object] = {"slices": [], "gaming": True, "max_fooled": None}
"""The value that each has where a decision's hash leaves it out. A new guard is added here."""
SAME_WEIGHTS = "It is the champion with another aggregation or threshold"


class UnfitError(RunError):
    """A version does not load, or is not the model that was measured."""


def promote(registry: Registry, workspace: Workspace, params: Params, number: str) -> tuple[Decision, bool]:
    """Makes the workspace's model the challenger, and the champion if it passes. Also says whether that is news."""
    version = registry.own_version(number)
    for _ in range(MAX_ATTEMPTS):
        history = History.settled(registry)
        if is_rejected := history.champion != number and _was_rejected(registry, history, version):
            _withdraw(registry, number)
        else:
            registry.client.set_registered_model_alias(registry.name, CHALLENGER, number)
        if (champion := history.champion) == number:
            if not any(each["promoted"] for each in decisions_on(version)):  # A run was killed just after the move.
                record_decision(registry, number, Decision(True, "it holds the alias."), by="gate")
            return Decision(True, "this version was promoted earlier."), False
        if is_rejected:
            reason = "a version with these weights was rolled back, or replaced by hand."
            return Decision(False, f"{reason} Only `prmflow models promote {number}` restores it."), False

        context = {"by": "gate", "champion": champion, "case": _inputs_hash(workspace, params, champion)}
        earlier = next((each for each in decisions_on(version) if each.get("case") == context["case"]), None)
        if earlier and not earlier["promoted"]:  # The same question is never decided twice.
            return Decision(False, earlier["reason"], earlier["figures"], earlier.get("awaits_approval", False)), False
        decision = _judge(registry, workspace, params, version, champion)
        # If another model has become the champion meanwhile, that is the one to beat.
        if not decision.promoted or (History.settled(registry).moves == history.moves and history.move("gate", number)):
            record_decision(registry, number, decision, **context)
            return decision, True
    raise RunError("The champion kept changing during the comparison. Run again.")


def _was_rejected(registry: Registry, history: History, version: ModelVersion) -> bool:
    """A new threshold does not bring back rejected weights. The champion's are rejected only with one scoring."""
    same = [each for each in registry.versions() if each.tags.get(WEIGHTS_TAG) == version.tags[WEIGHTS_TAG]]
    rejected = [each for each in same if str(each.version) in history.rejected]
    if any(str(each.version) == history.champion for each in same):
        return any(scoring_of(version).matches(scoring_of(each)) for each in rejected)
    return bool(rejected)


def _inputs_hash(workspace: Workspace, params: Params, champion: str | None) -> str:
    """All that a decision depends on, besides the challenger. It is stored, and another hash would reopen a refusal."""
    guards = params.registry.guards
    evidence = [workspace.root / guards.labels if guards.labels else workspace.imported("validation")]
    evidence += [workspace.calibration, *([workspace.problems("validation")] if guards.slices else [])]
    unstated = {name for name, value in UNSTATED_GUARDS.items() if getattr(guards, name) == value}
    rules = params.registry.model_dump(exclude={"copy_data": True, "guards": unstated})
    if guards.max_fooled is not None:
        rules["perturbed_problems"] = params.evaluate.perturbed_problems
    return digest(champion, file_digest(workspace.scores("validation"), *evidence), rules)


def _judge(
    registry: Registry, workspace: Workspace, params: Params, version: ModelVersion, rival: str | None
) -> Decision:
    number, settings = str(version.version), params.registry
    champion = registry.own_version(rival) if rival else None
    decision, seen = asyncio.run(compare_versions(registry, workspace, params, version, champion))
    if decision.promoted:
        limit = settings.guards.max_latency_ms
        timed = asyncio.run(typical_solutions(workspace, params)) if limit else []
        try:
            decision = with_latency(decision, check_loading(registry, number, timed), limit)
        except UnfitError as error:
            record_decision(registry, number, Decision(False, str(error), decision.figures), by="gate", champion=rival)
            raise
    elif champion and champion.tags[WEIGHTS_TAG] == version.tags[WEIGHTS_TAG]:
        remedy = f"{SAME_WEIGHTS}: `prmflow models promote {number}` serves it."
        decision = replace(decision, reason=f"{decision.reason} {remedy}")
    if seen:
        were = "1 problem was" if seen == 1 else f"{seen} problems were"
        reason = f"{decision.reason} {were} left out, as a model's training data or near-duplicates of it."
        decision = Decision(decision.promoted, reason, decision.figures | {"problems_trained_on": seen})
    if decision.promoted and settings.approval == "manual":
        reason = f"it passed the gate, and waits for `prmflow models promote {number}`: {decision.reason}"
        return replace(decision, promoted=False, reason=reason, awaits_approval=True)
    return decision


def promote_by_hand(registry: Registry, number: str, reason: str) -> str | None:
    """Overrules the gate, but not the check that the model loads. Returns the champion before."""
    registry.own_version(number)
    if History.settled(registry).champion == number:
        return number
    check_loading(registry, number)
    while (before := (history := History.settled(registry)).champion) != number:
        if history.move("promote", number, reason):
            record_decision(registry, number, Decision(True, _by_hand(reason)), by="hand", champion=before)
            _withdraw(registry, before)
            break
    return before


def roll_back(registry: Registry, reason: str) -> tuple[str, str]:
    """Returns the version that was the champion, and the one that is now."""
    history = History.settled(registry) if registry.versions() else History.read(registry)
    if len(line := history.succession) < 2 or history.champion is None:
        state = f"has had no champion before version {history.champion}" if history.champion else "has no champion"
        raise InputError(f"{registry.name} {state}. `prmflow models promote VERSION` makes any version the champion.")
    restored, dropped = line[-2:]
    check_loading(registry, restored)
    if not history.move("rollback", restored, reason):
        raise RunError("The champion changed meanwhile, so nothing was rolled back. See `prmflow models list`.")
    _withdraw(registry, dropped)
    record_decision(registry, dropped, Decision(False, _by_hand(reason)), by="rollback", champion=dropped)
    restoring = Decision(True, f"version {dropped} was rolled back.")
    record_decision(registry, restored, restoring, by="rollback", champion=dropped)
    return dropped, restored


def _by_hand(reason: str) -> str:
    return f"by hand: {reason}" if reason else "by hand."


def _withdraw(registry: Registry, number: str | None) -> None:
    """Takes the challenger's alias from a version that a person has rejected, or `models promote` would restore it."""
    if number and registry.aliases().get(CHALLENGER) == number:
        registry.client.delete_registered_model_alias(registry.name, CHALLENGER)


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
    solutions = registry.json_of(version, PROBE)["solutions"]
    try:
        result = subprocess.run(
            python_command("-P", str(Path(__file__).with_name("probe.py")), f"models:/{registry.name}/{number}"),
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
    damaged = [stored for name, stored in shared.hashes.items() if file_digest(checkpoint / name) != stored]
    for stored in damaged:
        delete_artifacts(store_uri(shared.model_id), stored)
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
