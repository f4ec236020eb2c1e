"""Running the chosen annotator over the training trees and logs, on the problems and solutions that it should label."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prmflow.annotators.annotator import Annotation, Models, get_annotator
from prmflow.annotators.budget import BudgetedJudge
from prmflow.annotators.labellers import finished
from prmflow.annotators.mutation import mutants_of_right_solutions
from prmflow.config.data_stages import AnnotateParams, Select
from prmflow.core.concurrency import for_each
from prmflow.core.errors import InputError
from prmflow.core.labels import reviewed_steps
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress, listed
from prmflow.core.tree import OUTCOME, Node, Rollout, Tree, nodes_on, read_trees, step_id
from prmflow.model.scores import Scorer


async def annotate_trees(
    trees: Iterable[Tree],
    eligible: int,
    models: Models,
    params: AnnotateParams,
    write: Callable[[Tree], object],
    concurrency: int,
    judge: BudgetedJudge | None = None,
) -> Counter[str]:
    """Writes each tree, grown and labelled, in the order given. Returns the counts for the stage's metrics."""
    annotator, counts = get_annotator(params), Counter(rollouts=0, tokens=0)

    async def label(tree: Tree) -> Tree:
        annotation = await annotate_tree(tree, models, params, progress.advance if annotator.needs_rollouts else None)
        counts.update(annotation.counts)
        is_counted = is_eligible(tree, params)
        if annotator.needs_rollouts:
            progress.total -= annotation.budget if is_counted else 0
        else:
            progress.advance(is_counted)
        if judge and is_counted:
            judge.keep_verdicts(annotation.tree, finished(annotation.solutions))
        return annotation.tree

    work = (eligible * params.budget, "rollouts") if annotator.needs_rollouts else (eligible, "problems")
    with Progress("annotate", *work) as progress:
        await for_each(trees, label, write, concurrency)
        if judge:
            judge.report(counts)
        # Training may have other labels, such as the logs' outcomes.
        is_skipped = counts["solutions_over_judge_budget"] or counts["logs_too_long"]
        if eligible and not counts["labels"] and (counts["solutions_without_verdict"] or not is_skipped):
            raise InputError(f"{params.method} labelled no step ({listed(counts)}). {annotator.remedy}")
    return counts


async def annotate_tree(
    tree: Tree, models: Models, params: AnnotateParams, on_rollouts: Callable[[int], object] | None = None
) -> Annotation:
    """Labels one problem. The returned annotation's `tree` has the new rollouts and the labels."""
    annotator, annotation = get_annotator(params), Annotation(tree, models, params, on_rollouts)
    if is_eligible(tree, params):
        annotation.solutions = await select(
            tree.problem, annotation.solutions, models.selector, params.select, annotation.counts
        )
        # Solutions that share a prefix give its label more than once.
        annotation.tree.labels = list(dict.fromkeys(await annotator.label(annotation, params)))
    if params.mutation.right_solutions and not annotator.needs_reference and not tree.logs:
        annotation.tree.labels += await asyncio.to_thread(mutants_of_right_solutions, annotation, params.mutation)
    labels = annotation.tree.labels
    annotation.counts.update(
        problems=1,
        labelled_problems=int(bool(labels)),
        labels=len(labels),
        labels_seen_once=sum(label.visits == 1 for label in labels),
    )
    return annotation


async def tell_judge(
    judge: BudgetedJudge, trees: Iterable[Tree], models: Models, params: AnnotateParams, concurrency: int
) -> None:
    """Tells the judge of every solution that it will be asked about, so that it can share out its budget."""

    async def tell(tree: Tree) -> None:
        solutions = Annotation(tree, models, params).solutions
        chosen = await select(tree.problem, solutions, models.selector, params.select, Counter())
        judge.expect(tree.problem, finished(chosen))

    await for_each((tree for tree in trees if is_eligible(tree, params)), tell, lambda _: None, concurrency)


def is_eligible(tree: Tree, params: AnnotateParams) -> bool:
    """Whether the annotator can learn anything from this problem."""
    annotator = get_annotator(params)
    if annotator.filters_problems(params):
        verdicts = {each.correct for each in tree.rollouts}
        if params.cut_rollouts == "wrong" and any(each.end == "cut" for each in tree.rollouts):
            verdicts.add(False)
        return verdicts >= {True, False}
    if annotator.needs_reference:
        return bool(tree.problem.worked_solution)
    # Rollouts say nothing without a gold answer.
    return bool(tree.rollouts) and bool(tree.problem.answer or not annotator.needs_rollouts)


def count_eligible(trees: Iterable[Tree], params: AnnotateParams, must_label: bool) -> int:
    eligible = [is_eligible(tree, params) for tree in trees]
    if must_label and eligible and not any(eligible) and not get_annotator(params).needs_reference:
        raise InputError(
            "No training problem has both a right and a wrong solution, or a gold answer to tell them by, so no step "
            "can be labelled. Raise generate.samples.train or policy.temperature, or use problems that the policy "
            "solves only sometimes."
        )
    return sum(eligible)


async def select(
    problem: Problem, solutions: list[Rollout], selector: Scorer | None, params: Select, counts: Counter[str]
) -> list[Rollout]:
    """`active` is the mix of Lightman et al. (2023): the most convincing wrong answers, then the best of the rest."""
    if params.method == "all":
        return solutions
    distinct = finished(solutions)
    if params.method == "uniform":
        return random.Random(problem.id).sample(distinct, min(params.solutions, len(distinct)))
    assert selector is not None
    all_scored = await asyncio.gather(*(selector.score(problem.question, each.path) for each in distinct))
    pairs = list(zip(all_scored, distinct, strict=True))
    counts += Counter("solutions_past_context" for scored in all_scored if scored.score is None)
    ranked = [each for _, each in sorted(pairs, key=lambda pair: pair[0].score or 0.0, reverse=True)]
    wrong = [each for each in ranked if each.correct is False][: round(params.wrong_share * params.solutions)]
    return wrong + [each for each in ranked if each not in wrong][: params.solutions - len(wrong)]


def logs_to_label(imported: Path, has_verdict: Callable[[Problem, Node], bool]) -> Iterator[Tree]:
    """Trees with no labels, of the logs that have no step label of the team's or a reviewer's.

    A log that was reviewed after it was judged stays, so that correcting one step does not lose the others' labels.
    """
    problems, reviewed = reviewed_steps([imported])
    for tree in read_trees(imported):
        problem, logs = tree.problem, []
        labelled = {label.node for label in tree.labels if label.source != OUTCOME} if tree.logs else set()
        for log in tree.logs:
            nodes = nodes_on(log.path)
            is_reviewed = problem.id in problems and any(step_id(problem, node) in reviewed for node in nodes)
            if labelled.isdisjoint(nodes) and (not is_reviewed or has_verdict(problem, log.path)):
                logs.append(log)
        if logs:
            yield Tree(problem, logs)
