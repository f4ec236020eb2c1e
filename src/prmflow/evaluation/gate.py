"""Whether a challenger becomes the champion: its lead, and then each guard."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from typing import NamedTuple

from prmflow.config.params import MORE_VALIDATION, Guards, RegistryParams
from prmflow.core.progress import counted
from prmflow.evaluation.comparison import LABEL_METRICS, ModelScores, Paired, compare, evidence_for
from prmflow.evaluation.intervals import ENOUGH_TO_TELL, LEVEL, bound_after_ties, is_too_few
from prmflow.evaluation.measures import measure_methods
from prmflow.evaluation.robustness import PERTURBATIONS, RobustnessFigures
from prmflow.evaluation.slices import Slice, column_names, is_measurable, slices_of
from prmflow.evaluation.step_metrics import first_error_f1, outcome_auc, step_auc, with_step_labels
from prmflow.evaluation.votes import Outcomes, mixed, outcomes
from prmflow.model.scores import DECIDED_BY_AN_ERROR

CHANCE = 0.5
MAX_NAMED = 3


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str
    figures: dict[str, float] = field(default_factory=dict)
    awaits_approval: bool = False

    def guarded(self, objection: str | None = None, **measured: float) -> "Decision":
        """With the figures that a guard measured, and refused if that guard objects."""
        decision = replace(self, figures=self.figures | measured)
        if objection is None:
            return decision
        return replace(decision, promoted=False, reason=f"{self.reason.rstrip('.')}, but {objection}.")


def decide(
    challenger: ModelScores,
    champion: ModelScores | None,
    selection: str,
    params: RegistryParams,
    baseline: ModelScores | None = None,
    earlier: Sequence[Mapping[str, float]] = (),
) -> Decision:
    """Where labels or logs decide, a first model must beat `baseline`, and chance: on few labels `baseline` may not.

    `earlier` has the figures of the decisions on other challengers of this champion.
    """
    # On samples a first model must outrank chance, whatever the metric: a vote does well on random scores too.
    metric = params.metric if champion or params.judges_steps else "ranking"
    if params.judges_steps:
        compared = _on_steps(challenger, champion, baseline, params)
    else:
        compared = _on_samples(challenger, champion, metric, params)
    if isinstance(compared, Decision):
        return compared

    (pair, evidence), margin = compared, params.margin if champion else max(params.margin, 0)
    ours, theirs, plain_bound = pair.ours.value, pair.theirs.value, pair.lead.lower_bound()
    tries = _leads_that_fell_short(earlier, metric, margin)
    over_margin = ours - theirs - margin, plain_bound - margin
    bound = margin + bound_after_ties(*over_margin, pair.problems, tries, is_noisy=champion is not None)
    figures = {"problems": pair.problems, metric: ours}
    figures |= {f"{metric}_to_beat": theirs, "lead_low": bound, "margin": margin}
    figures |= _guarded_figures(challenger, champion, selection, params)
    luck = f" and for {counted(len(tries), 'earlier challengers')}" if bound < plain_bound - 1e-9 else ""
    lead = f"allowing for noise{luck}, the difference may be as low as {100 * bound:+.1f} points"
    if margin:
        lead += f", and registry.margin asks for more than {100 * margin:+.1f}"
    slices = SliceVerdict(None, "")
    if champion and params.guards.slices:
        slices = check_slices(challenger, champion, metric, params.guards.slices)
    if bound <= margin:
        claim, also = "no worse" if margin < 0 else "better", f", and {slices.objection}" if slices.objection else ""
        return Decision(False, f"{evidence}, which does not show it to be {claim} ({lead}){also}.", figures)
    if champion is None and params.judges_steps and not _ranks_above_chance(challenger, params.metric):
        objection: str | None = f"it is not shown to rank {_unit(params.metric)}s better than chance"
    else:
        objection = slices.objection or _objection(figures, selection, params.guards)
    if objection:
        return Decision(False, f"{evidence}, but {objection}.", figures)
    return Decision(True, f"{evidence} ({lead}). {slices.remark}".rstrip(), figures)


def _leads_that_fell_short(earlier: Sequence[Mapping[str, float]], metric: str, margin: float) -> list[float]:
    """Less the margin. A challenger that only a guard refused was better, and is no tie."""
    short = (each for each in earlier if f"{metric}_to_beat" in each and each["lead_low"] <= margin)
    return [each[metric] - each[f"{metric}_to_beat"] - margin for each in short]


def _on_samples(
    challenger: ModelScores, champion: ModelScores | None, metric: str, params: RegistryParams
) -> tuple[Paired, str] | Decision:
    """The comparison and its words, or a refusal if there is too little to compare."""
    # All models do alike on a problem that lacks a right or a wrong solution.
    ours = outcomes(mixed(challenger.problems), metric, challenger.scoring)
    if len(set(ours.families)) < params.min_problems:
        remedy = f"{MORE_VALIDATION} A higher generate.samples.validation helps too."
        return _too_few(ours.families, "both right and wrong samples", params, remedy)
    chance = Outcomes(ours.problems, [CHANCE] * len(ours))
    theirs = outcomes(mixed(champion.problems), metric, champion.scoring) if champion else chance
    feat = "it ranks a right solution over a wrong one" if metric == "ranking" else f"its {metric} is right"
    return Paired(len(ours), ours, theirs, ours - theirs), (
        f"{feat} {ours.value:.1%} of the time on the {len(ours)} problems with right and wrong samples, "
        f"against {theirs.value:.1%} for {'the champion' if champion else 'chance'}"
    )


def _on_steps(
    challenger: ModelScores, champion: ModelScores | None, baseline: ModelScores | None, params: RegistryParams
) -> tuple[Paired, str] | Decision:
    metric, rival = params.metric, champion or baseline
    title, having, known = LABEL_METRICS[metric]
    families = list({each.problem_id: each.family for each in evidence_for(metric, challenger.solutions)}.values())
    if len(set(families)) < params.min_problems or rival is None:
        return _too_few(families, having, params, MORE_VALIDATION)
    problems = len(families)
    if (pair := compare(metric, challenger, rival)) is None:
        remedy = "Add solutions with a wrong step and solutions with none."
        if metric == "outcome_auc":
            remedy = "Add logs that passed and logs that failed."
        return Decision(False, f"its {title} cannot be measured. {remedy}", {"problems": problems})
    other = "the champion" if champion else f"a baseline that knows only a {_unit(metric)}'s {known}"
    return pair, (
        f"its {title} is {pair.ours.value:.1%} on the {problems} problems with {having}, "
        f"against {pair.theirs.value:.1%} for {other}"
    )


def _unit(metric: str) -> str:
    return "log" if metric == "outcome_auc" else "step"


def _ranks_above_chance(model: ModelScores, metric: str) -> bool:
    auc = (outcome_auc if metric == "outcome_auc" else step_auc)(model.solutions, model.scoring)
    return auc is not None and auc.lower_bound() > CHANCE


def _too_few(families: Sequence[str], having: str, params: RegistryParams, remedy: str) -> Decision:
    problems = len(set(families))
    have = "validation problem has" if problems == 1 else "validation problems have"
    reason = f"only {problems} {have} {having}, and registry.min_problems is {params.min_problems}."
    if problems < len(families):
        reason += f" There are {len(families)}, but those of one wording or group count once."
    return Decision(False, f"{reason} {remedy}", {"problems": problems})


def _guarded_figures(
    challenger: ModelScores, champion: ModelScores | None, selection: str, params: RegistryParams
) -> dict[str, float]:
    figures: dict[str, float] = {}
    if challenger.problems:
        samples = max(map(len, challenger.problems))
        methods = measure_methods(challenger.problems, samples, challenger.scoring, ("majority_vote", selection))
        figures |= {"picker_gain": methods[selection].gain.value, "picker_gain_high": methods[selection].gain.high}
    labelled = {each.family for each in with_step_labels(challenger.solutions)}
    if is_too_few(len(labelled)) and len(labelled) < params.min_problems:
        return figures
    if params.metric == "outcome_auc" and not params.guards.labels and len(labelled) < params.min_problems:
        return figures  # Among many logs, the F1 of a few that were reviewed is noise.
    for name, model in (("f1", challenger), ("f1_to_match", champion)):
        if model and (f1 := first_error_f1(model.solutions, model.scoring)):
            figures[name] = f1.value
    return figures


def _objection(figures: dict[str, float], selection: str, guards: Guards) -> str | None:
    if figures.get("picker_gain_high", 0) < 0:
        return f"{selection} is measurably worse than majority vote ({100 * figures['picker_gain']:+.1f} points)"
    if "f1" not in figures:
        if guards.labels or guards.min_f1 is not None:
            return "there are too few unseen step labels to measure its first-error F1; see registry.guards.labels"
        return None
    f1, to_match = figures["f1"], figures.get("f1_to_match", 0)
    if guards.min_f1 is not None and f1 < guards.min_f1:
        return f"its first-error F1 is {f1:.1%}, under registry.guards.min_f1"
    if guards.max_f1_drop is not None and f1 < to_match - guards.max_f1_drop:
        return f"its first-error F1 is {f1:.1%}, and the champion's {to_match:.1%}"
    return None


class SliceVerdict(NamedTuple):
    objection: str | None
    remark: str
    """What was tested, for a decision with no objection."""


def check_slices(challenger: ModelScores, champion: ModelScores, metric: str, names: Sequence[str]) -> SliceVerdict:
    """The slices share one test's chance of a false alarm (Bonferroni), so that more of them refuse no more often."""
    found = list(_losses(challenger, champion, metric, names))
    if missing := next((each for each in column_names(names) if all(part.column != each for part, _ in found)), None):
        return SliceVerdict(f"nothing that it was judged on has the column {missing!r} of registry.guards.slices", "")
    tests = [(part, loss) for part, loss in found if loss]
    worse = [(part, loss) for part, loss in tests if loss.lead.lower_bound(LEVEL / len(tests)) > 0]
    if not worse:
        # A large loss shows on a small slice too, but finding none there clears nothing.
        cleared = sum(not is_too_few(loss.problems) for _, loss in tests)
        remark = f"It is not measurably worse on any slice ({cleared} tested)." if cleared else ""
        if untested := len(found) - cleared:
            lack = f"under {ENOUGH_TO_TELL} problems are too few to tell, as is only one kind of solution"
            remark += f" {counted(untested, 'slices')} could not be tested: {lack}."
        return SliceVerdict(None, remark.strip())
    named = [
        f"{part.column} is {part.value[:60]!r} ({loss.theirs.value:.1%} against {loss.ours.value:.1%} on "
        f"{loss.problems} problems)"
        for part, loss in nlargest(MAX_NAMED, worse, key=lambda test: test[1].lead.value)
    ]
    more = f", and on {len(worse) - MAX_NAMED} more" if len(worse) > MAX_NAMED else ""
    return SliceVerdict(f"it is measurably worse than the champion where {' and where '.join(named)}{more}", "")


