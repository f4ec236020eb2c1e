"""A linear head on a frozen backbone: its features, its training and the checkpoint that it ends in."""

import json
import os
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from prmflow import InputError, RewardModel
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training.frozen.features import FeatureStore, FrozenBackbone
from prmflow.training.frozen.fitting import fit_head, robust_threshold
from prmflow.training.frozen.head import Head, StoredScorer, export, load_head
from prmflow.training.frozen.regression import DesignMatrix, fit
from prmflow.training.frozen.training_set import build_examples
from prmflow.training.launch import train_model
from prmflow.training.objective import binary
from prmflow.workspace.folder import Workspace
from prmflow.workspace.garbage import old_features
from support.labelled import labelled_trees, saved
from support.simulated import MISTAKE, planted_error
from support.tiny import tiny_language_model

TREES = labelled_trees(builtin_problems(60))
UNSEEN = [(tree.problem.question, each.path) for tree in TREES[50:] for each in tree.rollouts]
ARCHITECTURES = {"llama": {}, "smollm3": {}, "gpt2": {}, "mistral": {"sliding_window": 8}}


def frozen(backbone, question=None, depths=(0.5, 1), **changes):
    settings = {"mode": "frozen", "precision": "fp32", "loss": "hard", "max_length": 512} | changes
    return TrainParams(backbone=str(backbone), frozen={"question": question, "depths": depths}, **settings)


