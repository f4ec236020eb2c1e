"""The parameters of registration and the gate."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from prmflow.config.section import Name, Section, Share

MORE_VALIDATION = "Raise prepare.limit.validation or prepare.validation_share, or add problems."
"""The remedy when there are fewer than `min_problems`."""


class Guards(Section):
    labels: Name | None = None
    """File of step labels for the two F1 guards; null takes the imported labels in validation, if there are enough."""
    min_f1: Share | None = None
    """Lowest first-error F1 of a champion; null is no limit."""
    max_f1_drop: Share | None = 0.05
    """Most that first-error F1 may lie under the champion's; null is no limit."""
    max_latency_ms: PositiveFloat | None = None
    """Longest median time to score one solution, on the machine that promotes; null is no limit."""


class Registry(Section):
    """Registration, and the gate to `champion`."""

    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "prm"
    """Name of the registered model and of the MLflow experiment."""
    approval: Literal["automatic", "manual"] = "automatic"
    """With `manual`, a model that passes stays `challenger` until `prmflow models promote`."""
    metric: Literal["ranking", "weighted_vote", "best_of_n", "filtered_vote", "f1", "step_auc"] = "ranking"
    """What the gate compares. `f1` and `step_auc` are of step labels, and with no samples it is `f1`."""
    margin: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    """The lead must measurably exceed this fraction. A negative one asks for "no worse"."""
    min_problems: Annotated[int, Field(ge=2)] = 30
    """Fewest validation problems that the gate decides on: with right and wrong samples, or with step labels."""
    guards: Guards = Guards()

    @property
    def judges_steps(self) -> bool:
        return self.metric in ("f1", "step_auc")
