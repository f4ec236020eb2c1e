"""`prmflow init --data`: the preset and the sizes that it chooses, and what it says of them."""

import random
import re
from contextlib import chdir

import pytest
from prmflow.stages.prepare import prepare

from prmflow.config.document import list_presets
from prmflow.core.files import read_json
from prmflow.core.tree import ROOT, Rollout
from prmflow.domains.domain import get_domain
from prmflow.hardware import gpus
from prmflow.hardware.gpus import GB, Gpus
from prmflow.hardware.shape import MODELS, ModelShape, published_config, published_weights
from prmflow.sampling.sampler import open_journal
from prmflow.workspace import creation, estimate, sizing
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import Plan
from prmflow.workspace.needs import refuse_conflicts
from support.coding import mbpp_rows
from support.commands import in_process
from support.logs import agent_logs, write_rows

FAST, SLOW = 1e15, 2e10
"""Operations a second."""
LATEX = r"\frac{1}{2}"


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghij", k=5)) for _ in range(count))


def problems(count, solution_words=20, answer="4"):
    solution = words("solution", solution_words)
    return [{"question": words(each, 10), "answer": answer, "solution": solution} for each in range(count)]


def labels(count):
    return [{"prompt": words(each, 10), "completions": ["a", "b"], "labels": [True, False]} for each in range(count)]


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Returns the new workspace's parameters, and what was printed."""
    monkeypatch.setattr(creation, "_start_version_control", lambda root: None)

    def run(rows, *options, flops=FAST, memory=24 * GB, present=None):
        monkeypatch.setattr(estimate, "_measure_flops", lambda precision: flops)
        monkeypatch.setattr(sizing, "host_memory", lambda: memory)
        monkeypatch.setattr(sizing, "present_gpus", lambda: present or Gpus())
        printed = in_process("init", "w", "--data", write_rows(tmp_path / "rows.jsonl", rows), *options, cwd=tmp_path)
        return refuse_conflicts(Workspace(tmp_path / "w").params()), printed

    return run


def prepared(params):
    with chdir(params.workspace):
        prepare(workspace := Workspace(params.workspace), params)
    return read_json(workspace.metrics("prepare"))


def figures(printed, name):
    return [int(each) for each in re.findall(r"\d+", re.search(rf"(?m)^  {name} .*", printed)[0])]


@pytest.mark.parametrize("options", [(), ("--preset", "logs")])
@pytest.mark.parametrize(
    ("flops", "memory", "size"), [(FAST, 24, "3B"), (FAST, 11, "1.7B"), (FAST, 8, "360M"), (1e8, 24, "360M")]
)
def test_logs_get_the_largest_backbone_that_fits_the_memory_and_an_hour(init, flops, memory, size, options):
    params, _ = init(list(agent_logs(200)), *options, flops=flops, memory=memory * GB)
    assert f"-{size}" in params.train.backbone


def test_every_problem_is_used_and_so_are_those_added_later(init):
    params, printed = init(problems(2000))
    used = prepared(params)["problems"]
    assert sum(used.values()) == 2000
    assert 350 < used["validation"] < 450
    assert all(figures(printed, name) == [used[name]] for name in ("train", "validation", "test"))
    assert params.policy.model in printed
    assert params.train.backbone in printed

    write_rows(params.workspace / "data/more.jsonl", problems(4000)[2000:])
    assert sum(prepared(params)["problems"].values()) == 4000


@pytest.mark.parametrize("options", [(), ("--preset", "demo")])
def test_what_a_limit_leaves_out_is_counted(init, options):
    params, printed = init(problems(3000), *options, flops=SLOW)
    found = prepared(params)
    counts = [figures(printed, name) for name in ("train", "validation", "test")]
    assert [each[0] for each in counts] == [found["problems"][name] for name in ("train", "validation", "test")]
    assert sum(sum(each[1:]) for each in counts) == found["left_out"]["over_limit"] > 0
    assert sum(map(sum, counts)) == 3000


def test_a_slow_machine_gets_about_a_nights_work_and_enough_validation(init):
    params, printed = init(problems(3000), flops=5 * SLOW)
    limited, whole = map(float, re.findall(r"([\d.]+) h\b", printed))
    assert 10 < limited < 13 < whole
    assert params.prepare.limit.train > 200
    assert prepared(params)["problems"]["validation"] >= 200


