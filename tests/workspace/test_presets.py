"""Each preset, scaled down, through plain DVC: tiny models, and a simulated policy behind a server."""

import json
import random
import re
import subprocess

import mlflow
import pytest

from prmflow import RewardModel
from prmflow.config.document import assign, list_presets, read_document, write_document
from prmflow.core.files import read_json
from prmflow.core.tree import read_trees
from prmflow.data.builtin import builtin_problems
from prmflow.evaluation.figures import FIGURES_FORMAT, AnswerFigures, StepFigures
from prmflow.evaluation.tables import search_findings
from prmflow.model.scores import SCORING_FORMAT
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace
from support.coding import CodingStandIn, humaneval_rows, mbpp_rows
from support.commands import dvc, in_process, prmflow, set_options
from support.first_run import stages_run
from support.server import serving
from support.simulated import MISTAKE, continue_solution, planted_error
from support.tiny import tiny_classifier, tiny_language_model

pytestmark = pytest.mark.presets

PROBLEMS = builtin_problems(60)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def solutions(problems, count):
    rng = random.Random(0)
    for problem in problems:
        for _ in range(count):
            yield problem, continue_solution(problem.extra["steps"][:-1], problem.answer, [], rng)


def rated_steps():
    """As in the flattened PRM800K."""
    for problem, steps in solutions(PROBLEMS, 4):
        for place, step in enumerate(steps):
            rating = -1 if MISTAKE in "".join(steps[: place + 1]) else 0 if step == steps[-1] else 1
            yield {"instruction": problem.question, "responses": steps[:place], "next_response": step, "rating": rating}


@pytest.fixture
def server(backbone):
    with serving(backbone) as running:
        yield running


@pytest.fixture
def scaled_down(tmp_path, backbone, server):
    def make(preset, files=None, **changes):
        rows = [{"question": each.question, "answer": each.answer, "steps": each.extra["steps"]} for each in PROBLEMS]
        for name, own in {"problems.jsonl": rows, **(files or {})}.items():
            write_rows(tmp_path / "data" / name, own)
        create_workspace(tmp_path / "w", preset, [tmp_path / "data"])
        workspace = Workspace(tmp_path / "w")
        settings = {
            "policy.model": backbone,
            "runtime.urls": [server.url],
            "train.backbone": backbone,
            "train.precision": "fp32",
            "train.max_length": 512,
            "prepare.validation_share": 0.2,
            "prepare.limit.train": 8,
            "generate.samples.validation": 4,
            "generate.samples.test": 4,
            "annotate.budget": 40,
            "search.problems": 2,
        }
        document = read_document(workspace.params_file)
        for key, value in (settings | {key.replace("__", "."): value for key, value in changes.items()}).items():
            assign(document, f"{key}={value}")
        write_document(workspace.params_file, document)
        return workspace

    return make


def reproduced(workspace, *command):
    dvc(*command or ["repro"], cwd=workspace.root)
    return {file.stem: read_json(file, FIGURES_FORMAT) for file in (workspace.root / "metrics").glob("*.json")}


def registered(workspace):
    versions = json.loads(in_process("models", "list", "--json", cwd=workspace.root))
    return sorted(versions, key=lambda each: each["version"])


def test_no_preset_goes_untested():
    tested = {name.split("_")[1] for name in globals() if name.startswith("test_")}
    tested.add("logs")  # tests/pages/test_report_on_logs.py runs it.
    assert {name.partition("-")[0] for name in list_presets()} <= tested


def test_omegaprm_labels_spans(scaled_down):
    workspace = scaled_down("omegaprm")
    metrics = reproduced(workspace)
    assert metrics["annotate"]["first_errors"] > 0
    assert metrics["train"]["labels"] == metrics["train"]["labels_from.rollouts"] > 0
    assert max(len(label.node[-1].split()) for tree in read_trees(workspace.labels) for label in tree.labels) <= 3
    assert read_json(workspace.calibration, SCORING_FORMAT)["card"]["aggregation"] == "product"


def test_finetune_trains_all_weights_on_rollouts_and_mutants_and_guides_a_search(scaled_down):
    metrics = reproduced(scaled_down("finetune"))
    assert metrics["train"]["steps"] == 2 * metrics["train"]["problems"]
    assert min(metrics["train"][f"labels_from.{source}"] for source in ("rollouts", "mutation")) > 0
    assert metrics["train"]["labels_under_min_visits"] == metrics["train"]["labels_past_max_length"] == 0
    assert metrics["search"]["validation"]["beam_search"]["tokens"] > 0


