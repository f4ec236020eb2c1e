"""The held-out solutions and annotation trees that are worth reading, cut down to what a page can show."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from prmflow.core.problem import Problem
from prmflow.core.progress import on_one_line
from prmflow.core.steps import own_text, strip_blank_lines
from prmflow.core.tree import ADAPTIVE, OUTCOME, ROOT, TEACHER_OUTCOME, Label, Node, Tally, Tree, read_trees_of
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import outcomes
from prmflow.model.scores import ScoringConfig
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import stored_scores

KINDS = {"fixed": "Fixed by the PRM", "broken": "Broken by the PRM", "confident": "Confidently wrong"}
MAX_OF_A_KIND = 30
CONFIDENT_QUANTILE = 0.75
"""A wrong solution that scores over a half, and outscores this share of all right ones, is confidently wrong."""
MAX_NODES, MAX_DEPTH = 300, 60
MAX_STEPS, WIDTH = 8, 100


@dataclass
class ShownBranch:
    text: str
    tally: Tally
    label: Label | None = None
    is_first_error: bool = False
    is_open: bool = False
    """It lies on the way to a first error."""
    children: list["ShownBranch"] = field(default_factory=list)
    left_out: int = 0
    """The steps below it that are not shown."""

    @property
    def is_tally(self) -> bool:
        """Whether its label is the share of right rollouts, which the page shows anyway."""
        return self.label is not None and _is_share(self.label)


def _is_share(label: Label) -> bool:
    return label.visits > 0 and label.source != ADAPTIVE


def first_errors(tree: Tree) -> list[Node]:
    """The wrong steps that follow a sound one. Where a single rollout passed, the error may lie further on."""
    values = {label.node: label.value for label in tree.labels}
    parents = {label.node[:-1] for label in tree.labels}
    is_logged = bool(tree.logs)  # A log's labels go on after an error, and may have gaps.
    return [
        label.node
        for label in tree.labels
        if label.value == 0
        and label.source not in (TEACHER_OUTCOME, OUTCOME)
        and values.get(label.node[:-1]) != 0
        and not (is_logged and any(values.get(label.node[:depth]) == 0 for depth in range(len(label.node))))
        and (not _is_share(label) or label.visits > 1 or label.node not in parents)
    ]


def pruned(tree: Tree) -> ShownBranch:
    labels, errors = {label.node: label for label in tree.labels}, first_errors(tree)
    paths = [*errors, *labels, *(rollout.path for rollout in tree.rollouts)]
    on_the_way = {error[:depth] for error in errors for depth in range(len(error))}
    branches = {ROOT: ShownBranch(tree.problem.question, tree.tally(ROOT), is_open=True)}
    nearest_shown = dict(branches)
    for node in dict.fromkeys(path[: depth + 1] for path in paths for depth in range(len(path))):
        parent = nearest_shown[node] = nearest_shown[node[:-1]]
        if len(branches) >= MAX_NODES or len(node) > MAX_DEPTH:
            parent.left_out += 1
            continue
        branch = ShownBranch(node[-1], tree.tally(node), labels.get(node), node in errors, node in on_the_way)
        parent.children.append(branch)
        branches[node] = nearest_shown[node] = branch
    return branches[ROOT]


class Answer(NamedTuple):
    """The samples that vote together, and the one of them with the best score."""

    text: str
    correct: bool
    votes: int
    weight: float
    score: float | None
    steps: list[tuple[str, float | None]]
    """A step past the model's context has no score."""


@dataclass(frozen=True)
class Entry:
    split: str
    problem: Problem
    kinds: list[str]
    answers: list[Answer]


def classify(problems: Sequence[ProblemSamples], calibration: Calibration) -> dict[str, list[str]]:
    """The ids of the problems of each kind. The most confident mistakes come first."""
    ours, majority = (outcomes(problems, way, calibration.scoring) for way in (calibration.selection, "majority_vote"))
    gains = {each.id: gain for each, gain in zip(problems, (ours - majority).values, strict=True)}
    scores = {each.id: each.right_and_wrong(calibration.scoring) for each in problems}
    all_right = np.concatenate([[], *(right for right, _ in scores.values())])
    bar = max(np.quantile(all_right, CONFIDENT_QUANTILE), 0.5) if len(all_right) else 0.5
    worst = {key: wrong.max(initial=0) for key, (_, wrong) in scores.items()}
    return {
        "fixed": sorted((key for key, gain in gains.items() if gain > 0), key=lambda key: -gains[key]),
        "broken": sorted((key for key, gain in gains.items() if gain < 0), key=lambda key: gains[key]),
        "confident": sorted((key for key, score in worst.items() if score > bar), key=lambda key: -worst[key]),
    }


