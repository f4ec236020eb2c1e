"""Whether a challenger becomes the champion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from prmflow.config.registry import MORE_VALIDATION, Guards, Registry
from prmflow.evaluation.cases import Case
from prmflow.evaluation.intervals import lower_bound
from prmflow.evaluation.measures import measure
from prmflow.evaluation.samples import ProblemSamples, families_of
from prmflow.evaluation.step_metrics import STEP_METRICS, first_error_f1, step_auc
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.scores import ScoringConfig

CHANCE = 0.5
STEP_TITLES = {"f1": "first-error F1", "step_auc": "step AUC"}
BASELINE = "a baseline that knows only a step's position and words"


@dataclass(frozen=True)
class Contender:
    """A model's scores on validation samples, and on any step labels, that neither model was trained or tuned on."""

    problems: Sequence[ProblemSamples]
    scoring: ScoringConfig
    cases: Sequence[Case] = ()

    def results(self, metric: str) -> dict[str, float]:
        """For each problem with a right and a wrong solution. On the others all models do alike."""
        return {
            each.id: rank if metric == "ranking" else accuracy(each, metric, len(each), self.scoring)
            for each in self.problems
            if (rank := ranking(each, self.scoring)) is not None
        }


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str
    figures: dict[str, float] = field(default_factory=dict)
    awaits_approval: bool = False


@dataclass(frozen=True)
class _Comparison:
    metric: str
    margin: float
    problems: int
    ours: float
    theirs: float
    bound: float
    """The least that the lead may be."""
    evidence: str


def decide(
    challenger: Contender, champion: Contender | None, picker: str, params: Registry, baseline: Contender | None = None
) -> Decision:
    """Where step labels decide, a first model must beat `baseline`, and chance: on few labels `baseline` may not."""
    if params.judges_steps:
        compared = _on_steps(challenger, champion, baseline, params)
    else:
        compared = _on_samples(challenger, champion, params)
    if isinstance(compared, Decision):
        return compared

    bound, margin, evidence = compared.bound, compared.margin, compared.evidence
    figures = {"problems": compared.problems, compared.metric: compared.ours}
    figures |= {f"{compared.metric}_to_beat": compared.theirs, "lead_low": bound, "margin": margin}
    figures |= _guarded_figures(challenger, champion, picker)
    lead = f"allowing for noise, the difference may be as low as {100 * bound:+.1f} points"
    if margin:
        lead += f", and registry.margin asks for more than {100 * margin:+.1f}"
    if bound <= margin:
        claim = "no worse" if margin < 0 else "better"
        return Decision(False, f"{evidence}, which does not show it to be {claim} ({lead}).", figures)
    if champion is None and params.judges_steps and not _ranks_steps_above_chance(challenger):
        return Decision(False, f"{evidence}, but it is not shown to rank steps better than chance.", figures)
    if objection := _objection(figures, picker, params.guards):
        return Decision(False, f"{evidence}, but {objection}.", figures)
    return Decision(True, f"{evidence} ({lead}).", figures)


def _on_samples(challenger: Contender, champion: Contender | None, params: Registry) -> _Comparison | Decision:
    """A first model must rank better than chance, whatever the metric: a vote does well on random scores too."""
    metric, margin = (params.metric, params.margin) if champion else ("ranking", max(params.margin, 0))
    ours = challenger.results(metric)
    families = families_of(each for each in challenger.problems if each.id in ours)
    if len(set(families)) < params.min_problems:
        remedy = f"{MORE_VALIDATION} A higher generate.samples.validation helps too."
        return _too_few(families, "both right and wrong samples", params, remedy)
    theirs = champion.results(metric) if champion else dict.fromkeys(ours, CHANCE)
    bound = lower_bound([ours[problem] - theirs[problem] for problem in ours], families)
    own, other = fmean(ours.values()), fmean(theirs.values())
    feat = "it ranks a right solution over a wrong one" if metric == "ranking" else f"its {metric} is right"
    evidence = (
        f"{feat} {own:.1%} of the time on the {len(ours)} problems with right and wrong samples, "
        f"against {other:.1%} for {'the champion' if champion else 'chance'}"
    )
    return _Comparison(metric, margin, len(ours), own, other, bound, evidence)


def _on_steps(
    challenger: Contender, champion: Contender | None, baseline: Contender | None, params: Registry
) -> _Comparison | Decision:
    metric, rival = params.metric, champion or baseline
    families = list({case.id: case.family for case in challenger.cases}.values())
    if len(set(families)) < params.min_problems or rival is None:
        return _too_few(families, "step labels", params, MORE_VALIDATION)
    problems = len(families)
    ours, theirs = (STEP_METRICS[metric](each.cases, each.scoring) for each in (challenger, rival))
    if ours is None or theirs is None:
        reason = (
            f"its {STEP_TITLES[metric]} cannot be measured. Add solutions with a wrong step and solutions with none."
        )
        return Decision(False, reason, {"problems": problems})
    evidence = (
        f"its {STEP_TITLES[metric]} is {ours.value:.1%} on the {problems} problems with step labels, "
        f"against {theirs.value:.1%} for {'the champion' if champion else BASELINE}"
    )
    margin = params.margin if champion else max(params.margin, 0)
    return _Comparison(metric, margin, problems, ours.value, theirs.value, (ours - theirs).lower_bound(), evidence)


def _ranks_steps_above_chance(contender: Contender) -> bool:
    auc = step_auc(contender.cases, contender.scoring)
    return auc is not None and auc.lower_bound() > CHANCE


def _too_few(families: Sequence[str], having: str, params: Registry, remedy: str) -> Decision:
    problems = len(set(families))
    have = "validation problem has" if problems == 1 else "validation problems have"
    reason = f"only {problems} {have} {having}, and registry.min_problems is {params.min_problems}."
    if problems < len(families):
        reason += f" There are {len(families)}, but those of one wording or group count once."
    return Decision(False, f"{reason} {remedy}", {"problems": problems})


def _guarded_figures(challenger: Contender, champion: Contender | None, picker: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    if challenger.problems:
        samples = max(map(len, challenger.problems))
        picking = measure(challenger.problems, samples, challenger.scoring, ("majority_vote", picker))[picker]
        figures |= {"picker_gain": picking["gain"], "picker_gain_high": picking["gain_high"]}
    for name, contender in (("f1", challenger), ("f1_to_match", champion)):
        if contender and (f1 := first_error_f1(contender.cases, contender.scoring)):
            figures[name] = f1.value
    return figures


def with_latency(decision: Decision, milliseconds: float | None, guards: Guards) -> Decision:
    """The last guard, which is only measured for a model that has passed the others."""
    if milliseconds is None:
        return decision
    figures = decision.figures | {"latency_ms": milliseconds}
    if guards.max_latency_ms is None or milliseconds <= guards.max_latency_ms:
        return Decision(True, decision.reason, figures)
    objection = (
        f"a solution takes it {milliseconds:.3g} ms, and registry.guards.max_latency_ms is {guards.max_latency_ms}"
    )
    return Decision(False, f"{decision.reason.rstrip('.')}, but {objection}.", figures)


def _objection(figures: dict[str, float], picker: str, guards: Guards) -> str | None:
    if figures.get("picker_gain_high", 0) < 0:
        return f"{picker} is measurably worse than majority vote ({100 * figures['picker_gain']:+.1f} points)"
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
