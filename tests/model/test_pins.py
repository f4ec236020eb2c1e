import shutil

import pytest
from huggingface_hub import constants

from prmflow import InputError
from prmflow.config.hub import LOCK, ModelSource, pinned, start_lock


@pytest.fixture(autouse=True)
def in_a_workspace(tmp_path):
    start_lock(tmp_path)


def test_a_branch_keeps_the_commit_that_it_had_at_first(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    first, second, cache = "a" * 40, "b" * 40, tmp_path / "hub/models--team--policy"

    def publish(commit):
        for path, text in ((cache / "snapshots" / commit / "config.json", "{}"), (cache / "refs/main", commit)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return pinned(ModelSource("team/policy", "main", "policy.model", tmp_path)).revision

    assert (publish(first), publish(second)) == (first, first)
    (tmp_path / LOCK).unlink()
    assert publish(second) == second
    assert not (tmp_path / LOCK).exists()


def test_a_folder_that_holds_another_model_is_refused_until_it_gets_a_new_revision(backbone, tmp_path):
    weights = shutil.copytree(backbone, tmp_path / "teacher") / "model.safetensors"
    source = ModelSource("teacher", "main", "annotate.teacher.model", tmp_path)
    pinned(source)
    (tmp_path / "teacher/README.md").write_text("Notes change no model.")
    assert pinned(source) == source
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(InputError, match=r"annotate\.teacher\.revision"):
        pinned(source)
    assert pinned(ModelSource("teacher", "second", "annotate.teacher.model", tmp_path)).revision == "second"
