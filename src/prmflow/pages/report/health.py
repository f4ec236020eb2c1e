"""What a run cost, where its labels come from, and what about its data is worth a warning."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from prmflow.config.model_stages import TrainParams
from prmflow.core.files import read_json
from prmflow.core.problem import SOURCE, Problem
from prmflow.core.progress import clock, counted
from prmflow.core.tree import OUTCOME, REVIEW, ROOT, Tree, parse_tree, step_id
from prmflow.evaluation.figures import FIGURES_FORMAT, AnswerFigures, StepFigures, search_tokens
from prmflow.evaluation.held_out import rating_of
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.tables import Table
from prmflow.sampling.engines import LONGER_CONTEXT
from prmflow.training.objective import label_weight
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace

SOURCE_FIELD = re.compile(rb'"source": ?"(.*?)"')


def costs_table(workspace: Workspace) -> Table:
    table = Table("Stage", "Time of its last run", "Work", "Generated tokens, stored ones included")
    for stage in STAGES:
        timing = workspace.timing(stage)
        time = clock(read_json(timing)["seconds"]) if timing.exists() else "not run here"
        work, tokens = _work(stage.partition("@")[0], workspace.metrics(stage))
        if work:
            table.add(stage, time, work, f"{tokens:,}" if tokens else "")
    return table


def _work(stage: str, file: Path) -> tuple[str, int]:
    """What a stage did, if anything, and the tokens that it generated."""
    metrics = read_json(file, FIGURES_FORMAT)
    match stage:
        case "prepare":
            counts = {"problems": metrics["problems"], "imported labels": metrics["imported_labels"]}
            return ", ".join(f"{total:,} {name}" for name, own in counts.items() if (total := sum(own.values()))), 0
        case "generate" if metrics["solutions"]:
            return f"{metrics['solutions']:,} solutions", metrics["tokens"]
        case "annotate" if metrics["rollouts"] or metrics.get("labels"):
            work = f"{metrics['rollouts']:,} rollouts, {metrics.get('labels', 0):,} labels"
            return work, metrics["tokens"] + metrics["judge_tokens"]
        case "train" if "layer" in metrics:
            return f"{metrics['tokens_per_epoch']:,} tokens, for a head on layer {metrics['layer']}", 0
        case "train":
            return f"{metrics['steps']:,} steps, {metrics['tokens_per_epoch']:,} tokens an epoch", 0
        case "evaluate" if sets := AnswerFigures.read(file).values():
            return counted(sum(each.problems for each in sets), "problems reported on"), 0
        case "search":
            sets = AnswerFigures.read(file).values()
            searches = sum(each.problems * len(each.searches) for each in sets)
            return f"{searches:,} searches" if searches else "", search_tokens(sets)
    return "", 0


def count_sources(tree: Tree, params: TrainParams, counts: Counter[tuple[str, float]]) -> None:
    """By source and weight. A weight that the data's `source` column sets has a row of its own."""
    own = Counter(label.source for label in tree.labels)
    for source, label in {label.source: label for label in tree.labels}.items():
        weight = label_weight(tree, label, params)
        name = source if weight == params.weight_of(source) else f"{tree.problem.extra.get(SOURCE)} ({source})"
        counts[name, weight] += own[source]


def sources_table(counts: Counter[tuple[str, float]]) -> Table:
    table = Table("Source", "Training labels", "Weight")
    for (source, weight), count in counts.most_common():
        table.add(source, f"{count:,}", f"{weight:g}")
    return table


@dataclass
class Conflicts:
    replaced: Counter[str] = field(default_factory=Counter)
    """The labels that reviews replaced, by their source."""
    opposed: Counter[str] = field(default_factory=Counter)
    """Those of them that called a step wrong where the review did not, or the reverse."""
    shared: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The steps with no review that two sources both label."""
    disputed: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Those of them that one calls wrong and the other does not."""

    def table(self) -> Table | None:
        table = Table("Conflicts", "Labelled by both", "One says wrong, and the other not", "Trained on")
        for source, count in self.replaced.most_common():
            table.add(f"review and {source}", counted(count, "labels"), f"{self.opposed[source]:,}", "the review")
        for pair, count in self.shared.most_common():
            kept = " and ".join(source for source in pair if source != OUTCOME) if OUTCOME in pair else "both"
            table.add(" and ".join(pair), counted(count, "steps"), f"{self.disputed[pair]:,}", kept)
        return table if self.replaced or self.shared else None


def count_conflicts(files: Sequence[Path]) -> Conflicts:
    conflicts = Conflicts()
    for trees in _problems_of_several_sources(files):
        steps = defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list))
        for tree in trees:
            for label in tree.labels:
                steps[step_id(tree.problem, label.node)][label.source].append(rating_of(label) < 0)
        for is_wrong in steps.values():
            if review := is_wrong.pop(REVIEW, None):
                for source, own in is_wrong.items():
                    conflicts.replaced[source] += len(own)
                    conflicts.opposed[source] += own.count(not review[-1])
                continue
            for first, second in combinations(sorted(is_wrong), 2):
                conflicts.shared[first, second] += 1
                conflicts.disputed[first, second] += len({*is_wrong[first], *is_wrong[second]}) > 1
    return conflicts


def _problems_of_several_sources(files: Sequence[Path]) -> Iterator[list[Tree]]:
    """One problem's trees at a time, from all files. Of the others, only the places of their lines are in memory."""
    places, sources = defaultdict(list), defaultdict[str, set[bytes]](set)
    with ExitStack() as stack:
        for file in (stack.enter_context(path.open("rb")) for path in files):
            offset = len(file.readline())  # The first line gives the format.
            for line in file:
                if found := set(SOURCE_FIELD.findall(line)):
                    problem, _ = json.JSONDecoder().raw_decode(line.decode(), line.index(b"{", 1))
                    places[key := Problem(**problem).id].append((file, offset))
                    sources[key] |= found
                offset += len(line)
        for key in (key for key, own in sources.items() if len(own) > 1):
            trees = []
            for file, offset in places[key]:
                file.seek(offset)
                trees.append(parse_tree(file.readline()))
            yield trees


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