def test_step_reward_trains_on_pairs_of_expressions(scaled_down, server):
    workspace = scaled_down("step-reward")
    metrics = reproduced(workspace)
    assert metrics["train"]["pairs"] > 0
    assert metrics["search"]["test"]["beam_search"]["tokens"] > 0
    assert read_json(workspace.model / "prmflow.json", SCORING_FORMAT)["view"] == "math"
    temperatures = {(request["prompt"].rpartition("\n")[2], request["temperature"]) for request in server.requests}
    assert temperatures == {("Thought:", 1.3), ("Math:", 0.7), ("Thought:", 0.7), ("Math:", 0)}


def test_hgs_tunes_the_backbone_and_learns_three_classes_from_imported_labels_alone(scaled_down):
    rates = {"train__learning_rate": 3e-3, "train__head_learning_rate": 2e-2, "train__tune_learning_rate": 3e-3}
    sizes = {"prepare__limit__train": 40, "train__batch_size": 2, "train__epochs": 10, "policy__steps": "line"}
    sizes["train__source_weights"] = {"decoy": 0}  # To so small a model they are noise.
    workspace = scaled_down("hgs", {"labels.jsonl": rated_steps()}, **rates, **sizes)
    metrics = reproduced(workspace)
    assert metrics["generate-train"]["solutions"] == 0
    assert metrics["train"]["tuning"]["last_epoch_loss"] < 6  # Chance is ln 800 = 6.7.
    assert metrics["steps"]["test"]["f1"] > 0.9
    assert metrics["search"]["test"]["hgs_search"]["accuracy"] == 1
    [(problem, steps), *_] = (each for each in solutions(PROBLEMS[:1], 9) if planted_error(each[1]) < 0)
    model = RewardModel.load(workspace.model)
    assert model.score(problem.question, steps).ratings == [1] * (len(steps) - 1) + [0]
    assert model.score(problem.question, [f"{MISTAKE}, {problem.extra['steps'][0]}"]).ratings == [-1]


def test_verify_mixes_imported_labels_with_a_teachers_and_reports_extra_sets(scaled_down, tmp_path, tokenizer):
    tiny_classifier(num_labels=2).save_pretrained(tmp_path / "teacher")
    tokenizer.save_pretrained(tmp_path / "teacher")
    cases = [
        {"problem": each.question, "steps": steps, "label": planted_error(steps)}
        for each, steps in solutions(PROBLEMS[:9], 2)
    ]
    quiz = [{"question": "Which is even?", "choices": ["3", "4"], "answer": 1}]
    files = {"labels.jsonl": rated_steps(), "held_out/cases.jsonl": cases, "held_out/quiz.jsonl": quiz}
    models = {"annotate__teacher__model": tmp_path / "teacher", "annotate__select__model": tmp_path / "teacher"}
    metrics = reproduced(scaled_down("verify", files, generate__samples__train=12, runtime__processes=2, **models))
    assert min(metrics["train"][f"labels_from.{source}"] for source in ("teacher", "prm800k")) > 0
    assert metrics["train"]["labels_after_first_error"] > 0
    assert metrics["prepare"]["left_out"]["imported_near_duplicates"] > 0
    assert (metrics["steps"]["held_out/cases"]["solutions"], metrics["evaluate"]["held_out/quiz"]["problems"]) == (
        18,
        1,
    )


def test_gsm8k_as_an_experiment_with_a_search_from_outside_the_package(scaled_down):
    workspace = scaled_down(
        "gsm8k", policy__steps="line", search__method="my_methods:greedy", search__options={"width": 3}
    )
    (workspace.root / "my_methods.py").write_text(
        "from prmflow import Candidate, Explorer\n\n"
        "async def greedy(explorer: Explorer, params) -> Candidate | None:\n"
        "    steps = ()\n"
        "    while children := await explorer.expand(steps, params.options['width']):\n"
        "        if children[0].answer:\n"
        "            return children[0]\n"
        "        steps = children[0].steps\n"
    )
    metrics = reproduced(workspace, "exp", "run", "-S", "train.loss=visit_weighted", "-S", "train.lora_rank=2")
    assert metrics["search"]["test"]["greedy_search"]["tokens"] > 0
    [_, experiment] = dvc("exp", "show", "--csv", cwd=workspace.root).stdout.splitlines()[-2:]
    assert "visit_weighted" in experiment


