"""A head on a backbone's last layer also reads how unexpected each digit and operator is."""

import random

import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification

from prmflow import RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.model.checkpoint import load_folder
from prmflow.model.local import IncrementalScorer
from prmflow.model.network import arithmetic_tokens
from prmflow.model.scores import ScoringConfig
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import StoredScorer, export, load_head
from prmflow.training.frozen.training_set import build_examples
from support.tiny import tiny_language_model

SOLUTIONS = [("What is 2 + 3?", ["2 + 3 = 5. 5 x 1 = 6.", "So 6."]), ("And 7?", ["7"]), ("Nothing?", [])]


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def frozen(backbone, depth=1):
    return TrainParams(
        backbone=str(backbone), mode="frozen", precision="fp32", loss="chain", frozen={"depths": [depth]}
    )


def fitted(root, params, trees):
    store = FeatureStore(root, params, ScoringConfig(by_sentence=True, has_finished=True))
    return store, build_examples(trees, store, params)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("language_model")
    tiny_language_model(initializer_range=0.5).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trees(language_model, tokenizer):
    """A step is right if it ends in the sign that the language model finds likeliest, and wrong for the least."""
    model, rng, found = AutoModelForCausalLM.from_pretrained(language_model), random.Random(0), []
    signs = torch.tensor(arithmetic_tokens(tokenizer))
    for _ in range(120):
        question, start = ("".join(rng.choices("abcdefghij", k=6)) for _ in range(2))
        before = [tokenizer.bos_token_id, *ids(tokenizer, question + "\n"), *ids(tokenizer, start)]
        order = signs[model(torch.tensor([before])).logits[0, -1, signs].argsort()]
        for label, sign in enumerate((order[0], order[-1])):
            found.append(labelled_path(Problem(question, ""), [start + tokenizer.decode(sign)], [label], "x"))
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory, language_model, tokenizer, trees):
    root, params = tmp_path_factory.mktemp("trained"), frozen(language_model)
    store, examples = fitted(root, params, trees[:160])
    result = fit_head(store, examples, params)
    export(result.head, params, root / "model")
    tokenizer.save_pretrained(root / "model")
    result.scoring.save(root / "model")
    return root / "model"


def auc(scorer, trees):
    found = scorer.probabilities((tree.problem.question, tree.labels[0].node) for tree in trees)
    return roc_auc_score([tree.labels[0].value for tree in trees], [each.positive[0] for each in found])


def test_the_head_learns_what_only_the_next_token_shows(trained, trees):
    assert ScoringConfig.load(trained).surprise.weight < 0
    assert auc(load_folder(trained), trees[160:]) > 0.9


def test_an_earlier_layer_has_no_surprise_and_cannot_learn_it(tmp_path, language_model, trees):
    params = frozen(language_model, depth=0.5)
    store, examples = fitted(tmp_path, params, trees[:160])
    result = fit_head(store, examples, params)
    assert result.scoring.surprise is None
    assert result.metrics["cross_validated_auc"] < 0.75


def test_every_scorer_gives_the_scores_that_follow_from_the_language_model(
    tmp_path, trained, language_model, tokenizer
):
    scoring, original = ScoringConfig.load(trained), AutoModelForCausalLM.from_pretrained(language_model)
    classifier, tokens = AutoModelForTokenClassification.from_pretrained(trained), list(scoring.surprise.tokens)

    def chance(before, line):
        whole, product = torch.tensor([before + line]), 1.0
        own, following = classifier(whole).logits[0, :, 0], original(whole).logits[0][:, tokens].log_softmax(1)
        for at, token in enumerate(line, len(before)):
            surprise = -following[at - 1, tokens.index(token)] if token in tokens and at > len(before) else 0
            product *= (own[at] + scoring.surprise.weight * surprise).sigmoid().item()
        return product

    question, first, second, third = (
        ids(tokenizer, text + "\n") for text in ("What is 2 + 3?", "2 + 3 = 5.", "5 x 1 = 6.", "So 6.")
    )
    start = [tokenizer.bos_token_id, *question]
    expected = [chance(start, first) * chance(start + first, second), chance(start + first + second, third)]
    network = load_folder(trained)
    stored = StoredScorer(FeatureStore(tmp_path, frozen(language_model), scoring), load_head(trained))
    for scorer in (network, IncrementalScorer(network), stored):
        found = scorer.probabilities(SOLUTIONS)
        assert found[0].positive == pytest.approx(expected, rel=2e-3, abs=0)
        assert [len(each.positive) for each in found] == [2, 1, 0]
    assert RewardModel.load(trained).score(*SOLUTIONS[0]).scores == pytest.approx(expected, rel=2e-3, abs=0)


def test_a_copy_as_the_backbone_gives_the_head_that_its_language_model_does(tmp_path, trained, trees):
    """A copy has lost the language model's head, but for the rows that it was exported with."""
    params, cold = frozen(trained), load_head(trained)
    head = fit_head(*fitted(tmp_path, params, trees[:160]), params).head
    assert (head.layer, head.surprise) == (cold.layer, cold.surprise)
    assert torch.equal(head.weights, cold.weights)


def test_a_backbone_saved_without_its_own_head_has_none(tmp_path, language_model, tokenizer, trees):
    AutoModel.from_pretrained(language_model).save_pretrained(tmp_path / "body")
    tokenizer.save_pretrained(tmp_path / "body")
    params = frozen(tmp_path / "body")
    assert fit_head(*fitted(tmp_path, params, trees[:20]), params).scoring.surprise is None


def test_the_tokens_are_single_digits_and_operators(tokenizer):
    texts = {tokenizer.decode([token]) for token in arithmetic_tokens(tokenizer)}
    assert {text.strip() for text in texts} == set("0123456789+-*/x")
    assert {"+", " +"} <= texts