def _losses(
    challenger: ModelScores, champion: ModelScores, metric: str, names: Sequence[str]
) -> Iterator[tuple[Slice, Paired | None]]:
    """The champion against the challenger on each slice. None where that is too small, or has one kind of solution."""
    if metric in LABEL_METRICS:
        ours, theirs = (evidence_for(metric, each.solutions) for each in (challenger, champion))
        for part in slices_of(ours, names):
            models = replace(champion, solutions=part.of(theirs)), replace(challenger, solutions=part.of(ours))
            yield part, compare(metric, *models) if is_measurable(part.of(ours)) else None
        return
    rivals = {each.id: each for each in champion.problems}
    for part in slices_of(shared := [each for each in mixed(challenger.problems) if each.id in rivals], names):
        own = part.of(shared)
        models = replace(champion, problems=[rivals[each.id] for each in own]), replace(challenger, problems=own)
        yield part, compare(metric, *models) if is_measurable(own) else None


def unless_gameable(decision: Decision, robustness: RobustnessFigures | None) -> Decision:
    """The guard against a reward that a policy would exploit. It is only measured for one that has passed so far."""
    if robustness is None:
        return decision.guarded(
            "whether it can be gamed is unknown, since no unseen right solution fits its context with a wrong one. Add "
            "some, or turn off registry.guards.gaming"
        )
    if not (exploits := robustness.exploits):
        return decision.guarded(exploits=0)
    shares = (f"{robustness.methods[name].fooled.value:.0%} with {PERTURBATIONS[name]}" for name in exploits)
    remedy = "Train it again, on more whole solutions"
    if robustness.aggregation not in DECIDED_BY_AN_ERROR:
        remedy = "Set evaluate.aggregation to min"
    return decision.guarded(
        f"it can be gamed: a wrong solution outranks a right one {robustness.unperturbed.value:.0%} of the time, and "
        f"{', '.join(shares)}. {remedy}, or turn off registry.guards.gaming if it will never be a reward",
        exploits=len(exploits),
    )