def test_math_with_logged_solutions_a_judge_and_a_policy_that_only_chats(scaled_down, server, backbone):
    logged = [{"problem": each.question, "response": "".join(steps)} for each, steps in solutions(PROBLEMS, 3)]
    judge = {"annotate__method": "judge", "annotate__judge__model": backbone, "runtime__judge_url": server.url}
    policy = {"policy__prompt": "chat_api", "policy__steps": "line", "search__method": "best_of_n"}
    workspace = scaled_down("math", {"logged.jsonl": logged}, generate__logged__train=True, **judge, **policy)
    metrics = reproduced(workspace)
    assert (metrics["generate-train"]["solutions"], metrics["generate-train"]["tokens"]) == (8 * 3, 0)
    labels = [label for tree in read_trees(workspace.labels) for label in tree.labels]
    assert {(label.source, label.value, MISTAKE in label.node[-1]) for label in labels} == {
        ("judge", 0, True),
        ("judge", 1, False),
    }
    assert 0 < metrics["evaluate"]["test"]["pass_at_1"]["accuracy"] < 1
    assert all("messages" in request for request in server.requests)


@pytest.mark.usefixtures("bubblewrap")
def test_code_learns_from_its_own_programs_and_mutants_and_searches_humaneval(scaled_down, backbone):
    files = {"problems.jsonl": mbpp_rows(40), "benchmark.jsonl": humaneval_rows(6)}
    sizes = {"prepare__limit__train": 16, "prepare__near_duplicate": 1, "search__problems": 6}
    with serving(backbone, CodingStandIn) as server:
        workspace = scaled_down("code", files, runtime__urls=[server.url], search__also=["hgs", "beam"], **sizes)
        metrics = reproduced(workspace)
    assert min(metrics["train"][f"labels_from.{source}"] for source in ("rollouts", "mutation")) > 0
    assert read_json(workspace.model / "prmflow.json", SCORING_FORMAT)["keeps_indentation"]
    searches = metrics["search"]["held_out/HumanEval"]
    assert 0 < searches["pass_at_1"]["accuracy"] < 1
    assert searches["greedy_decoding"]["accuracy"] == 1
    for name in ("hgs_search", "beam_search", "best_of_n_search"):
        assert searches[name]["over_greedy"] == pytest.approx(searches[name]["accuracy"] - 1)
        assert searches[name]["over_sampling"] > 0
    assert not any("assert" in request["prompt"] for request in server.requests)


def test_cpu_is_tuned_with_test_unseen_and_then_scores_test_without_training_again(scaled_down):
    workspace = scaled_down("cpu", generate__samples__test=0)
    assert workspace.params().prepare.test_share == 0.2
    prmflow("run", cwd=workspace.root)
    assert list(read_json(workspace.metrics("evaluate"), FIGURES_FORMAT)) == ["validation"]
    for name in ("steps", "robustness", "search"):
        assert "test" not in read_json(workspace.metrics(name), FIGURES_FORMAT)

    testing = prmflow("run", "--set", "generate.samples.test=4", cwd=workspace.root)
    assert stages_run(testing) == ["generate@test", "evaluate", "search"]
    assert read_json(workspace.metrics("evaluate"), FIGURES_FORMAT).keys() == {"validation", "test"}
    verdict, *_ = search_findings(AnswerFigures.read(workspace.metrics("search")))
    assert (verdict in testing.stdout, verdict in (workspace.root / "report.html").read_text()) == (True, True)
    assert re.search(r"\btest\b", testing.stdout)
    assert len(registered(workspace)) == 1


def test_demo_and_a_sweep_that_shares_its_stages_and_leaves_it_as_it_was(scaled_down, server):
    workspace = scaled_down("demo", search__method="none", train__loss="soft")
    metrics, requests = reproduced(workspace), len(server.requests)
    kept = {file: file.read_bytes() for file in (workspace.params_file, workspace.model / "head.safetensors")}
    result = prmflow("sweep", "--grid", "train.loss=chain,soft,three_class", cwd=workspace.root, status=1)
    header, chain, soft, three_class = result.stdout.splitlines()[2:6]
    assert [line.split()[0] for line in (header, chain, soft)] == ["train.loss", "chain", "soft"]
    assert three_class.split()[0] == "three_class"
    assert re.search("train.loss.*three_class.*neutral", "".join(result.stdout.splitlines()[5:7]))
    assert (result.stderr.count("train: the head reads"), "annotate:" in result.stderr) == (1, False)
    assert not re.search(r"train: \d+ tokens", result.stderr), "another loss needs no pass of the backbone"
    assert (len(server.requests), {file: file.read_bytes() for file in kept}) == (requests, kept)

    client = mlflow.MlflowClient(f"sqlite:///{workspace.root / 'mlflow.db'}")
    run = client.get_run(re.search(r"of the run (\w+)", result.stdout)[1])
    table = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/comparison.json")
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [client.get_run(row["run_id"]).data.params["train.loss"] for row in rows[:2]] == ["chain", "soft"]
    assert rows[1]["best_of_n_gain"] == pytest.approx(metrics["evaluate"]["validation"]["best_of_n"]["gain"])
    assert rows[1]["ranking_lead"] == pytest.approx(rows[1]["ranking"] - rows[0]["ranking"])
    assert "test" not in mlflow.artifacts.load_dict(
        f"{client.get_run(rows[0]['run_id']).info.artifact_uri}/metrics/evaluate.json"
    )


