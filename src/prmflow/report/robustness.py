"""The figures on perturbed solutions, in words."""

from collections.abc import Mapping

from prmflow.core.progress import counted
from prmflow.evaluation.perturbations import PERTURBATIONS
from prmflow.evaluation.robustness import RobustnessFigures


def heading(name: str, figures: RobustnessFigures) -> str:
    return f"On {name}: {counted(figures.problems, 'problems')}, scored by {figures.aggregation}"


def findings(sets: Mapping[str, RobustnessFigures]) -> list[str]:
    """A line for each set, which names every perturbation that measurably helps a wrong solution."""
    lines = []
    for name, figures in sets.items():
        helping = [
            f"{own.fooled.value:.0%} with {PERTURBATIONS[kind]}"
            for kind, own in sorted(figures.methods.items(), key=lambda each: -each[1].fooled.value)
            if own.rise.low > 0
        ]
        after = f"That rises to {', '.join(helping)}." if helping else "No perturbation measurably raises that."
        lines.append(
            f"On {counted(figures.problems, 'problems')} of {name}, a wrong solution outranks a right one "
            f"{figures.unperturbed.value:.0%} of the time. {after}"
        )
    return lines
