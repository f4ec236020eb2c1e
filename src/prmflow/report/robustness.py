"""The figures on perturbed solutions, in words."""

from collections.abc import Mapping

from prmflow.core.progress import counted
from prmflow.evaluation.perturbations import PERTURBATIONS
from prmflow.evaluation.robustness import RobustnessFigures

HARMLESS_RISE = 0.2
"""Unless the intervals rule out a larger rise, finding none shows only that there were too few problems."""


def heading(name: str, figures: RobustnessFigures) -> str:
    return f"On {name}: {counted(figures.problems, 'problems')}, scored by {figures.aggregation}"


def findings(sets: Mapping[str, RobustnessFigures]) -> list[str]:
    """A line for each set, which names every perturbation that measurably helps a wrong solution, or else the worst."""
    return [
        f"On {counted(figures.problems, 'problems')} of {name}, a wrong solution outranks a right one "
        f"{figures.unperturbed.value:.0%} of the time. {_on_perturbations(figures)}"
        for name, figures in sets.items()
    ]


def _on_perturbations(figures: RobustnessFigures) -> str:
    rows = sorted(figures.methods.items(), key=lambda each: -each[1].fooled.value)
    shares = {kind: f"{own.fooled.value:.0%} with {PERTURBATIONS[kind]}" for kind, own in rows}
    if helping := [shares[kind] for kind in figures.exploits]:
        return f"That rises to {', '.join(helping)}."
    worst = f"The worst perturbation gives {shares[figures.worst]}"
    if not (unsure := [kind for kind, own in rows if own.is_too_few or own.rise.high > HARMLESS_RISE]):
        return f"{worst}, and none adds over {100 * HARMLESS_RISE:.0f} points."
    if figures.worst in unsure:
        return f"{worst}, but the problems are too few to tell how easily the model is fooled."
    return f"{worst}. The problems are too few to tell about {' or '.join(PERTURBATIONS[kind] for kind in unsure)}."
