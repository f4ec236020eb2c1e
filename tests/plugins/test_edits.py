"""An edit to a plugin's domain samples again what it shapes, and nothing else."""

import asyncio
import hashlib
import sys

import pytest
from prmflow.stages.generate import generate

from prmflow.config.document import validate
from prmflow.core.completions import Completion
from prmflow.core.files import write_text
from prmflow.core.problem import write_problems
from prmflow.core.tree import ROOT, Rollout, Tree, read_trees
from prmflow.sampling import sampler
from prmflow.sampling.journal import Journal
from prmflow.workspace import migration
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import journals_in_use
from support.scripted import PROBLEM, Scripted

MODULE = """
import re
from prmflow import Domain
from prmflow.domains.prompt import Prompt

class Own(Prompt):
    stop = ("END",)

    def split(self, text, start=()):
        return super().split(text.replace("Um.", ""), start)

class Edited(Domain):
    instruction = "Be brief."
    examples = [("What is 1 + 1?", ["The answer is 2."])]
    thought_examples = [("What is 1 + 1?", [("Add.", "The answer is 2.")])]

    def prompt(self, policy):
        return Own(policy, self)

    def extract(self, text):
        return (re.findall(r"answer is (\\d+)", text) or [None])[-1]

    def grade(self, gold, answer):
        return gold == answer
"""
DOMAIN = "edited:Edited"
LAST_NUMBER = MODULE.replace("answer is (", "(")
CHAT = {"prompt": "chat_api"}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(code):
        (tmp_path / "edited.py").write_text(code)
        sys.modules.pop("edited", None)

    yield write
    sys.modules.pop("edited", None)


@pytest.fixture
def sample(edit, tmp_path):
    """With this code: the rollout, and whether the policy was asked for it."""

    def run(code, *completions, **options):
        edit(code)
        engine = Scripted(*completions)
        [rollout] = engine.sample(store=tmp_path / "samples", domain=DOMAIN, **options)
        return rollout, bool(engine.requests)

    return run


@pytest.mark.parametrize(
    ("old", "new", "policy", "is_sampled"),
    [
        ("1 + 1", "3 - 1", {}, True),
        ("Be brief.", "Be kind.", CHAT, True),
        ("Add.", "Sum.", {"steps": "thought_expression"}, True),
        ("END", "STOP", {}, True),
        ("Um.", "Er.", {}, True),
        ("Be brief.", "Be kind.", {}, False),
        ("Be brief.", "Be kind.", CHAT | {"instruction": "Go."}, False),
        ("1 + 1", "3 - 1", CHAT, False),
        ('("END",)', '("END",)  # As the examples end.', {}, False),
    ],
)
def test_an_edit_is_sampled_if_the_policy_would_notice_it(sample, old, new, policy, is_sampled):
    asked = [sample(code, **policy)[1] for code in (MODULE, MODULE.replace(old, new), MODULE)]
    assert asked == [True, is_sampled, False]


@pytest.mark.parametrize(("old", "new"), [("gold == answer", "gold != answer"), ("answer is (", "result is (")])
def test_an_edit_to_grading_regrades_without_sampling(sample, old, new):
    results = [sample(code) for code in (MODULE, MODULE.replace(old, new))]
    assert [(rollout.correct, asked) for rollout, asked in results] == [(True, True), (False, False)]


@pytest.mark.parametrize(("before", "after"), [(LAST_NUMBER, MODULE), (MODULE, LAST_NUMBER)])
@pytest.mark.parametrize(
    ("completion", "one_step"),
    [
        (Completion("First, 2 + 2 = 4.\nThe answer is 4.\n\n", 12, "stop_string"), False),
        (Completion("First, 2 + 2 = 4.\n", 6, "stop_string"), True),
    ],
)
def test_a_stored_sample_ends_where_the_edited_extract_would_end_it(sample, before, after, completion, one_step):
    first, _ = sample(before, completion, one_step=one_step)
    edited, _ = sample(after, completion, one_step=one_step)
    [fresh] = Scripted(completion).sample(domain=DOMAIN, one_step=one_step)
    assert edited == fresh != first
    assert sample(after, completion, one_step=one_step) == (fresh, False)


def test_the_samples_of_every_prompt_are_in_use_without_the_plugins_code(sample, edit, tmp_path):
    for code in (MODULE, MODULE.replace("1 + 1", "3 - 1")):
        sample(code)
    edit("raise SystemExit")
    [folder] = (tmp_path / "samples").iterdir()
    assert folder.name in journals_in_use(validate({"domain": DOMAIN}, tmp_path))


@pytest.mark.parametrize("stored_in", ["journal", "output"])
@pytest.mark.parametrize(("today", "is_reused"), [(MODULE, True), (MODULE.replace("1 + 1", "3 - 1"), False)])
def test_a_releases_samples_are_kept_if_the_code_is_as_it_was(edit, tmp_path, monkeypatch, stored_in, today, is_reused):
    workspace, engine = Workspace(tmp_path), Scripted()
    params = validate({"domain": DOMAIN, "generate": {"samples": {"test": 2}}}, tmp_path)
    unkeyed = sampler.policy_identity(params.policy, DOMAIN)
    old = [Rollout(ROOT, ("So the answer is 4.",), "finished", 5, unkeyed, visit) for visit in range(2)]
    if stored_in == "journal":
        Journal(workspace.journals, unkeyed).add(PROBLEM, old)
    last = Tree(PROBLEM, old if stored_in == "output" else old[:1])
    read = f"{{path: edited.py, md5: '{hashlib.md5(MODULE.encode()).hexdigest()}'}}"
    write_text(workspace.lock_file, f"stages: {{generate@test: {{deps: [{read}], outs: [{{path: out}}]}}}}")
    monkeypatch.setattr(workspace, "samples", lambda split: tmp_path / "out")
    monkeypatch.setattr(migration, "last_trees", lambda *_: iter([last]))
    monkeypatch.setattr("prmflow.stages.generate.refill_journal", lambda *_: None)
    monkeypatch.setattr(sampler, "start_engine", lambda *_: engine.start())
    write_problems(workspace.problems("test"), [PROBLEM])

    edit(today)
    asyncio.run(generate(workspace, params, "test"))
    [tree] = read_trees(tmp_path / "out")
    assert [each.steps == old[0].steps for each in tree.rollouts] == [is_reused] * 2
    assert bool(engine.requests) != is_reused
