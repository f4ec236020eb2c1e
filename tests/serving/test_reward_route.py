"""`/v1/reward` on OpenRLHF's requests, and `/metrics`."""

import asyncio

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from prmflow import ProcessReward
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from support.reward_models import save_random

PROBLEM, RIGHT = "What is 2 + 3?", "2 + 3 = 5.\nThe answer is 5."
BAR = "\N{FULLWIDTH VERTICAL LINE}"
CHATML = f"<|im_start|>user\n{PROBLEM}<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES = {
    "plain": (PROBLEM, "<|endoftext|>"),
    "chatml": (CHATML, "<|im_end|>\n<|endoftext|>"),
    "llama": (
        f"<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{PROBLEM}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    "gemma": (f"<bos><start_of_turn>user\n{PROBLEM}<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
    "deepseek": (
        f"<{BAR}begin▁of▁sentence{BAR}><{BAR}User{BAR}>{PROBLEM}<{BAR}Assistant{BAR}>",
        f"<{BAR}end▁of▁sentence{BAR}>",
    ),
    "mistral": (f"<s>[INST] {PROBLEM} [/INST]", "</s>"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_random(tmp_path_factory.mktemp("model"), tokenizer, aggregation="last")


@pytest.fixture
def client(folder):
    with TestClient(make_app(Host(asyncio.run(load(ModelChoice(None, folder))), 256), None, 2**21)) as client:
        yield client


def post(client, prompt, response, route="/v1/reward", label="5"):
    return client.post(route, json={"query": [prompt + response], "prompts": [prompt], "labels": [label]})


def test_the_reward_is_the_same_under_every_template(client, folder):
    expected = pytest.approx(ProcessReward(folder)([PROBLEM], [RIGHT]), abs=1e-5)
    for name, (prompt, end) in TEMPLATES.items():
        reply = post(client, prompt, RIGHT + end).json()
        assert reply == {
            "rewards": expected,
            "scores": expected,
            "extra_logs": {"floored": [0]},
        }, name


def test_a_response_cannot_hide_its_errors_behind_a_special_token(client):
    hidden = post(client, CHATML, "So.<|box_start|>\n2 + 3 = 6.\nSo 6.<|im_end|>").json()
    assert hidden["rewards"] == pytest.approx(
        post(client, CHATML, "So.\n2 + 3 = 6.\nSo 6.<|im_end|>").json()["rewards"]
    )


@pytest.mark.parametrize(
    "response", ["<|im_end|>", RIGHT, "So 5.\n" * 2000 + "<|im_end|>", "5 + " * 500 + "<|im_end|>"], ids=range(4)
)
def test_an_empty_unfinished_or_overlong_response_gets_zero(client, response):
    reply = post(client, CHATML, response).json()
    assert (reply["rewards"], reply["extra_logs"]["floored"]) == ([0], [1])


def test_a_response_to_a_plain_prompt_is_cut_off_too_without_an_end_token(client):
    assert post(client, PROBLEM, RIGHT).json()["rewards"] == [0]


def test_the_url_can_mix_in_the_checked_answer(client):
    right, wrong = (
        post(client, CHATML, f"{RIGHT}<|im_end|>", "/v1/reward?answer_weight=0.5", gold).json() for gold in "56"
    )
    assert right["rewards"][0] - wrong["rewards"][0] == pytest.approx(0.5)


@pytest.mark.parametrize("body", [{"query": ["a b"], "prompts": []}, {"query": ["a b"], "prompts": ["c"]}])
def test_a_query_without_its_prompt_is_refused(client, body):
    assert client.post("/v1/reward", json=body).status_code == 422


def test_a_misspelt_or_misplaced_setting_is_refused(client):
    assert post(client, PROBLEM, RIGHT, "/v1/reward?answer-weight=0.5").status_code == 422
    misplaced = client.post("/v1/reward", json={"query": ["a b"], "prompts": ["a"], "answer_weight": 1})
    assert (misplaced.status_code, "?answer_weight=" in misplaced.text) == (422, True)


def test_metrics_count_by_route_and_never_by_a_made_up_path(client, folder):
    post(client, PROBLEM, RIGHT)
    client.post("/v1/score", json={})
    client.get("/made-up")
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert {key[1:]: value for key, value in found.items() if key[0] == "prmflow_requests_total"} == {
        ("/v1/reward", "200"): 1,
        ("/v1/score", "422"): 1,
        ("other", "404"): 1,
    }
    assert found["prmflow_solutions_total",] == found["prmflow_request_seconds_count", "/v1/reward"] == 1
    assert found["prmflow_model_info", folder, ""] == 1
