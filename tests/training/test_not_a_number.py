"""A model that gives NaN, on each way to a score, and a training that would make one."""

import asyncio
import json
import re
from functools import partial

import httpx
import pytest
import torch

from prmflow import InputError, RewardModel
from prmflow.config.hub import ModelSource
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params, RuntimeParams
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.held_out import score_trees
from prmflow.hardware.layout import Placement
from prmflow.model.encoder import Encoder
from prmflow.model.local import load_incremental, open_replicas
from prmflow.model.scores import ScoringConfig
from prmflow.model.servers.vllm_backend import VllmBackend
from prmflow.registry.choice import ModelChoice
from prmflow.serving.host import Host
from prmflow.serving.routes import make_app
from prmflow.serving.server import load
from prmflow.training.backbone import export
from prmflow.training.fine_tuning import Divergence
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.head import Head, StoredScorer
from prmflow.training.launch import train_model
from prmflow.workspace.models import folder_scorer
from support.commands import in_process
from support.labelled import labelled_trees, saved
from support.scorers import holding
from support.tiny import tiny_classifier

PROBLEM, STEPS, POISON = "What is 2 + 3?", ["2 + 3 = 5.", "The answer is 5."], "~"
GIVES_NAN = partial(pytest.raises, InputError, match="NaN")


def saved_model(folder, tokenizer, network):
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ScoringConfig().save(folder)
    return folder


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory, tokenizer):
    """One weight of its body is NaN."""
    network = tiny_classifier()
    network.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    return saved_model(tmp_path_factory.mktemp("spoilt"), tokenizer, network)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory, tokenizer):
    """It gives NaN only after one token."""
    network = tiny_classifier()
    network.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids(POISON)] = torch.nan
    return saved_model(tmp_path_factory.mktemp("poisoned"), tokenizer, network)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_library_names_the_model_in_any_precision(spoilt, precision):
    try:
        model = RewardModel.load(spoilt, precision=precision)
    except InputError as error:
        pytest.skip(str(error))
    with GIVES_NAN() as caught:
        model.score(PROBLEM, STEPS)
    assert str(spoilt) in str(caught.value)


def test_the_score_command_refuses(spoilt, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": PROBLEM, "steps": STEPS}))
    with GIVES_NAN():
        in_process("score", "rows.jsonl", "--model", spoilt, cwd=tmp_path)


def test_evaluation_refuses(spoilt):
    tree = Tree(builtin_problems(1)[0], [Rollout(ROOT, tuple(STEPS), "finished", 9, "", 0, "5", True)])

    async def run():
        async with folder_scorer(spoilt, Params()) as scorer:
            await score_trees([tree], 1, MathDomain(), scorer, "evaluate")

    with GIVES_NAN():
        asyncio.run(run())


def test_the_scorer_of_searches_and_annotators_refuses(spoilt):
    async def run():
        source = ModelSource(str(spoilt), "main", "the model")
        async with open_replicas(partial(load_incremental, source), Placement([None], is_this_process=True)) as scorer:
            await scorer.score(PROBLEM, STEPS)

    with GIVES_NAN():
        asyncio.run(run())


@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_a_head_on_stored_features_refuses(tmp_path, backbone, weight):
    store = FeatureStore(tmp_path, TrainParams(mode="frozen", backbone=backbone, precision="fp32"), ScoringConfig())
    weights = torch.zeros(1, 32).index_fill_(1, torch.tensor([0]), weight)
    with GIVES_NAN():
        StoredScorer(store, Head(store.layers[0], "last", weights)).probabilities([(PROBLEM, STEPS)])


@pytest.mark.parametrize("logit", [None, float("nan")])
def test_scores_from_vllm_are_refused(tokenizer, logit):
    class Pooling:
        async def post(self, route, body):
            return {"data": [{"data": [[logit]] * len(body["input"])}]}

    backend = VllmBackend("served", Pooling(), ScoringConfig(), Encoder(tokenizer, ScoringConfig()), None)
    with GIVES_NAN():
        asyncio.run(backend.probabilities([(PROBLEM, STEPS)]))


def test_it_is_never_served(spoilt):
    with GIVES_NAN():
        asyncio.run(load(ModelChoice(None, str(spoilt))))


def served(folder, conversation):
    async def run():
        host = Host(await load(ModelChoice(None, str(folder))), max_tokens=64)
        transport = httpx.ASGITransport(make_app(host, None, 10_000))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await conversation(host, client)

    return asyncio.run(run())


def test_a_served_model_that_turns_to_nan_is_unhealthy_until_it_scores_again(poisoned):
    async def conversation(host, client):
        bias, statuses = host.model.batcher.queues[0].backend.model.module.score.bias, []
        for value in (torch.nan, 0):
            with torch.inference_mode():
                bias.fill_(value)
            statuses.append((await client.post("/v1/score", json={"problem": PROBLEM, "steps": STEPS})).status_code)
            statuses.append((await client.get("/health")).status_code)
        return statuses

    assert served(poisoned, conversation) == [500, 503, 200, 200]


def test_a_candidate_that_gives_nan_is_named_and_fails_no_other_request_of_its_batch(poisoned):
    async def conversation(host, client):
        async with holding(host, until_waiting=2):
            replies = asyncio.gather(
                client.post("/v1/rerank", json={"problem": PROBLEM, "candidates": [STEPS, STEPS[:1], [POISON]]}),
                client.post("/v1/score", json={"problem": PROBLEM, "steps": STEPS}),
            )
        bad, good = await replies
        return bad, good, await client.get("/health")

    bad, good, health = served(poisoned, conversation)
    assert (bad.status_code, good.status_code, health.status_code) == (500, 200, 200)
    assert bad.json()["detail"].startswith("candidates[2]: ")
    assert str(poisoned) not in bad.text
    assert good.json()["scores"] == pytest.approx(RewardModel.load(poisoned).score(PROBLEM, STEPS).scores, abs=1e-5)


def test_a_loss_that_climbs_and_stays_finite_ends_the_training_with_no_model(tmp_path, backbone):
    files = [saved(labelled_trees(builtin_problems(20)), tmp_path / "trees.jsonl")]
    params = TrainParams(backbone=backbone, precision="fp32", learning_rate=1e3, head_learning_rate=1e3)
    with pytest.raises(InputError, match=r"0\.69.*train\.learning_rate.*train\.head_learning_rate"):
        train_model(params, files, tmp_path / "model", ScoringConfig(), RuntimeParams(processes=1), tmp_path / "state")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("step", "loss", "advice"),
    [(9, 3e31, "the rates"), (9, float("nan"), "the rates"), (1, float("nan"), "train.backbone")],
)
def test_the_advice_fits_the_step(step, loss, advice):
    with pytest.raises(InputError, match=advice):
        Divergence(2, "the rates").check_step(step, loss)


def test_a_hard_batch_passes_and_an_epoch_worse_than_guessing_is_a_warning(capsys):
    divergence = Divergence(2, "the rates")
    divergence.check_step(9, 20.0)
    divergence.warn_of_last_epoch(0.72)
    assert capsys.readouterr().err == ""
    divergence.warn_of_last_epoch(4.0)
    assert re.match(r"warning: .*4\.00.*0\.69.*the rates", capsys.readouterr().err)


def test_weights_that_the_last_step_spoilt_are_not_saved(tmp_path):
    network = tiny_classifier()
    network.score.weight.data[0, 0] = torch.inf
    with pytest.raises(InputError, match=r"score\.weight"):
        export(network, network.state_dict(), TrainParams(), tmp_path / "model")
    assert not (tmp_path / "model").exists()
