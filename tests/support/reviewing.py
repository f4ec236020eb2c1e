"""Workspaces to review, and the page's server on one."""

import json

from prmflow.config.document import load_preset, render, validate
from prmflow.core.problem import Problem, write_problems
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.domains.domain import get_domain
from prmflow.pages.review.pending import ModelView
from prmflow.pages.review.queue import BackgroundScorer
from prmflow.pages.review.site import make_app, open_queue
from prmflow.workspace.folder import Workspace
from support.labelled import saved
from support.small import configure

TOKEN = "token-of-the-test"


def empty_workspace(root, preset="demo", **changes):
    (root / "data").mkdir(parents=True)
    (root / "params.yaml").write_text(render(validate(load_preset(preset))))
    (root / "dvc.yaml").touch()
    configure(workspace := Workspace(root), **changes)
    return workspace


def sampled(question, *solutions):
    """Each solution is its steps and its outcome."""
    rollouts = [Rollout(ROOT, tuple(steps), "finished", 9, "policy", 0, None, right) for steps, right in solutions]
    return Tree(Problem(question, "4711"), rollouts)


def with_trees(workspace, trees, imported=()):
    write_problems(workspace.problems("train"), [tree.problem for tree in trees])
    saved(trees, workspace.samples("train"))
    saved(imported, workspace.imported("train"))
    return workspace


def queue_of(workspace, scores=None, threshold=0.5):
    """`scores` has the step scores of solutions, by their last step."""
    queue = open_queue(workspace, BackgroundScorer(workspace, None, workspace.root / "requests"))
    for key, candidate in queue.candidates.items():
        if candidate.steps[-1] in (scores or {}):
            queue.scorer.scores[key] = ModelView(scores[candidate.steps[-1]], threshold)
    return queue


def rows_in(workspace):
    file = workspace.root / "data/reviews.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def labels_in(workspace):
    return [row["labels"] for row in rows_in(workspace)]


def chat_log(question, result="Dry."):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "content": "It rains."},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes."},
    ]
    return {"messages": messages, "passed": False}


def app_of(queue):
    return make_app(queue, TOKEN, get_domain(queue.file.workspace.params()).is_preformatted)
