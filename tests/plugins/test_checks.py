"""A plugin is refused for the same reasons as a built-in method, and before anything is sampled."""

import asyncio
import sys

import pytest

from prmflow import InputError
from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.document import validate
from prmflow.core.completions import Completion
from prmflow.core.errors import exit_on_error
from prmflow.data.splits import TrainingData
from prmflow.sampling.sampler import sampled_tree
from prmflow.workspace.needs import needs_policy, refuse_conflicts
from prmflow.workspace.preflight import data_conflicts
from support.scripted import PROBLEM, Scripted

MODULE = """
from pydantic import BaseModel
from prmflow import Annotator, Domain, Objective

async def roll(annotation, params):
    await annotation.roll_out(annotation.solutions[0].path[:1], 1)
    return []

class Options(BaseModel):
    depth: int = 1

rolling = Annotator(roll, needs_rollouts=True, options=Options)
judging = Annotator(roll, needs_judge=True)
pairing = Annotator(roll, gives_pairs=True)
undeclared = Annotator(roll)
pairs = Objective(lambda tree, params: [], steps_per_term=2)
wide = Objective(lambda tree, params: [], classes=5)

class Duck:
    def extract(self, text):
        return text

    def grade(self, gold, answer):
        return gold == answer

class Ungraded(Domain):
    def extract(self, text):
        return text

class Picky(Ungraded):
    def grade(self, gold, answer):
        return gold == answer

    def conflicts(self, params):
        return ["Picky wants paragraphs."] if params.policy.steps != "paragraph" else []
"""
CHAT_API = {"policy": {"prompt": "chat_api"}, "runtime": {"urls": ["http://127.0.0.1:9"]}, "search": {"method": "none"}}


@pytest.fixture
def params(tmp_path, monkeypatch):
    """Of a workspace that is not the current folder."""
    (tmp_path / "checked.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda document: validate(document, tmp_path)
    sys.modules.pop("checked", None)


@pytest.mark.parametrize(
    ("document", "facts"),
    [
        (CHAT_API | {"annotate": {"method": "checked:rolling"}}, r"policy\.prompt.*checked:rolling"),
        ({"annotate": {"method": "checked:rolling", "options": {"dpeth": 2}}}, r"annotate\.options\.dpeth"),
        ({"annotate": {"method": "checked:judging"}}, r"checked:judging.*runtime\.judge_url"),
        ({"annotate": {"method": "checked:pairs"}}, r"annotate\.method.*checked:pairs.*prmflow\.Annotator"),
        ({"train": {"loss": "checked:roll"}}, r"train\.loss.*checked:roll.*prmflow\.Objective"),
        ({"train": {"loss": "checked:wide"}}, r"checked:wide.*classes.*\b5\b"),
        ({"domain": "checked:Ungraded"}, r"checked:Ungraded.*\bgrade\b"),
        ({"domain": "checked:Picky"}, "Picky wants paragraphs"),
    ],
)
def test_a_conflict_is_refused(params, document, facts):
    with pytest.raises(InputError, match=facts):
        refuse_conflicts(params(document))


@pytest.mark.parametrize(
    ("document", "choice", "new_form"),
    [
        ({"domain": "checked:Duck"}, "checked:Duck", "class Duck(Domain)"),
        ({"annotate": {"method": "checked:roll"}}, "checked:roll", "Annotator(roll)"),
    ],
    ids=["a class that does not inherit from Domain", "a bare coroutine"],
)
def test_a_plugin_of_an_old_form_is_bad_input_and_the_new_form_is_named(params, capsys, document, choice, new_form):
    with pytest.raises(SystemExit) as ended, exit_on_error():
        refuse_conflicts(params(document))
    said = capsys.readouterr().err
    assert ended.value.code == 2
    assert choice in said
    assert new_form in said


def test_an_error_in_a_plugins_module_is_shown_with_its_line(params, tmp_path):
    (tmp_path / "checked.py").write_text("import math\nrolling = Annotator(None)\n")
    with pytest.raises(InputError, match=r'(?s)checked\.py", line 2.*NameError'):
        refuse_conflicts(params({"annotate": {"method": "checked:rolling"}}))


def test_a_loss_on_pairs_needs_an_annotator_that_gives_them(params):
    def reasons(method):
        document = {"annotate": {"method": method}, "train": {"loss": "checked:pairs"}}
        return list(data_conflicts(params(document), TrainingData(0, 0, 0, 0)))

    assert ["checked:pairs" in reason for reason in reasons("checked:rolling")] == [True]
    assert reasons("mcts") == reasons("checked:pairing") == []


def test_rollouts_on_logged_solutions_need_a_policy(params):
    logged = {
        "generate": {"logged": dict.fromkeys(("train", "validation", "test"), True)},
        "search": {"method": "none"},
    }
    needs = [
        needs_policy(params(logged | {"annotate": {"method": f"checked:{name}"}})) for name in ("rolling", "judging")
    ]
    assert needs == [True, False]


def test_a_plugin_that_declares_nothing_cannot_send_a_prefix_to_a_chat_api(params):
    settings = refuse_conflicts(params(CHAT_API | {"annotate": {"method": "checked:undeclared"}}))
    engine = Scripted(Completion("2 + 2 = 4.\nThe answer is 4.", 9, "end_token"))

    async def annotate(policy):
        tree = await sampled_tree(PROBLEM, policy, 1)
        await annotate_tree(tree, Models(policy, policy.domain), settings.annotate)

    with pytest.raises(InputError, match=r"policy\.prompt.*chat_api"):
        asyncio.run(engine.run(annotate, settings))
    assert len(engine.requests) == 1