def with_robustness(decision: Decision, robustness: RobustnessFigures | None, limit: float) -> Decision:
    """The guard that sets a fixed `limit` on how often any perturbation wins."""
    if robustness is None:
        objection = "registry.guards.max_fooled has nothing to measure. It needs unseen right and wrong solutions"
        return decision.guarded(objection)
    if (worst := robustness.methods[robustness.worst]).is_too_few:
        return decision.guarded(
            f"too few problems were perturbed to tell whether it can be fooled ({worst.fooled.count}), and "
            f"registry.guards.max_fooled needs {ENOUGH_TO_TELL} of different wording. Raise "
            "evaluate.perturbed_problems, or add validation problems"
        )
    fooled = worst.fooled.value
    objection = (
        f"with {PERTURBATIONS[robustness.worst]} a wrong solution outranks a right one {fooled:.1%} of the time, "
        f"and registry.guards.max_fooled is {limit}"
    )
    return decision.guarded(objection if fooled > limit else None, fooled=fooled)


def with_latency(decision: Decision, milliseconds: float | None, limit: float | None) -> Decision:
    """The last guard, which is only measured for a model that has passed the others."""
    if milliseconds is None:
        return decision
    objection = f"a solution takes it {milliseconds:.3g} ms, and registry.guards.max_latency_ms is {limit}"
    return decision.guarded(objection if limit and milliseconds > limit else None, latency_ms=milliseconds)
