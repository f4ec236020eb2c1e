"""What a decision is stored under, how it is named, and how far a loaded model may be from its record."""

import re

import pytest

from prmflow.config.params import Params
from prmflow.model.scores import ScoringConfig
from prmflow.registry.card import state_of
from prmflow.registry.promotion import _inputs_hash, mismatch
from prmflow.workspace.folder import Workspace

F1_GUARDS = {"labels": "guard.jsonl", "min_f1": 0.5, "max_f1_drop": None, "max_latency_ms": 50}


@pytest.mark.parametrize(
    ("champion", "registry", "evaluate", "stored"),
    [
        (None, {}, {}, "5eaf477e866c590a"),
        ("1", {}, {}, "3295fb750620fee3"),
        ("1", {"copy_data": True}, {"perturbed_problems": 7}, "3295fb750620fee3"),
        ("1", {"metric": "f1", "margin": -0.02, "approval": "manual"}, {}, "592d28332afa7ad9"),
        ("1", {"guards": {"gaming": False}}, {}, "f173dc64de2ac8e2"),
        ("1", {"guards": {"slices": ["topic"]}}, {}, "90d2c06a66905918"),
        ("1", {"guards": {"max_fooled": 0.5}}, {}, "0b16c9a0aec7e4db"),
        ("1", {"guards": {"max_fooled": 0.5}}, {"perturbed_problems": 7}, "fc63162e79fde100"),
        ("1", {"guards": F1_GUARDS}, {}, "cda9883212047015"),
    ],
)
def test_a_decision_keeps_the_hash_that_registries_hold_it_under(champion, registry, evaluate, stored, tmp_path):
    """Another hash would put a challenger that was refused through the gate again."""
    workspace = Workspace(tmp_path)
    files = {
        "scores": workspace.scores("validation"),
        "labels": workspace.imported("validation"),
        "calibration": workspace.calibration,
        "problems": workspace.problems("validation"),
        "guard": tmp_path / "guard.jsonl",
    }
    for content, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    assert _inputs_hash(workspace, Params(registry=registry, evaluate=evaluate), champion) == stored


def test_each_state_of_a_decision_has_its_own_name_whoever_made_it():
    decisions = [{"promoted": promoted, "by": by} for promoted in (True, False) for by in ("gate", "rollback")]
    decisions.append({"promoted": False, "by": "gate", "awaits_approval": True})
    assert len(set(map(state_of, decisions))) == 5
    assert state_of({"promoted": True}) == state_of({"promoted": True, "by": "hand"}) == state_of(decisions[0])


@pytest.mark.parametrize(
    ("seen", "precision", "numbers"),
    [
        ([0.1484, 0.0094, 0.7635], "auto", None),  # What the demo's model gave in int8, alone and not in a batch.
        ([0.1484, 0.0094, 0.7635], "fp32", r"0\.763.*0\.814"),
        ([0.1484, 0.0094, 0.7635], None, r"0\.763.*0\.814"),
        ([0.1484, 0.0094, 0.78], None, None),
        ([0.1484, 0.0094, 0.5], "auto", r"0\.5\b.*0\.814"),
        ([0.25, 0.11, 0.91], "auto", r"0\.10\b"),
        ([0.1484, 0.0094], "auto", r"0\.009].*0\.814"),
        ([0.1484, 0.0094, float("nan")], "auto", r"nan.*0\.814"),
    ],
)
def test_a_loaded_model_may_differ_from_its_record_only_by_its_rounding(seen, precision, numbers):
    found = mismatch([seen], [[0.1484, 0.0092, 0.8139]], ScoringConfig(precision=precision))
    assert re.search(numbers, found) if numbers else found is None
