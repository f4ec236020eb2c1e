"""How many reviewed steps a model agrees with, and how the sources of labels conflict."""

import re
import tracemalloc
from collections import Counter

from prmflow.config.model_stages import TrainParams
from prmflow.core.tree import OUTCOME, REVIEW, Label, Tree
from prmflow.evaluation.figures import CorrectionFigures
from prmflow.evaluation.first_errors import measure_corrections, reviewed_logs
from prmflow.model.scores import ScoringConfig
from prmflow.pages.report.health import count_conflicts, count_sources
from support.labelled import saved
from support.scored_logs import log, scored


def test_each_reviewed_step_counts_once_and_neutral_is_not_wrong():
    reviews = [
        log("a", [0.9, 0.2, 0.1, 0.6], labels=[1, 0, None, 0], source=REVIEW),
        log("a", [0.9, 0.7], labels=[1], source=REVIEW),
        log("b", [0.9, 0.9, 0.9, 0.9, 0.1], labels=[None, None, None, None, 0], source=REVIEW),
    ]
    reviews[1].labels += [Label(("0.9", "0.7"), 1, 0, REVIEW, neutral=True), Label(("0.3",), 1, 0, "judge")]
    held_out = [log("c", [1, 1], labels=[1, 0], source=REVIEW), log("d", [1], labels=[1])]
    solutions = scored(*reviewed_logs(reviews), context=4)
    figures = measure_corrections(solutions, held_out, ScoringConfig())
    assert figures == CorrectionFigures(reviewed=5, agreed=3, past_context=1, held_out=2)
    assert measure_corrections(solutions, [], ScoringConfig(threshold=0.65)).agreed == 4
    assert measure_corrections([], held_out[1:], ScoringConfig()) is None


def test_conflicts_are_counted_by_source_across_files(tmp_path):
    steps = ["One.\n", "Two.\n", "Three.\n", "Four."]
    annotated = [log(name, steps, labels=[1, 1, 0.5, 0], source="judge") for name in "ab"]
    imported = [
        log("a", steps, labels=[1, 0, 0, 0]),
        log("c", steps, labels=[0, 0, 0, 0], source=OUTCOME),
        log("a", [step.strip() for step in steps], labels=[1, 0], source=REVIEW),
    ]
    found = count_conflicts([saved(annotated, tmp_path / "labels"), saved(imported, tmp_path / "imported")])
    assert (found.replaced, +found.opposed) == ({"judge": 2, "log": 2}, {"judge": 1})
    assert (found.shared, found.disputed) == ({("judge", "log"): 2}, {("judge", "log"): 1})
    _, *rows = (re.split(r"\s{2,}", line.strip()) for line in found.table().text().splitlines())
    assert [(row[0], row[2]) for row in rows] == [
        ("review and judge", "1"),
        ("review and log", "0"),
        ("judge and log", "1"),
    ]
    assert count_conflicts([tmp_path / "labels"]).table() is None


def test_counting_conflicts_holds_one_problem_at_a_time(tmp_path):
    def peak(problems):
        files = [
            saved([log(n, range(40), labels=[1] * 40, source=source) for n in range(problems)], tmp_path / source)
            for source in ("judge", "log")
        ]
        tracemalloc.start()
        assert count_conflicts(files).shared == {("judge", "log"): 40 * problems}
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert (peak(120) - peak(20)) / (100 * 80) < 30  # Bytes for each label, which is less than its id.


def test_sources_are_counted_with_the_weights_that_training_gives_them():
    counts, params = Counter(), TrainParams(source_weights={"judge": 0.5, "vendor": 2})
    vendor = log("v", [1, 1], labels=[1, 1])
    vendor.problem.extra["source"] = "vendor"
    judged = Tree(log("j", [1]).problem, labels=[Label(("1",), 1, 0, "judge"), Label(("2",), 0, 0, REVIEW)])
    for tree in (vendor, judged, judged):
        count_sources(tree, params, counts)
    assert counts == {("vendor (log)", 2): 2, ("judge", 0.5): 2, (REVIEW, 8): 2}
