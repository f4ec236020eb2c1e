"""`serve` and `score` with `--engine vllm`, on the real vLLM that PRMFLOW_TEST_VLLM starts."""

import json
import os

import httpx
import pytest
import torch

from prmflow import RewardModel
from prmflow.core.processes import free_port
from prmflow.model.classifier import with_head
from prmflow.model.scores import Framing, ScoringConfig
from support import services
from support.commands import prmflow
from support.published import PUBLISHED, QUESTION, RESPONSE
from support.small import family, small_workspace, started
from support.tiny import tiny_language_model
from support.waiting import has_ended, wait_for

PROBLEM, CANDIDATES = "What is 2 + 3?", [["2 + 3 = 5.", "The answer is 5."], ["2 + 3 = 6.", "So 6.", "Done."]]


FROZEN = ScoringConfig(readout="both", prompt=Framing("Problem: ", "\nSolution:\n", "\nRight?"), precision="fp32")
BY_TOKEN = ScoringConfig(readout="tokens", precision="fp32", by_sentence=True, has_finished=True)


@pytest.fixture
def workspace(tmp_path, backbone, policy):
    if "PRMFLOW_TEST_VLLM" not in os.environ:
        pytest.skip("PRMFLOW_TEST_VLLM is not set; `make test-operations` sets it")
    command = f"{os.environ['PRMFLOW_TEST_VLLM']} --dtype float32"
    return small_workspace(tmp_path / "w", backbone, policy, runtime__vllm_command=command)


@pytest.mark.parametrize("published", PUBLISHED)
def test_vllm_gives_a_published_models_own_scores(tmp_path, workspace, published):
    folder, expected = published(tmp_path)
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"problem": QUESTION, "response": RESPONSE}))
    printed = prmflow("score", rows, "--model", folder, "--engine", "vllm", cwd=workspace.root).stdout
    assert json.loads(printed)["scores"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "classes", "scoring"),
    [("llama", 1, ScoringConfig()), ("llama", 3, ScoringConfig()), ("smollm3", 1, FROZEN), ("granite", 2, BY_TOKEN)],
)
def test_vllm_gives_the_scores_of_transformers(tmp_path, workspace, tokenizer, model_type, classes, scoring):
    folder = tmp_path / "m"
    sizes = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}  # vLLM has no kernel for smaller heads.
    network = with_head(tiny_language_model(model_type, **sizes).base_model, ["positive", "b", "c"][:classes])
    torch.nn.init.normal_(network.score.weight, std=0.1)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    scoring.save(folder)

    url, options = f"http://127.0.0.1:{(port := free_port())}", ["--model", folder, "--engine", "vllm"]
    with started("serve", *options, "--port", port, cwd=workspace.root, log=tmp_path / "log") as server:
        wait_for(lambda: server.poll() is not None or services.answers(f"{url}/health"), pause=1)
        assert server.poll() is None, (tmp_path / "log").read_text()
        reply = httpx.post(f"{url}/v1/rerank", json={"problem": PROBLEM, "candidates": CANDIDATES}, timeout=60).json()
        processes = family(server)
    expected = RewardModel.load(folder).score_many((PROBLEM, steps) for steps in CANDIDATES)
    for each in reply["ranking"]:
        assert each["scores"] == pytest.approx(expected[each["index"]].scores, abs=1e-4)
        assert each["finished"] == pytest.approx(expected[each["index"]].finished, abs=1e-4)
    assert max(expected[1].scores) - min(expected[1].scores) > 0.01
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": PROBLEM, "steps": CANDIDATES[1]}))
    printed = prmflow("score", tmp_path / "rows.jsonl", *options, cwd=workspace.root).stdout
    assert json.loads(printed)["scores"] == pytest.approx(expected[1].scores, abs=1e-4)
    assert processes
    assert all(map(has_ended, processes))
