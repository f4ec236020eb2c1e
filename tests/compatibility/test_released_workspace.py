"""A workspace that a release wrote, with three versions, goes on under today's code.

Version 1 was the first champion, version 2 was refused, and version 3 is the champion.
"""

import json
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from compatibility.releases import differences, json_values
from compatibility.serving import served
from prmflow.evaluation.calibration import Calibration
from prmflow.model.scores import ScoringConfig
from prmflow.registry.lineage import weights_hash
from support.commands import dvc, in_process, prmflow, set_options
from support.first_run import stages_run, versions
from support.simulated import MISTAKE
from support.waiting import wait_for

pytestmark = pytest.mark.flows

ALIASES = {1: [], 2: [], 3: ["challenger", "champion"]}
PLUGINS = {
    "release-1": {"annotate.method": "FIRST_STEPS", "domain": "Numbers"},
    "release-2": {"annotate.method": "LAST_STEP", "domain": "Units", "train.loss": "SMOOTHED"},
}
SIZE = r"[\d.]+ (?:[kMG]B|bytes)"
PYFUNC = """
import mlflow, pandas
model = mlflow.pyfunc.load_model("models:/prm@champion")
print(model.predict(pandas.read_json("inputs/solutions.jsonl", lines=True)).to_json(orient="records"))
import prmflow
print(prmflow.__file__)
"""
DOMAIN = """

import re

from prmflow import Annotator, Domain

FIRST_STEPS = Annotator(first_steps) if "first_steps" in globals() else None


class Numbers(Domain):
    instruction = "End with: The answer is N."
    examples = [("What is 1 + 1?", ["1 + 1 = 2.", "The answer is 2."])]
    thought_examples = []

    def extract(self, text):
        found = re.findall(r"The answer is (-?\\d+)", text)
        return found[-1] if found else None

    def grade(self, gold, answer):
        return gold == answer

    def same(self, a, b):
        return a == b
"""


@pytest.fixture(scope="module")
def upgrade(release, policy, tmp_path_factory):
    """The workspace after today's first run in it, that run, and the requests that it made."""
    root, before = release.workspace(tmp_path_factory.mktemp("upgraded").resolve(), policy), len(policy.requests)
    return root, prmflow("run", cwd=root), policy.requests[before:]


@pytest.fixture
def upgraded(upgrade, tmp_path):
    return shutil.copytree(upgrade[0], tmp_path / "upgraded")


@pytest.fixture
def untouched(release, policy, tmp_path):
    return release.workspace(tmp_path.resolve() / "untouched", policy)


def stored_weights(root):
    return list((root / "mlartifacts").rglob("model.safetensors"))


def test_a_run_samples_nothing_trains_nothing_and_registers_nothing(upgrade, untouched):
    root, run, requests = upgrade
    assert requests == []
    assert "train" not in stages_run(run)
    for name in ("outputs/labels.jsonl", "outputs/model/model.safetensors"):
        assert (root / name).read_bytes() == (untouched / name).read_bytes()
    assert ScoringConfig.load(root / "outputs/model").matches(
        Calibration.load(untouched / "outputs/tuning.json").scoring
    )
    assert versions(root) == ALIASES
    assert "`prmflow report`" not in run.stderr


@pytest.mark.parametrize("first_line", ["", "import prmflow"], ids=["its own code", "today's code"])
def test_mlflow_loads_the_champion(release, untouched, first_line):
    output = subprocess.check_output([sys.executable, "-c", first_line + PYFUNC], cwd=untouched, text=True)
    *_, rows, package = output.splitlines()
    assert differences(json.loads(rows), release.scores()) == []
    assert ("mlartifacts" in package) == (not first_line)


def test_doctor_report_and_solve_work_before_any_run(untouched):
    assert "FAIL" not in prmflow("doctor", cwd=untouched).stdout
    (untouched / "report.html").unlink()
    in_process("report", cwd=untouched)
    assert "version 3" in (untouched / "report.html").read_text()
    [row, *_] = json_values((untouched / "inputs/logged.jsonl").read_text())
    output = prmflow("solve", row["problem"], cwd=untouched).stdout
    assert (output.splitlines()[-1], MISTAKE in output) == (f"Answer: {row['answer']}", False)


def test_a_server_follows_a_rollback_and_no_run_undoes_it(release, upgraded, tmp_path):
    [body, *_] = json_values((upgraded / "inputs/solutions.jsonl").read_text())
    [first_version, *_] = release.scores("models:/prm/1")
    with served(upgraded, tmp_path / "serve.log", "--poll", 0.2) as url:

        def score():
            return httpx.post(f"{url}/v1/score", json=body, timeout=60).raise_for_status().json()

        assert differences(score(), release.scores()[0] | {"version": 3}) == []
        in_process("models", "rollback", "--reason", "users complain", cwd=upgraded)
        wait_for(lambda: score()["version"] == 1, seconds=120)
        assert differences(score(), first_version) == []

    assert "prmflow models promote 3" in prmflow("run", cwd=upgraded).stdout
    assert versions(upgraded) == {1: ["champion"], 2: [], 3: []}
    last = json.loads(in_process("models", "history", "--json", cwd=upgraded))[-1]
    assert differences(last, {"action": "rollback", "before": 3, "after": 1, "reason": "users complain"}) == []
    prmflow("models", "rollback", cwd=upgraded, status=2)


def test_gc_frees_the_refused_version_and_keeps_what_reproduce_needs(upgraded, policy):
    requests, plan = len(policy.requests), in_process("gc", "--dry-run", cwd=upgraded)
    assert len(stored_weights(upgraded)) == 3
    assert re.findall(SIZE, in_process("gc", cwd=upgraded)) == re.findall(SIZE, plan) != []
    assert len(stored_weights(upgraded)) == 2
    assert "prmflow reproduce 2" in prmflow("models", "promote", "2", cwd=upgraded, status=2).stderr

    shutil.rmtree(upgraded / "outputs")
    dvc("checkout", cwd=upgraded)
    prmflow("reproduce", "3", cwd=upgraded)
    assert weights_hash(upgraded / "reproduced/prm-3/outputs/model") == weights_hash(upgraded / "outputs/model")
    # The search stage has changed since the release, so it runs again. It asks for single steps, and no other does.
    assert [request for request in policy.requests[requests:] if "\n" not in request["stop"]] == []


def test_the_documented_search_annotator_and_domain_work_after_the_changelogs_steps(release, untouched):
    (untouched / "my_methods.py").write_text((release.folder / "documented_plugins.txt").read_text() + DOMAIN)
    plugins = {"search.method": "greedy"} | PLUGINS[release.folder.name]
    prmflow("run", *set_options({key: f"my_methods:{name}" for key, name in plugins.items()}), cwd=untouched)

    _, *trees = json_values((untouched / "outputs/labels.jsonl").read_text())
    assert {label["source"] for tree in trees for label in tree["labels"]} == {plugins["annotate.method"].lower()}
    assert json.loads((untouched / "metrics/search.json").read_text())["test"]["greedy_search"]["tokens"] > 0
    assert 4 in versions(untouched)
