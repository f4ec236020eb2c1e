"""The guard against a challenger that gains overall and loses on one slice."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from prmflow.core.progress import counted
from prmflow.evaluation.intervals import ENOUGH_TO_TELL, LEVEL, Bootstrap, is_too_few
from prmflow.evaluation.label_metrics import LABEL_METRICS, evidence_for, paired
from prmflow.evaluation.slices import Slice, column_names, is_measurable, slices_of
from prmflow.evaluation.votes import Outcomes, mixed, outcomes

if TYPE_CHECKING:
    from prmflow.evaluation.gate import ModelScores

MAX_NAMED = 3


class Verdict(NamedTuple):
    objection: str | None
    remark: str
    """What was tested, for a decision with no objection."""


class _Test(NamedTuple):
    part: Slice
    problems: int
    ours: float
    theirs: float
    loss: Bootstrap | Outcomes | None
    """The champion's paired lead. None where the slice is too small, or has only one kind of solution."""


def check_slices(challenger: "ModelScores", champion: "ModelScores", metric: str, names: Sequence[str]) -> Verdict:
    """The slices share one test's chance of a false alarm (Bonferroni), so that more of them refuse no more often."""
    found = list((_on_labels if metric in LABEL_METRICS else _on_samples)(challenger, champion, metric, names))
    for column in column_names(names):
        if all(test.part.column != column for test in found):
            return Verdict(f"nothing that it was judged on has the column {column!r} of registry.guards.slices", "")
    tests = [test for test in found if test.loss]
    worse = [test for test in tests if test.loss and test.loss.lower_bound(LEVEL / len(tests)) > 0]
    if not worse:
        # A large loss shows on a small slice too, but finding none there clears nothing.
        cleared = sum(not is_too_few(test.problems) for test in tests)
        remark = f"It is not measurably worse on any slice ({cleared} tested)." if cleared else ""
        if untested := len(found) - cleared:
            lack = f"under {ENOUGH_TO_TELL} problems are too few to tell, as is only one kind of solution"
            remark += f" {counted(untested, 'slices')} could not be tested: {lack}."
        return Verdict(None, remark.strip())
    worse.sort(key=lambda test: test.ours - test.theirs)
    named = [
        f"{part.column} is {part.value[:60]!r} ({ours:.1%} against {theirs:.1%} on {problems} problems)"
        for part, problems, ours, theirs, _ in worse[:MAX_NAMED]
    ]
    more = f", and on {len(worse) - MAX_NAMED} more" if len(worse) > MAX_NAMED else ""
    return Verdict(f"it is measurably worse than the champion where {' and where '.join(named)}{more}", "")


def _on_labels(
    challenger: "ModelScores", champion: "ModelScores", metric: str, names: Sequence[str]
) -> Iterator[_Test]:
    ours, theirs = (evidence_for(metric, each.solutions) for each in (challenger, champion))
    for part in slices_of(ours, names):
        own = part.of(ours)
        problems = len({each.problem_id for each in own})
        pair = paired(metric, (own, challenger.scoring), (part.of(theirs), champion.scoring))
        if pair and is_measurable(own):
            yield _Test(part, problems, pair[0].value, pair[1].value, pair[1] - pair[0])
        else:
            yield _Test(part, problems, 0, 0, None)


def _on_samples(
    challenger: "ModelScores", champion: "ModelScores", metric: str, names: Sequence[str]
) -> Iterator[_Test]:
    rivals = {each.id: each for each in champion.problems}
    ours = [each for each in mixed(challenger.problems) if each.id in rivals]
    for part in slices_of(ours, names):
        own = outcomes(part.of(ours), metric, challenger.scoring)
        other = outcomes([rivals[each.id] for each in own.problems], metric, champion.scoring)
        loss = other - own if is_measurable(own.problems) else None
        yield _Test(part, len(own), fmean(own.values), fmean(other.values), loss)
