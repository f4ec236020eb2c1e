import json
import sys

import pytest

from prmflow.hardware.gpus import Gpus
from prmflow.training import launch
from support import TESTS
from support.tiny import tiny_language_model

RANK_PROGRAM = str(TESTS / "support/memory_rank.py")
SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_hidden_layers": 8}


def test_the_formulas_are_near_the_peaks_measured_on_two_ranks(tmp_path, monkeypatch):
    # In fp16, so that loading makes a copy, which the profiler counts, and does not map the file.
    tiny_language_model(**SIZES).half().save_pretrained(tmp_path / "backbone")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The profiler sees only its own thread.
    monkeypatch.setattr(launch, "present_gpus", Gpus)
    command = [sys.executable, RANK_PROGRAM, str(tmp_path / "backbone"), str(tmp_path / "peaks.json")]
    assert launch.run_ranks(command, 2) == 0
    peaks = json.loads((tmp_path / "peaks.json").read_text())
    ratios = {name: round(measured / predicted, 2) for name, (measured, predicted) in peaks.items()}
    print(ratios)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.3)
