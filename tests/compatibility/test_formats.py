"""Files of each released format still open. The fixtures are frozen: a new format gets new ones beside them."""

import json
import shutil
from dataclasses import replace

import pytest

from prmflow import InputError
from prmflow.cli.versions import print_versions
from prmflow.config.document import RETIRED, read_document, validate
from prmflow.config.hub import ModelSource, pinned
from prmflow.core.problem import Problem, read_problems
from prmflow.core.tree import ROOT, Label, Rollout, read_trees
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import AnswerFigures, Estimate, StepFigures, flatten, read_votes
from prmflow.evaluation.robustness import read_robustness
from prmflow.evaluation.samples import Sample, read_samples
from prmflow.model.encoder import Encoder
from prmflow.model.scores import Framing, ScoringConfig, Surprise
from prmflow.registry.connection import open_registry
from prmflow.registry.history import History
from prmflow.sampling.journal import Journal
from prmflow.sampling.sampler import policy_identity
from prmflow.workspace.folder import Workspace
from support import TESTS

FOLDER = TESTS / "fixtures/format-1"
PROBLEM = Problem("What is 2 + 3?", "5", {"level": 1})
POLICY = "HuggingFaceTB/SmolLM2-360M-Instruct@main#b80e4dcbae7c"
FIRST = ("2 + 3 = 5.\n",)


def test_params_keep_their_values_and_their_policy_identity():
    document = read_document(FOLDER / "params.yaml")
    params = validate(document)
    assert dict(flatten(params.model_dump(exclude_unset=True))) == {
        key: value for key, value in flatten(document) if key not in RETIRED
    }
    assert policy_identity(params.policy, params.domain) == POLICY


def test_a_problem_keeps_its_id_and_its_split():
    assert read_problems(FOLDER / "problems.jsonl") == [PROBLEM]
    assert (PROBLEM.id, PROBLEM.place("split")) == ("f81d84b7e988318e", pytest.approx(0.7313, abs=1e-4))


def test_trees():
    [tree] = read_trees(FOLDER / "trees.jsonl")
    assert tree.problem == PROBLEM
    assert tree.rollouts == [
        Rollout(ROOT, (*FIRST, "The answer is 5."), "finished", 14, POLICY, 0, "5", True),
        Rollout(FIRST, ("Then",), "cut", 1, POLICY, 0),
    ]
    assert tree.labels == [Label(FIRST, 1.0, 1, "rollouts"), Label(("Hm.",), 1.0, 0, "prm800k", neutral=True)]


def test_sample_journals():
    store = Journal(FOLDER / "samples", POLICY)
    assert store.get(PROBLEM, (FIRST, 0, False)) == Rollout(FIRST, ("Then",), "cut", 1, POLICY, 0)


def test_scores_tuning_and_card():
    assert read_samples(FOLDER / "scores.jsonl")[0].samples == [Sample(0, True, 14, [0.75, 0.5])]
    assert Calibration.load(FOLDER / "tuning.json") == Calibration(
        ScoringConfig("full", "min", 0.25), "best_of_n", [PROBLEM.id]
    )
    assert ScoringConfig.load(FOLDER) == ScoringConfig("full", "min", 0.25)


def test_metrics():
    vote = AnswerFigures.read(FOLDER / "evaluate.json")["test"].methods["weighted_vote"]
    assert (vote.accuracy, vote.gain.percent("+"), vote.tokens) == (
        Estimate(0.625, 0.5, 0.75),
        "+12.5 [+6.2, +18.8]",
        400,
    )
    assert StepFigures.read(FOLDER / "steps.json")["test"].f1.percent() == "60.0 [25.0, 87.5]"


def test_a_search_beside_the_weighted_vote_and_the_votes_of_its_plot():
    folder = FOLDER.with_name("metrics-3")
    search = AnswerFigures.read(folder / "search.json")["validation"].methods["best_of_n_search"]
    assert (search.over_weighted_vote, search.votes) == (Estimate(0.008, -0.023, 0.047), 8)
    assert read_votes(folder / "search-plot.json", "validation")["weighted_vote"][394.271].value == 0.302


def test_figures_on_perturbed_solutions():
    figures = read_robustness(FOLDER.with_name("robustness-1") / "robustness.json")["validation"]
    assert (figures.worst, figures.methods["courtesy"].rise.percent("+")) == ("courtesy", "+90.0 [+75.0, +100.0]")


