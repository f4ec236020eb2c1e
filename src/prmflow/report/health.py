"""What is worth knowing about a run's data, and when it is a warning."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prmflow.core.files import read_json
from prmflow.core.tree import OUTCOME, ROOT, Tree
from prmflow.evaluation.figures import AnswerFigures, StepFigures
from prmflow.evaluation.samples import ProblemSamples
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.context import LONGER_CONTEXT


class Check(NamedTuple):
    title: str
    found: int
    total: int
    limit: float
    """A larger share is a warning."""
    remedy: str

    @property
    def is_warning(self) -> bool:
        return self.found > self.limit * self.total


def count_training(tree: Tree, counts: Counter[str]) -> None:
    root, values = tree.tally(ROOT), [label.value for label in tree.labels]
    if any(rollout.tokens for rollout in tree.rollouts) and root.visits:
        counts.update(problems=1, never=int(not root.wins), always=int(root.wins == root.visits))
    once = sum(label.visits == 1 and label.source != OUTCOME for label in tree.labels)
    counts.update(labels=len(values), wrong=values.count(0), once=once)
    counts.update(outcomes=sum(label.source == OUTCOME for label in tree.labels))


def checks(workspace: Workspace, training: Counter[str], held_out: Sequence[ProblemSamples]) -> list[Check]:
    """Warnings first."""
    found = [*_problems(training, held_out), *_samples(workspace), *_labels(training), *_lengths(workspace)]
    return sorted((each for each in found if each.total), key=lambda each: not each.is_warning)


def _problems(training: Counter[str], held_out: Sequence[ProblemSamples]) -> Iterator[Check]:
    grades = [set(problem.correct.tolist()) for problem in held_out]
    counts = Counter(problems=len(grades), never=grades.count({False}), always=grades.count({True}))
    for name, own, loss in (("Training", training, "give no first errors"), ("Held-out", counts, "show no gain")):
        remedy = f"They {loss}. Check their answers, draw more samples, or use a stronger policy."
        yield Check(f"{name} problems never solved", own["never"], own["problems"], 0.4, remedy)
        remedy = f"They {loss}. Use harder problems, or raise policy.temperature."
        yield Check(f"{name} problems always solved", own["always"], own["problems"], 0.4, remedy)


def _samples(workspace: Workspace) -> Iterator[Check]:
    counts = Counter[str]()
    for split in ("train", "validation", "test", "extra"):
        counts.update(read_json(workspace.metrics(f"generate-{split}")))
    cut = counts["cut"] - counts["cut_by_context"]
    yield Check("Samples cut by the token limit", cut, counts["solutions"], 0.05, "Raise policy.max_tokens.")
    if cut := counts["cut_by_context"]:
        yield Check("Samples cut by the policy's context", cut, counts["solutions"], 0, LONGER_CONTEXT)
    if failed := counts["failed_requests"]:
        remedy = "They are left out. The generate stage's log names their problems."
        yield Check("Requests that gave no sample", failed, failed + counts["solutions"], 0, remedy)
    remedy = "Try the other policy.prompt."
    yield Check("Samples that state no answer", counts["without_answer"], counts["solutions"], 0.1, remedy)
    probes = read_json(workspace.metrics("annotate"))
    timeouts, total = counts["grader_timeouts"] + probes["grader_timeouts"], counts["solutions"] + probes["rollouts"]
    yield Check("Grader time-outs", timeouts, total, 0.01, "Check the answers' form, and the machine's load.")


def _lengths(workspace: Workspace) -> Iterator[Check]:
    remedy = "They have no score. Lower policy.max_tokens, or use a backbone with a longer context."
    answers, steps = AnswerFigures.read(workspace.metrics("evaluate")), StepFigures.read(workspace.metrics("steps"))
    for kind, sets in (
        ("Samples", [(each.past_context or 0, each.problems * each.samples) for each in answers.values()]),
        ("Labelled solutions", [(each.past_context or 0, each.solutions) for each in steps.values()]),
    ):
        if past := sum(past for past, _ in sets):
            yield Check(f"{kind} past the reward model's context", past, sum(total for _, total in sets), 0, remedy)


def _labels(counts: Counter[str]) -> Iterator[Check]:
    total, remedy = counts["labels"], "The model can do well by always saying so. Use problems of mixed difficulty."
    yield Check("Labels that say a step is wrong", counts["wrong"], total, 0.9, remedy)
    yield Check("Labels that say a step can end right", total - counts["wrong"], total, 0.9, remedy)
    remedy = "They hold only that rollout's outcome. Raise annotate.budget, or leave them out with train.min_visits."
    if outcomes := counts["outcomes"]:
        yield Check("Labels that hold only a log's outcome", outcomes, total, 1, "")
    yield Check("Labels that rest on one rollout", counts["once"], total - outcomes, 0.9, remedy)
