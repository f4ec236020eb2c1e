"""First errors in ProcessBench's GSM8K solutions, by what a head learns from, in a `verifier` workspace.

- `labels` is the workspace's own model.
- `no_human_label` learns from the workspace's outcomes and mutants alone.
- `own_outcomes` learns from ProcessBench's final answers, as from a team's logs, in five folds by problem. Published
  models never see such solutions, so this figure does not compare with theirs.

Each head is read at the threshold that its training saved. `outcome_auc` is of whole replies, and
`outcome_auc_of_steps` is the same without `finished`.
"""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import harness
from public import public_file
from sklearn.metrics import roc_auc_score

from prmflow.config.hub import pinned_backbone
from prmflow.config.model_stages import TrainParams
from prmflow.core.files import Record
from prmflow.core.labels import LabelledSolution, merged, whole_solution, with_outcome_labels
from prmflow.core.problem import Problem
from prmflow.core.tree import LOG, MUTATION, Tree
from prmflow.data.sources import read_file
from prmflow.data.step_labels import read_processbench
from prmflow.evaluation.held_out import labelled_solutions, measured_part, with_scores
from prmflow.evaluation.step_metrics import first_error_f1, first_error_threshold, hits, step_auc
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import Head, StoredScorer, load_head
from prmflow.training.frozen.training_set import FOLDS, build_examples
from prmflow.workspace.folder import Workspace

Scored = list[tuple[LabelledSolution, StepProbabilities, ScoringConfig]]
ROWS = ("labels", "no_human_label", "own_outcomes")


def scored_by(head: Head, scoring: ScoringConfig, store: FeatureStore, solutions: Sequence[LabelledSolution]) -> Scored:
    found = StoredScorer(store, head).probabilities((each.problem.question, each.steps) for each in solutions)
    return [(each, own, replace(scoring, aggregation="min")) for each, own in zip(solutions, found, strict=True)]


def trained(trees: Iterable[Tree], store: FeatureStore, params: TrainParams) -> tuple[Head, ScoringConfig]:
    fitted = fit_head(store, build_examples(trees, store, params), params)
    return fitted.head, fitted.scoring


def as_logs(trees: Iterable[Tree]) -> list[Tree]:
    """With outcomes, and no step label."""
    logs = (
        Tree(
            Problem(tree.problem.question, ""), [whole_solution(each.path, LOG, each.correct) for each in tree.rollouts]
        )
        for tree in trees
        if tree.rollouts
    )
    return sorted(map(with_outcome_labels, merged(logs)), key=lambda tree: tree.problem.id)


def measure(scored: Scored) -> Record:
    """The folds' heads have thresholds of their own, so each score is first divided by twice its head's."""
    solutions, scoring = [], ScoringConfig(threshold=0.5)
    for each, own, saved in scored:
        scores = [score / (2 * saved.threshold) for score in own.positive[: len(measured_part(each)[1])]]
        solutions.append(with_scores(each, StepProbabilities(scores, [])))
    best = replace(scoring, threshold=first_error_threshold(solutions, scoring) or 0.5)
    metrics = {"f1": first_error_f1(solutions, scoring), "step_auc": step_auc(solutions, scoring)}
    metrics["f1_at_best_threshold"] = first_error_f1(solutions, best)
    figures = {key: value for name, own in metrics.items() if own for key, value in own.estimate().named(name).items()}
    (wrong, found), (sound, cleared) = hits(solutions, scoring).sum(0).tolist()
    passed = [each.rollout and each.rollout.correct for each, _, _ in scored]
    for name, is_whole in (("outcome_auc", True), ("outcome_auc_of_steps", False)):
        figures[name] = roc_auc_score(passed, [saved.read(own, is_whole=is_whole).score for _, own, saved in scored])
    return figures | {"errors_found": found / wrong, "correct_passed": cleared / sound}


def compare(arguments: argparse.Namespace) -> Record:
    workspace, figures = Workspace(arguments.workspace.resolve()), Record()
    cases = [read_processbench(row.fields) for row in read_file(public_file("processbench/gsm8k.json"))]
    solutions = labelled_solutions(cases)
    with workspace.locked():
        params, scoring = pinned_backbone(workspace.params().train), ScoringConfig.load(workspace.weights)
        params = params.model_copy(update={"loss": arguments.loss or params.loss})
        store = FeatureStore(workspace.features, params, scoring)
        if "labels" in arguments.rows:
            figures["labels"] = measure(scored_by(load_head(workspace.weights), scoring, store, solutions))
        if "no_human_label" in arguments.rows:
            trees = list(workspace.training_trees())
            trees = [
                *(tree for tree in trees if tree.source == MUTATION),
                *as_logs(tree for tree in trees if tree.logs),
            ]
            figures["no_human_label"] = measure(scored_by(*trained(trees, store, params), store, solutions))
        if "own_outcomes" in arguments.rows:
            logs, scored = as_logs(cases), Scored()
            for fold in range(FOLDS):
                unseen = {tree.problem.id for tree in logs if int(tree.problem.place("benchmark") * FOLDS) == fold}
                head = trained((tree for tree in logs if tree.problem.id not in unseen), store, params)
                scored += scored_by(*head, store, [each for each in solutions if each.problem.id in unseen])
            figures["own_outcomes"] = measure(scored)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --preset verifier`, and trained.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--loss", help="For the heads that are fitted here. Default: the workspace's.")
    harness.run(parser, compare)