def test_a_registered_version_with_its_history(tmp_path, monkeypatch, capsys):
    workspace = Workspace(tmp_path)
    (tmp_path / "dvc.yaml").touch()
    shutil.copy(FOLDER / "params.yaml", workspace.params_file)
    monkeypatch.chdir(tmp_path)
    with open_registry(workspace, "prm") as registry:
        client, history = registry.client, json.loads((FOLDER / "history.json").read_text())
        run_id = client.create_run(registry.experiment(), tags=history["tags"]).info.run_id
        for name, value in history["params"].items():
            client.log_param(run_id, name, value)
        client.create_registered_model("prm", tags={"prmflow.history": run_id})
        for _ in range(2):
            client.create_model_version(
                "prm", str(tmp_path), tags=json.loads((FOLDER / "version-tags.json").read_text())
            )
        history = History.settled(registry)
        assert (history.succession, history.rejected, registry.aliases()) == (["1"], {"2"}, {"champion": "1"})

    print_versions(as_json=True)
    listed = json.loads(capsys.readouterr().out)[0]
    assert (listed["version"], listed["promoted"], listed["reason"]) == (1, False, "too few problems.")


def test_pins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / "models.lock", tmp_path)
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/config.json").write_text("{}")
    assert pinned(ModelSource("policy", "main", "policy.model")).revision == "main"
    assert (tmp_path / "models.lock").read_bytes() == (FOLDER / "models.lock").read_bytes()


def test_a_models_input_is_laid_out_as_when_it_was_trained(tokenizer):
    [encoded] = Encoder(tokenizer, ScoringConfig()).encode(" Why? ", ["One.\n\n", "Two."])
    assert [tokenizer.decode(encoded.tokens[: end + 1]) for end in encoded.ends.values()] == [
        "<s>Why?\nOne.\n",
        "<s>Why?\nOne.\nTwo.\n",
    ]


def test_the_card_and_tuning_of_a_head_on_a_frozen_backbone(tmp_path):
    folder, prompt = FOLDER.with_name("format-2"), Framing("Problem: ", "\nSolution:\n", "\nRight?")
    scoring = ScoringConfig("full", "min", 0.25, readout="both", prompt=prompt, precision="auto")
    assert (ScoringConfig.load(folder), Calibration.load(folder / "tuning.json")) == (
        scoring,
        Calibration(scoring, "best_of_n", []),
    )
    for own in (scoring, ScoringConfig.load(FOLDER)):
        own.save(tmp_path)
        assert ScoringConfig.load(tmp_path) == own


def test_a_model_that_saved_its_splitter_and_one_that_did_not():
    folder = FOLDER.with_name("format-3")
    scoring = ScoringConfig("full", "min", 0.25, steps="pattern", step_pattern="(?m)^Step")
    assert ScoringConfig.load(folder) == Calibration.load(folder / "tuning.json").scoring == scoring
    assert scoring.splitter("Step 1\na\nStep 2") == ("Step 1\na\n", "Step 2")
    assert ScoringConfig.load(FOLDER).splitter("a\nb") == ("a\n", "b")


def test_a_model_with_the_output_finished_and_its_scores():
    folder = FOLDER.with_name("format-4")
    scoring = ScoringConfig(
        "full", "min", 0.25, readout="tokens", steps="sentence", by_sentence=True, has_finished=True
    )
    assert ScoringConfig.load(folder) == Calibration.load(folder / "tuning.json").scoring == scoring
    [problem] = read_samples(FOLDER.with_name("scores-3") / "scores.jsonl")
    assert problem.samples == [Sample(0, True, 14, [0.75, 0.5], finished=0.5), Sample(None, False, 3, [])]
    assert problem.scores(scoring).tolist() == [0.375, 0] == [each.score(scoring) for each in problem.samples]


def test_a_model_that_reads_surprise():
    folder, before = FOLDER.with_name("format-5"), ScoringConfig.load(FOLDER.with_name("format-4"))
    scoring = replace(before, surprise=Surprise((32, 33), -0.75))
    assert ScoringConfig.load(folder) == Calibration.load(folder / "tuning.json").scoring == scoring


def test_a_later_format_is_refused(tmp_path):
    path = shutil.copy(FOLDER / "trees.jsonl", tmp_path / "trees.jsonl")
    path.write_text(json.dumps({"kind": "trees", "format": 2}) + "\n" + path.read_text().partition("\n")[2])
    with pytest.raises(InputError, match="format 2"):
        list(read_trees(path))


def test_format_6_adds_a_spare_output_and_7_the_domain(tmp_path):
    before, scoring = (ScoringConfig.load(folder := FOLDER.with_name(f"format-{each}")) for each in (6, 7))
    assert (before.has_spare, before.domain, scoring) == (True, None, replace(before, domain="code"))
    assert scoring.matches(before), "or the same weights would be registered again"
    scoring.save(tmp_path)
    assert json.loads((tmp_path / "prmflow.json").read_text()) == json.loads((folder / "prmflow.json").read_text())