def saved_backbone(folder, tokenizer, model_type="llama", **changes):
    tiny_language_model(model_type, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def passes(monkeypatch):
    """The steps that the backbone is asked to read."""
    read, features = [], FrozenBackbone.features
    monkeypatch.setattr(FrozenBackbone, "features", lambda self, steps: read.extend(steps) or features(self, steps))
    return read


def fitted(root, params, trees=TREES[:50], **scoring):
    store = FeatureStore(root, params, ScoringConfig(**scoring))
    return store, fit_head(store, build_examples(trees, store, params), params)


def by_the_documented_recipe(folder, question, steps):
    """As docs/reference/stored-formats.md has it, with transformers alone."""
    tokenizer, scoring = AutoTokenizer.from_pretrained(folder), json.loads((folder / "prmflow.json").read_text())
    model, report = AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    opening, before_steps, asked = map(ids, scoring["prompt"].values() if scoring["prompt"] else [""] * 3)
    tokens, scores = [tokenizer.bos_token_id, *opening, *ids(question + "\n"), *before_steps], []
    for step in steps:
        start, tokens = len(tokens), tokens + ids(step.strip() + "\n")
        logits = model(torch.tensor([tokens + asked])).logits[0, :, 0]
        own, after = logits[start : len(tokens)], logits[len(tokens) :].mean()
        read = {"last": own[-1], "mean": own.mean(), "question": after, "both": (own.mean() + after) / 2}
        scores.append((read | {"tokens": own})[scoring["readout"]].sigmoid().prod().item())
    return scores


@pytest.mark.parametrize("readout", ["last", "mean", "question", "both", "tokens"])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_stored_features_the_checkpoint_and_plain_transformers_give_the_same_scores(
    tmp_path, tokenizer, model_type, readout
):
    backbone = saved_backbone(tmp_path / "b", tokenizer, model_type, num_hidden_layers=4, **ARCHITECTURES[model_type])
    params, folder = frozen(backbone, None if readout == "tokens" else "Right?", depths=(0.5, 0.75)), tmp_path / "model"
    store = FeatureStore(tmp_path / "features", params, ScoringConfig())
    export(Head(2, readout, torch.linspace(-0.3, 0.3, 32)[None]), params, folder)
    tokenizer.save_pretrained(folder)
    replace(store.scoring, readout=readout).save(folder)

    solutions = [UNSEEN[0], UNSEEN[-1], UNSEEN[1], ("Nothing?", [])]
    expected = [pytest.approx(by_the_documented_recipe(folder, *each), rel=1e-3) for each in solutions]
    assert [each.scores for each in RewardModel.load(folder).score_many(solutions)] == expected
    assert [each.positive for each in StoredScorer(store, load_head(folder)).probabilities(solutions)] == expected
    assert load_head(folder).layer == 2

    growing = StoredScorer(FeatureStore(tmp_path / "grown", params, ScoringConfig(), True), load_head(folder))
    growing.probabilities([(question, steps[:1]) for question, steps in solutions])
    assert [each.positive for each in growing.probabilities(solutions)] == expected


def test_an_incremental_store_reads_each_token_of_a_growing_solution_once(tmp_path, backbone):
    store, (question, steps) = FeatureStore(tmp_path, frozen(backbone), ScoringConfig(), True), UNSEEN[0]
    scorer = StoredScorer(store, Head(store.layers[0], "tokens", torch.ones(1, 32)))
    for depth in range(1, len(steps) + 1):
        scorer.probabilities([(question, steps[:depth])])
    assert store._backbone._reader.tokens_read == store.encoder.length(question, steps)


@pytest.mark.parametrize("loss", ["chain", "soft", "hard", "visit_weighted", "pairwise", "three_class", "outcome"])
def test_each_loss_learns_a_planted_signal(tmp_path, wide, loss):
    store, result = fitted(tmp_path, frozen(wide, loss=loss))
    probabilities = StoredScorer(store, result.head).probabilities(UNSEEN)
    lowest = {True: [], False: []}
    for (_, steps), each in zip(UNSEEN, probabilities, strict=True):
        lowest[planted_error(steps) < 0].append(min(result.scoring.step_scores(each)))
    pairs = [right > wrong for right in lowest[True] for wrong in lowest[False]]
    assert sum(pairs) > 0.8 * len(pairs)
    assert len(result.head.weights) - len(result.scoring.next_tokens) == (3 if loss == "three_class" else 1)
    assert result.curve[-1] < result.curve[0]


def test_a_new_loss_or_label_reads_nothing_and_a_new_problem_only_itself(tmp_path, backbone, passes):
    fitted(tmp_path, frozen(backbone), TREES[:5])
    assert len(passes) == sum(len({tuple(map(str.strip, each.node)) for each in tree.labels}) for tree in TREES[:5])
    passes.clear()
    flipped = [
        Tree(tree.problem, labels=[replace(each, value=1 - each.value) for each in tree.labels]) for tree in TREES[:5]
    ]
    fitted(tmp_path, frozen(backbone, loss="soft", seed=1), flipped)
    assert passes == []
    fitted(tmp_path, frozen(backbone), TREES[:6])
    assert len(passes) == len(TREES[5].labels)


def test_another_view_or_a_damaged_file_is_read_anew(tmp_path, backbone, passes, capsys):
    _, first = fitted(tmp_path, frozen(backbone), TREES[:3])
    [file] = tmp_path.rglob(f"{TREES[0].problem.id}.safetensors")
    file.write_bytes(file.read_bytes()[:100])
    passes.clear()
    assert fitted(tmp_path, frozen(backbone), TREES[:3])[1].metrics["layer"] == first.metrics["layer"]
    assert len(passes) == len(TREES[0].labels)
    assert capsys.readouterr().err.count(str(file)) == 1
    passes.clear()
    fitted(tmp_path, frozen(backbone, view="math"), TREES[:3], view="math")
    assert passes


def test_a_tree_takes_one_pass_with_its_prefixes_read_once(tmp_path, backbone):
    params = frozen(backbone, "Right?")
    store = FeatureStore(tmp_path, params, ScoringConfig())
    examples, lengths = build_examples(TREES[:1], store, params), []
    store._backbone._body.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].numel())
    )
    store.fill(examples.parts)
    [steps] = examples.parts.values()
    assert lengths == [examples.counts["tokens_per_epoch"]]
    assert lengths[0] < sum(len(each.tokens) for each in steps) / 2