def entries(
    workspace: Workspace,
    scored: Mapping[str, Sequence[ProblemSamples]],
    kinds: Mapping[str, list[str]],
    scoring: ScoringConfig,
) -> Iterator[Entry]:
    """The kinds take turns, so that each gets its share of a page that fills up. Other problems take a turn too."""
    samples = {problem.id: problem for own in scored.values() for problem in own}
    classified = {key for ids in kinds.values() for key in ids}
    queues = [ids[:MAX_OF_A_KIND] for ids in (*kinds.values(), [key for key in samples if key not in classified])]
    wanted = dict.fromkeys(key for turn in zip_longest(*queues) for key in turn if key)
    found = {}
    for split in scored:
        for tree in read_trees_of(workspace.samples(split), wanted):
            if _belong_together(tree, samples[key := tree.problem.id]):
                own = [kind for kind, ids in kinds.items() if key in ids]
                found[key] = Entry(split, tree.problem, own, _answers(tree, samples[key], scoring))
    return (found[key] for key in wanted if key in found)


def _belong_together(tree: Tree, problem: ProblemSamples) -> bool:
    """They may not, after a run that failed between sampling and scoring."""
    sampled = [(each.tokens, 0 if each.answer is None else len(each.path)) for each in tree.rollouts]
    return sampled == list(zip(problem.tokens.tolist(), problem.steps.tolist(), strict=True))


def _answers(tree: Tree, problem: ProblemSamples, scoring: ScoringConfig) -> list[Answer]:
    """The favourites of the majority, of the weights and of the scores, and the best right and wrong answers."""
    groups = defaultdict(list)
    for rollout, sample in zip(tree.rollouts, problem.samples, strict=True):
        if sample.scores:
            groups[sample.vote].append((sample.score(scoring), rollout, sample))
    answers = []
    for group in groups.values():
        score, rollout, sample = max(group, key=lambda each: each[0] or 0.0)
        steps = list(zip(rollout.path, [*sample.step_scores(scoring), *[None] * sample.unread], strict=True))
        weight = sum(own or 0.0 for own, _, _ in group)
        answers.append(Answer(str(rollout.answer), sample.correct, len(group), weight, score, steps))
    answers.sort(key=lambda each: -(each.score or 0.0))
    shown = [max(answers, key=lambda each: getattr(each, name)) for name in ("votes", "weight") if answers]
    shown += [each for correct in (True, False) for each in [a for a in answers if a.correct == correct][:1]]
    return sorted((each for each in answers if each in shown), key=lambda each: -each.weight)


def marked_example(workspace: Workspace) -> list[str]:
    """Of the short solutions that end wrong, the one in which the first error falls furthest below the steps before."""
    calibration = Calibration.load(workspace.calibration)
    scored = {
        each.id: each
        for each in stored_scores(workspace, "validation").without(calibration.problem_ids).samples
        if (each.is_read & ~each.correct & (each.steps <= MAX_STEPS)).any()
    }
    found = []
    for tree in read_trees_of(workspace.samples("validation"), scored) if scored else []:
        for rollout, sample in zip(tree.rollouts, scored[tree.problem.id].samples, strict=False):
            scores = sample.step_scores(calibration.scoring)
            error = calibration.scoring.first_error(scores)
            if rollout.correct is False and error > 0 and len(scores) <= MAX_STEPS and not sample.unread:
                found.append((min(scores[:error]) - scores[error], tree.problem, rollout.path, scores, error))
        found = [max(found, key=lambda each: each[0])] if found else []
    if not found:
        return []
    [(_, problem, steps, scores, error)] = found
    lines = [
        f"  {score:.2f}  {_shortened(step)}{'    <- first wrong step' if place == error else ''}"
        for place, (step, score) in enumerate(zip(steps, scores, strict=True))
    ]
    question = textwrap.wrap(on_one_line(own_text(problem.question)), WIDTH, max_lines=4, placeholder=" ...")
    heading = "The model's clearest find in a held-out solution that ends wrong:"
    return ["", heading, *(f"  {line}" for line in question), *lines]


def _shortened(step: str) -> str:
    line = on_one_line(strip_blank_lines(own_text(step)))
    return line if len(line) <= WIDTH else f"{line[:WIDTH]} ..."