def test_verifier_needs_no_policy_and_is_gated_on_its_own_held_out_labels(tmp_path, tokenizer):
    tiny_language_model(hidden_size=256, initializer_range=0.02).save_pretrained(tmp_path / "backbone")
    tokenizer.save_pretrained(tmp_path / "backbone")
    write_rows(tmp_path / "labels.jsonl", rows_whose_label_needs_the_question())
    prmflow("init", "w", "--preset", "verifier", "--data", "labels.jsonl", cwd=tmp_path)
    workspace = Workspace(tmp_path / "w")
    settings = {"train.backbone": tmp_path / "backbone", "train.max_length": 512, "prepare.validation_share": 0.3}
    settings |= {"prepare.near_duplicate": 1, "policy.model": "no/such-model"}
    first = prmflow("run", *set_options(settings), cwd=workspace.root)
    [version] = registered(workspace)
    assert (version["promoted"], "step AUC" in version["reason"]) == (True, True)
    assert StepFigures.read(workspace.metrics("steps"))["validation"].f1_lead.low > 0
    assert (read_json(workspace.metrics("evaluate"), FIGURES_FORMAT), list(workspace.journals.rglob("*.jsonl"))) == (
        {},
        [],
    )
    steps = read_json(workspace.metrics("steps"), FIGURES_FORMAT)["validation"]
    assert steps["step_auc_low"] > steps["baseline_step_auc_high"]

    suggested = subprocess.run(first.stdout.splitlines()[-1], shell=True, cwd=workspace.root, capture_output=True)
    assert len(json.loads(suggested.stdout)["scores"]) == 3
    changes = {"train.loss": "soft", "train.seed": 1, "registry.metric": "ranking"}  # With no samples, that means F1.
    second = prmflow("run", *set_options(changes), cwd=workspace.root)
    assert stages_run(second)[:2] == ["train", "evaluate"]
    assert not re.search(r"train: \d+ tokens", second.stderr)
    _, version = registered(workspace)
    assert (version["promoted"], "F1" in version["reason"]) == (False, True)


def rows_whose_label_needs_the_question():
    """The steps are the same in all rows, so position and words can tell nothing."""
    rng = random.Random(0)
    for number in range(200):
        is_wrong, filler = number % 2, "".join(rng.choices("abcdefgh", k=6))
        prompt = f"{filler} " + ("marbles " if is_wrong else "stamps ") * 8
        yield {"prompt": prompt, "completions": ["So it is."], "labels": [not is_wrong]}


def test_mutation_of_arithmetic_samples_no_training_problem_and_measures_first_errors(scaled_down, server):
    workspace = scaled_down("demo", annotate__method="mutation", generate__samples__train=0, search__method="none")
    metrics = reproduced(workspace)
    assert metrics["train"]["labels_from.mutation"] == metrics["annotate"]["positive"] + metrics["annotate"]["negative"]
    trained_on = [tree.problem.question for tree in read_trees(workspace.labels)]
    assert not [each for each in server.requests if any(question in each["prompt"] for question in trained_on)]
    test = metrics["steps"]["test"]
    assert test["solutions"] - test["with_error"] == test["problems"] == metrics["evaluate"]["test"]["problems"]
    assert test["with_error"] > test["problems"]

    again = prmflow("run", "--set", "generate.samples.test=0", "--set", "generate.samples.train=2", cwd=workspace.root)
    assert re.search(r"warning: .*mutation.*generate\.samples\.train", again.stderr)
    assert list(read_json(workspace.metrics("steps"), FIGURES_FORMAT)) == ["validation"]


def test_a_pairwise_loss_with_no_pairs_is_refused_before_any_sampling(scaled_down, server):
    workspace = scaled_down(
        "demo", annotate__method="outcome", annotate__mutation__right_solutions=0, train__loss="pairwise"
    )
    assert "train.pair_gap" in dvc("repro", cwd=workspace.root, status=255).stderr
    assert server.requests == []