def test_heads_are_those_of_scikit_learn_and_need_no_bias(tmp_path, backbone):
    from sklearn.linear_model import LogisticRegression

    generator = torch.Generator().manual_seed(0)
    features = torch.randn(400, 6, generator=generator) * torch.arange(1, 7) + 3
    features[:, 5] = 50 + features[:, 5] / 1000
    truths = (features[:, 0] - features[:, 1] + torch.randn(400, generator=generator) > 1).float()
    trees = [labelled_path(Problem(f"q{n}", ""), ["a"], [float(truth)], "x") for n, truth in enumerate(truths)]
    examples = build_examples(
        trees, FeatureStore(tmp_path, frozen(backbone, "Right?"), ScoringConfig()), frozen(backbone)
    )
    design = DesignMatrix(features.clone())
    heads, _ = fit(design, examples.terms, torch.ones(400, 1), [0.01, 1], binary, 1)
    standardised = ((features - features.mean(0)) / features.std(0, correction=0))[:, :5]
    for head, penalty in zip(heads[0], [0.01, 1], strict=True):
        theirs = LogisticRegression(C=1 / (400 * penalty), tol=1e-8).fit(standardised, truths)
        logits = features @ design.on_features(head)[0]
        assert logits.tolist() == pytest.approx(theirs.decision_function(standardised), abs=0.03)


def test_a_sources_rate_of_errors_is_weighed_out_so_that_its_style_earns_no_shift(tmp_path, wide):
    """Both sources' steps are alike, and nothing tells right from wrong. Only the question tells the source."""

    def rows(source, word, wrong):
        draws = random.Random(0).sample([*range(10)] * 10, 100)
        # Letters, since questions that differ only in their numbers would share a fold.
        names = map("".join, product("abcdefghij", repeat=2))
        problems = (Problem(f"{name} {word} {word} {word}?", "", {"source": source}) for name in names)
        return [
            labelled_path(each, ["So it is."], [float(draw >= wrong)], "x")
            for draw, each in zip(draws, problems, strict=True)
        ]

    trees = rows("harsh", "marbles", 7) + rows("mild", "stamps", 2)
    store, result = fitted(tmp_path, frozen(wide), trees)
    probabilities = StoredScorer(store, result.head).probabilities(
        (tree.problem.question, ["So it is."]) for tree in trees
    )
    harsh, mild = torch.tensor([each.positive for each in probabilities]).view(2, 100).mean(1).tolist()
    assert (harsh, mild) == (pytest.approx(0.55, abs=0.05), pytest.approx(0.55, abs=0.05))


@pytest.mark.parametrize(("real", "lowest", "highest"), [(30, 0.6, 0.9), (29, 0.05, 0.5), (0, 0.05, 0.5)])
def test_mutants_set_the_threshold_only_where_real_errors_are_few(tmp_path, backbone, real, lowest, highest):
    """Mutants score far under real errors, and their terse right twins a little under."""

    def twins(source, count):
        problems = [Problem(f"{source} {n}?", "") for n in range(2 * count)]
        return [labelled_path(problem, ["So."], [n % 2], source) for n, problem in enumerate(problems)]

    params = frozen(backbone)
    store = FeatureStore(tmp_path, params, ScoringConfig())
    examples = build_examples(twins("trl", real) + twins("mutation", 100), store, params)
    scores = torch.tensor([0.6, 0.9] * real + [0.05, 0.5] * 100)
    assert lowest < robust_threshold(scores, examples.solutions) < highest


@pytest.mark.parametrize(("source", "is_located"), [("adaptive", True), ("rollouts", False)])
def test_a_search_locates_an_error_that_one_rollout_holds(tmp_path, backbone, source, is_located):
    tree, params = Tree(Problem("Why?", ""), labels=[Label(("So.",), 0, 1, source)]), frozen(backbone)
    [solution] = build_examples([tree], FeatureStore(tmp_path, params, ScoringConfig()), params).solutions
    assert solution.is_located == is_located


