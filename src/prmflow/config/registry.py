"""The parameters of model registration and the promotion gate."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from prmflow.config.section import Name, Section, Share

MORE_VALIDATION = (
    "Raise prepare.limit.validation, add problems, or raise both prepare.validation_share and prepare.split_revision."
)
"""The remedy when there are fewer than `min_problems`."""


class Guards(Section):
    labels: Name | None = None
    """Step-label file for the two F1 guards; null uses validation's imported labels, if there are enough."""
    min_f1: Share | None = None
    """Minimum first-error F1 for promotion; null is no limit."""
    max_f1_drop: Share | None = 0.05
    """Maximum drop in first-error F1 from the current champion's; null is no limit."""
    max_latency_ms: PositiveFloat | None = None
    """Maximum median time to score one solution, measured on the machine that promotes; null is no limit."""
    gaming: bool = True
    """Refuse a model that a perturbation measurably fools. Turn it off for one that will never be a reward."""
    max_fooled: Share | None = None
    """Maximum share of problems on which one kind of perturbed solution outranks a right one; null is no limit."""
    slices: list[Name] = []
    """Columns of the data. A challenger that is measurably worse than the champion on any value is refused."""


class Registry(Section):
    """Model registration, and the gate for promotion to `champion`."""

    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "prm"
    """Name of the registered model and of the MLflow experiment."""
    approval: Literal["automatic", "manual"] = "automatic"
    """With `manual`, a model that passes stays `challenger` until `prmflow models promote`."""
    metric: Literal["ranking", "weighted_vote", "best_of_n", "filtered_vote", "f1", "step_auc", "outcome_auc"] = (
        "ranking"
    )
    """The metric that the gate compares. Where it lacks evidence, one on step labels or on outcomes takes its place."""
    margin: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    """The lead must significantly exceed this fraction. A negative margin asks only for "no worse"."""
    min_problems: Annotated[int, Field(ge=2)] = 30
    """Minimum number of validation problems for a decision, with right and wrong samples, step labels or outcomes."""
    copy_data: bool = False
    """Also uploads the data files, and the report's examples, with each version. All who read the registry see them."""
    guards: Guards = Guards()

    @property
    def judges_steps(self) -> bool:
        """Whether step labels or logs decide, and not samples."""
        return self.metric in ("f1", "step_auc", "outcome_auc")
