"""What the prepare stage found, for its metrics and for the user."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

from prmflow.core.files import Record
from prmflow.core.problem import SPLITS, count_logged
from prmflow.core.progress import counted, listed, note
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.collection import Collection
from prmflow.data.splits import Splits


@dataclass(frozen=True)
class TrainingData:
    """What the data holds for training, besides problems."""

    imported_labels: int
    neutral_labels: int
    widest_pair_gap: float
    """The most that two imported sibling labels differ by."""
    worked_solutions: int
    extra_problems: int = 0
    logs: int = 0

    @classmethod
    def of(cls, splits: Splits) -> Self:
        trees = splits.labelled["train"]
        values = [{label.value for label in siblings} for tree in trees for siblings in tree.siblings()]
        problems = (*splits.problems["train"], *(tree.problem for tree in trees))
        return cls(
            imported_labels=sum(len(tree.labels) for tree in trees),
            neutral_labels=sum(label.neutral for tree in trees for label in tree.labels),
            widest_pair_gap=max((max(each) - min(each) for each in values), default=0),
            worked_solutions=len({problem.id for problem in problems if problem.worked_solution}),
            extra_problems=len(splits.problems["extra"]),
            logs=_logs(trees),
        )


def _logs(trees: Iterable[Tree]) -> int:
    """A review has the shape of a log, and repeats a solution that is counted already."""
    return sum(len(tree.logs) for tree in trees if not _is_review(tree))


def _is_review(tree: Tree) -> bool:
    has_outcome = any(log.correct is not None for log in tree.logs)
    return not has_outcome and {label.source for label in tree.labels} == {REVIEW}


def _outcomes(trees: Iterable[Tree]) -> int:
    return sum(log.correct is not None for tree in trees for log in tree.logs)


def summarise(collection: Collection, splits: Splits, data_folder: str) -> Record:
    """Prints a summary of the data, and returns the prepare stage's metrics."""
    counts = {
        "problems": {name: len(problems) for name, problems in splits.problems.items()},
        "logged_solutions": {name: count_logged(own) for name, own in splits.problems.items()},
        "imported_labels": {name: sum(len(tree.labels) for tree in trees) for name, trees in splits.labelled.items()},
        "logs": {name: _logs(trees) for name, trees in splits.labelled.items()},
        "outcomes": {name: _outcomes(trees) for name, trees in splits.labelled.items()},
        "left_out": {"duplicates": collection.duplicates, **splits.left_out, "unusable_rows": len(collection.skipped)},
    }
    builtin = sum(len(splits.problems[name]) for name in SPLITS) if collection.is_builtin else 0
    for title, figures in counts.items():
        if any(figures.values()):
            note(f"prepare: {title.replace('_', ' ')}: {listed(figures)}.")
    if errored := len(collection.leftovers.errored):
        counts["left_out"]["outcomes_of_errors"] = errored
    collection.leftovers.report()
    over = sum(count for name, count in splits.left_out.items() if name.endswith("over_limit"))
    if over and not collection.is_builtin:
        note(f"warning: prepare.limit leaves out {counted(over, 'problems')}, new ones too. A limit of null uses all.")
    if conflicts := splits.left_out.get("split_conflicts"):
        note(
            f"prepare: left out {counted(conflicts, 'rows')} that would be both trained on and held out, by their "
            "question, their group or their `split`."
        )
    if splits.unmoved:
        note(
            f"warning: splits.lock keeps {counted(splits.unmoved, 'questions')} in another split than the shares, "
            "marks or tasks now ask for. To split all data afresh, raise prepare.split_revision."
        )
    if builtin:
        note(f"prepare: these are prmflow's built-in problems. To use your own, put them into {data_folder}.")
    if not collection.problems and not any(counts["logs"].values()):
        note(
            "prepare: the data holds only step labels, so nothing is sampled, and the model is judged on held-out "
            "labels. prepare.builtin_with_labels would add built-in problems."
        )
    return counts | {"builtin_problems": builtin, "for_training": asdict(TrainingData.of(splits))}
