"""Whether a challenger becomes the champion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from prmflow.config.registry import MORE_VALIDATION, Guards, Registry
from prmflow.evaluation.first_errors import Case, measure_first_errors
from prmflow.evaluation.intervals import lower_bound
from prmflow.evaluation.measures import measure
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.card import Card

CHANCE = 0.5


@dataclass(frozen=True)
class Contender:
    """A model's scores on validation samples, and on any step labels, that neither model was trained or tuned on."""

    problems: Sequence[ProblemSamples]
    card: Card
    cases: Sequence[Case] = ()

    def results(self, metric: str) -> dict[str, float]:
        """For each problem with a right and a wrong solution. On the others all models do alike."""
        return {
            each.id: rank if metric == "ranking" else accuracy(each, metric, len(each.samples), self.card)
            for each in self.problems
            if (rank := ranking(each, self.card)) is not None
        }

    def f1(self) -> float | None:
        return measure_first_errors(self.cases, self.card).get("f1") if self.cases else None


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str
    figures: dict[str, float] = field(default_factory=dict)
    awaits_approval: bool = False


def decide(challenger: Contender, champion: Contender | None, picker: str, params: Registry) -> Decision:
    """A first model must rank better than chance, whatever the metric: a vote does well on random scores too."""
    metric, margin = (params.metric, params.margin) if champion else ("ranking", max(params.margin, 0))
    ours = challenger.results(metric)
    if len(ours) < params.min_problems:
        return Decision(
            False,
            f"only {len(ours)} validation problems have both right and wrong samples, and registry.min_problems is "
            f"{params.min_problems}. {MORE_VALIDATION} A higher generate.samples.validation helps too.",
            {"problems": len(ours)},
        )

    theirs = champion.results(metric) if champion else dict.fromkeys(ours, CHANCE)
    bound = lower_bound([ours[problem] - theirs[problem] for problem in ours])
    samples = max(len(each.samples) for each in challenger.problems)
    picking = measure(challenger.problems, samples, challenger.card, ("majority_vote", picker))[picker]
    figures = {
        "problems": len(ours),
        metric: fmean(ours.values()),
        f"{metric}_to_beat": fmean(theirs.values()),
        "lead_low": bound,
        "margin": margin,
        "picker_gain": picking["gain"],
        "picker_gain_high": picking["gain_high"],
    }
    for name, contender in (("f1", challenger), ("f1_to_match", champion)):
        if contender and (f1 := contender.f1()) is not None:
            figures[name] = f1

    feat = "it ranks a right solution over a wrong one" if metric == "ranking" else f"its {metric} is right"
    evidence = (
        f"{feat} {figures[metric]:.1%} of the time on the {len(ours)} problems with right and wrong samples, "
        f"against {figures[f'{metric}_to_beat']:.1%} for {'the champion' if champion else 'chance'}"
    )
    lead = f"allowing for noise, the difference may be as low as {100 * bound:+.1f} points"
    if margin:
        lead += f", and registry.margin asks for more than {100 * margin:+.1f}"
    if bound <= margin:
        claim = "no worse" if margin < 0 else "better"
        return Decision(False, f"{evidence}, which does not show it to be {claim} ({lead}).", figures)
    if objection := _objection(figures, picker, params.guards):
        return Decision(False, f"{evidence}, but {objection}.", figures)
    return Decision(True, f"{evidence} ({lead}).", figures)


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
    if figures["picker_gain_high"] < 0:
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