def test_random_labels_earn_no_cross_validated_auc(tmp_path, wide):
    rng = random.Random(0)
    noise = [labelled_path(tree.problem, tree.rollouts[0].path[:1], [float(rng.random() < 0.5)], "x") for tree in TREES]
    _, result = fitted(tmp_path, frozen(wide), noise)
    assert result.metrics["cross_validated_auc"] < 0.72


@pytest.mark.parametrize("options", [{}, pytest.param({"precision": "auto"}, marks=pytest.mark.gpu)])
def test_two_ranks_train_the_model_of_one_and_it_finds_first_errors(tmp_path, wide, options):
    files, params = [saved(TREES[:50], tmp_path / "trees.jsonl")], frozen(wide, "Right?", **options)
    ranks = 1 if torch.cuda.is_available() else 2
    report = train_model(
        params, files, tmp_path / "model", ScoringConfig(), RuntimeParams(processes=ranks), tmp_path / "state"
    )
    scored = RewardModel.load(tmp_path / "model").score_many(UNSEEN)
    found = [each.first_error == planted_error(steps) for each, (_, steps) in zip(scored, UNSEEN, strict=True)]
    assert sum(found) >= 0.8 * len(found)
    assert report["metrics"]["problems"] == 50

    store, alone = fitted(tmp_path / "features", params)
    expected = StoredScorer(store, alone.head).probabilities(UNSEEN)
    assert [each.scores for each in scored] == [pytest.approx(each.positive, abs=0.03) for each in expected]


def test_labels_that_cannot_be_read_are_counted_and_none_left_is_an_error(tmp_path, backbone):
    labels = [Label(("<think>Hm.",), 1, 0, "x"), Label(("d " * 99,), 0, 0, "x"), Label((MISTAKE,), 0, 0, "x")]
    params = frozen(backbone, max_length=60)
    store, result = fitted(tmp_path, params, [Tree(Problem("Why?", ""), labels=labels)], thinking="hidden")
    counts = build_examples([Tree(Problem("Why?", ""), labels=labels)], store, params).counts
    assert (counts["labels"], counts["labels_hidden"], counts["labels_past_max_length"]) == (1, 1, 1)
    assert result.head.weights.isfinite().all()
    with pytest.raises(InputError, match=r"train\.max_length \(2\)"):
        build_examples(TREES[:1], store, frozen(backbone, max_length=2))


def test_labels_of_one_kind_are_refused_before_any_pass(tmp_path, backbone):
    files = [saved([labelled_path(tree.problem, ["So."], [1], "x") for tree in TREES[:5]], tmp_path / "trees.jsonl")]
    with pytest.raises(InputError, match=r"\b5\b.*\bright\b"):
        train_model(
            frozen(backbone), files, tmp_path / "model", ScoringConfig(), RuntimeParams(processes=1), tmp_path / "state"
        )
    assert not list(tmp_path.rglob("*.safetensors"))


def test_settings_for_fine_tuning_are_named_as_unused():
    assert TrainParams(mode="frozen", epochs=5, lora_rank=2, seed=1).unused == ["train.epochs", "train.lora_rank"]
    assert TrainParams(epochs=5).unused == []


def test_gc_spares_the_features_that_were_used_last(tmp_path, backbone):
    workspace, params = Workspace(tmp_path), frozen(backbone)
    old = FeatureStore(workspace.features, frozen(backbone, depths=[1]), ScoringConfig())._folder
    os.utime(old, (0, 0))
    kept = fitted(workspace.features, params, TREES[:2])[0]._folder
    [garbage] = old_features(workspace, params)
    garbage.free()
    assert list(workspace.features.iterdir()) == [kept]
    assert old_features(workspace, TrainParams())[0].size > 0