def test_the_next_run_costs_only_what_is_not_stored(init):
    params, _ = init(problems(100))
    workspace, splits = Workspace(params.workspace), sizing.Survey(params).splits(params.prepare)
    first = estimate.count_work(workspace, params, splits, ["prepare"])
    samples = params.generate.samples
    assert first.solutions == sum(len(splits.problems[name]) * count for name, count in samples)

    journal = open_journal(workspace.journals, params.policy, get_domain(params))
    for problem in splits.problems["train"][1:]:
        journal.add(problem, [Rollout(ROOT, ("4",), "finished", 1, journal.policy, n) for n in range(samples.train)])
    later = estimate.count_work(workspace, params, splits, ["prepare"])
    assert later.solutions + later.stored_solutions == first.solutions > later.solutions
    assert later.max_probes == params.annotate.budget
    assert later.sampled_tokens < first.sampled_tokens

    trained = estimate.count_work(workspace, params, splits, ["evaluate"])
    assert estimate.seconds_of(trained, params)["training"] == 0
    weights = published_weights(params.train.backbone)
    assert (
        estimate.disk_bytes(trained, params.train) < weights < estimate.disk_bytes(first, params.train) < 20 * weights
    )


@pytest.mark.parametrize("options", [(), ("--preset", "demo")])
def test_samples_have_room_for_the_reference_solutions(init, options):
    params, _ = init(problems(100, solution_words=400), *options)
    assert 400 * 6 / 3 < params.policy.max_tokens < params.train.max_length


def test_a_named_preset_keeps_token_limits_that_suit_the_data(init):
    params, _ = init(problems(100), "--preset", "cpu")
    assert (params.policy.max_tokens, params.train.max_length, params.prepare.limit.train) == (96, 1024, 160)


def test_data_that_cannot_be_read_yet_gets_no_limits(init):
    params, printed = init([{"frage": "Why?", "antwort": "4"}])
    assert (params.prepare.limit.train, params.policy.max_tokens) == (None, 256)
    assert "data show" in printed


def test_little_data_gives_the_gate_enough_validation(init):
    params, printed = init(labels(80))
    assert figures(printed, "validation")[0] * (1 - params.evaluate.tuning_share) >= params.registry.min_problems


@pytest.mark.parametrize(
    ("rows", "present", "preset"),
    [
        (problems(50), None, "cpu"),
        (problems(50), Gpus(1, 16 * GB, 64 * GB), "cpu"),
        (problems(50), Gpus(1, 24 * GB, 16 * GB), "cpu"),
        (problems(50), Gpus(1, 22 * GB, 32 * GB), "cpu"),
        (problems(50), Gpus(1, 22 * GB, 48 * GB), "gsm8k"),
        (problems(50), Gpus(1, 40 * GB, 16 * GB), "gsm8k"),
        (problems(50), Gpus(8, 80 * GB, 512 * GB), "gsm8k"),
        (problems(50, answer=LATEX), Gpus(1, 80 * GB, 128 * GB), "gsm8k"),
        (problems(50, answer=LATEX), Gpus(4, 75 * GB, 128 * GB), "math"),
        (labels(50), None, "verifier"),
        (list(agent_logs(50)), None, "logs"),
        (mbpp_rows(20), None, "code"),
    ],
)
def test_the_kind_of_data_and_the_machine_choose_a_preset_that_fits(init, rows, present, preset):
    params, printed = init(rows, present=present)
    assert re.search(rf"\b{preset}\b", printed.splitlines()[0])
    if present:
        plan = Plan(params, present, lambda source: ModelShape.of_config(published_config(source.name)))
        assert [each for _, each in plan.findings() if not isinstance(each, str)] == []


def test_little_memory_gets_a_small_backbone(init):
    params, _ = init(labels(50), memory=8 * GB)
    assert 4 * published_weights(params.train.backbone) < 2 * GB


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "MEMORY_LIMIT_FILES", [limit := tmp_path / "memory.max"])
    limit.write_text("max\n")
    assert gpus.host_memory() > 1000
    limit.write_text("1000\n")
    assert gpus.host_memory() == 1000


def test_code_with_no_reference_to_mutate_is_sampled(init):
    params, _ = init([{"question": words(each, 10), "tests": "assert f() == 1"} for each in range(20)])
    assert (params.domain, params.annotate.method, params.generate.samples.train > 0) == ("code", "outcome", True)


@pytest.mark.parametrize("preset", sorted(list_presets().keys() - {"code", "verifier"}))
def test_each_preset_is_estimated_without_the_hub(init, preset):
    assert "time" in init(problems(300, solution_words=1000), "--preset", preset)[1]


@pytest.mark.parametrize("name", [name for name in MODELS if "SmolLM" in name or "1.5B" in name][::2])
def test_the_quick_count_of_weights_is_that_of_transformers(name):
    assert published_weights(name) == pytest.approx(ModelShape.of_config(published_config(name)).weights, rel=0.001)


@pytest.mark.parametrize("given", [["train", "test"], ["train/a.jsonl", "test/b.jsonl"]])
def test_folders_that_name_splits_keep_their_names(tmp_path, given):
    logs = list(agent_logs(80))
    write_rows(tmp_path / "train/a.jsonl", logs[:60])
    write_rows(tmp_path / "test/b.jsonl", logs[60:])
    creation.create_workspace(tmp_path / "w", "logs", [tmp_path / each for each in given])
    assert (tmp_path / "w/data/test/b.jsonl").exists()
