"""Running the chosen annotator on one tree."""

from prmflow.annotators.adaptive import adaptive
from prmflow.annotators.annotation import Annotation, Annotator, Models
from prmflow.annotators.labellers import consensus, judge, teacher
from prmflow.annotators.mcts import mcts
from prmflow.annotators.monte_carlo import every_step, outcome
from prmflow.annotators.mutation import mutants_of_right_solutions, mutation
from prmflow.annotators.omegaprm import omegaprm
from prmflow.annotators.selection import select
from prmflow.config.annotation import Annotate
from prmflow.core.plugins import load_plugin
from prmflow.core.tree import Tree

ANNOTATORS: dict[str, Annotator] = {
    each.__name__: each for each in (omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation)
}


def passes_filter(tree: Tree, params: Annotate) -> bool:
    if params.method == "mutation" and not params.needs_mixed_samples:
        return bool(tree.problem.worked_solution)
    if not params.needs_mixed_samples:
        # Rollouts say nothing without a gold answer.
        return bool(tree.rollouts) and bool(tree.problem.answer or not params.needs_rollouts)
    verdicts = {each.correct for each in tree.rollouts}
    if params.cut_rollouts == "wrong" and any(each.end == "cut" for each in tree.rollouts):
        verdicts.add(False)
    return verdicts >= {True, False}


async def annotate_tree(tree: Tree, models: Models, params: Annotate) -> Annotation:
    """The result's `tree` is `tree`, grown and labelled."""
    annotator = ANNOTATORS.get(params.method) or load_plugin(params.method, "annotate.method")
    annotation = Annotation(tree, models, params)
    if passes_filter(tree, params):
        annotation.solutions = await select(
            tree.problem, annotation.solutions, models.selector, params.select, annotation.counts
        )
        # Solutions that share a prefix give its label more than once.
        annotation.tree.labels = list(dict.fromkeys(await annotator(annotation, params)))
    if params.mutation.right_solutions and params.method != "mutation" and not models.sandbox:
        annotation.tree.labels += mutants_of_right_solutions(annotation, params.mutation)
    labels = annotation.tree.labels
    annotation.counts.update(
        problems=1,
        labelled_problems=int(bool(labels)),
        labels=len(labels),
        labels_seen_once=sum(label.visits == 1 for label in labels),
    )
    return annotation
