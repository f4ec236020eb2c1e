"""A model that does not load: a file that was cut short, or a name that the Hub does not have."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from transformers import AutoConfig

from prmflow import InputError, RewardModel
from prmflow.config.hub import ModelSource, pinned, start_lock
from prmflow.hardware.shape import ModelShape
from prmflow.model.scores import ScoringConfig
from support.tiny import tiny_classifier

MISSPELT = ModelSource("team/polciy", "main", "policy.model")


def cut(file, share=0.5):
    file.write_bytes(file.read_bytes()[: round(share * file.stat().st_size)])
    return file


def saved_model(folder, tokenizer, **options):
    tiny_classifier().save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    ScoringConfig().save(folder)
    return folder


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "prmflow.json"]
)
def test_a_cut_file_is_named(tmp_path, tokenizer, name, share):
    file = cut(saved_model(tmp_path, tokenizer) / name, share)
    with pytest.raises(InputError, match=f"^{file} "):
        RewardModel.load(tmp_path)


@pytest.mark.parametrize("pattern", ["model-00002-*", "*.index.json"])
def test_of_a_model_in_shards_the_cut_file_is_named(tmp_path, tokenizer, pattern):
    [file] = saved_model(tmp_path, tokenizer, max_shard_size="60KB").glob(pattern)
    with pytest.raises(InputError, match=f"^{cut(file)} "):
        RewardModel.load(tmp_path)


def test_a_cut_file_in_the_hubs_cache_is_named_with_the_command_that_fetches_it(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "a" * 40
    file = cut(saved_model(tmp_path / "models--team--prm/snapshots" / commit, tokenizer) / "model.safetensors")
    with pytest.raises(InputError, match=f"^{file} .*`hf download team/prm model.safetensors --revision a"):
        RewardModel.load("team/prm", revision=commit)


def test_a_workspaces_missing_model_is_not_replaced_by_one_of_that_name_on_the_hub(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    saved_model(tmp_path / "models--outputs--model/snapshots" / (commit := "a" * 40), tokenizer)
    with pytest.raises(InputError, match="outputs/model"):
        RewardModel.load("outputs/model", revision=commit)


def test_a_pinned_folder_with_a_cut_file_is_not_taken_for_another_model(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_lock(tmp_path)
    shutil.copytree(backbone, "teacher")
    pinned(source := ModelSource("teacher", "main", "annotate.teacher.model", tmp_path))
    cut(tmp_path / "teacher/model.safetensors")
    with pytest.raises(InputError, match=r"teacher/model\.safetensors"):
        pinned(source)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It gives every request the `status` and the error `code` that it is told to."""

    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(server.status)
            self.send_header("X-Error-Code", server.code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("use", [ModelSource.check, ModelShape.of_source, lambda source: source.load(AutoConfig)])
@pytest.mark.parametrize(
    ("status", "code", "fact"),
    [
        (401, "RepoNotFound", "401"),
        (403, "", "403"),  # As mirrors answer.
        (404, "", "404"),
        (404, "RevisionNotFound", "revision"),
        (403, "GatedRepo", "gated"),
    ],
)
def test_a_hub_that_answers_is_not_blamed_on_the_network(hub, use, status, code, fact):
    hub.status, hub.code = status, code
    with pytest.raises(InputError, match=rf"'team/polciy'.*policy\.model.*{fact}") as caught:
        use(MISSPELT)
    assert "connect" not in str(caught.value)


def test_a_mirrors_bare_404_for_one_file_of_a_model_that_is_there_means_that_it_has_none(hub, tmp_path):
    hub.status, hub.code, commit = 404, "", "a" * 40
    (snapshot := tmp_path / "models--team--policy/snapshots" / commit).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert ModelSource("team/policy", commit, "policy.model").file("prmflow.json") is None
    with pytest.raises(InputError):
        MISSPELT.file("prmflow.json")


def test_offline_mode_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        MISSPELT.check()
