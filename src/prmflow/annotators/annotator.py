"""The record that describes an annotator. Validation, estimates and the stages all read it."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from pydantic import BaseModel

from prmflow.annotators.annotation import Annotation
from prmflow.config.annotation import Annotate
from prmflow.config.methods import ANNOTATORS
from prmflow.config.sampling import Policy
from prmflow.core.plugins import load_method, require_callable
from prmflow.core.tree import Label


@dataclass(frozen=True)
class Annotator:
    label: Callable[[Annotation, Annotate], Awaitable[list[Label]]]
    """Labels one problem."""
    options: type[BaseModel] | None = None
    """Its own parameters, which `annotate.options` is checked against."""

    needs_rollouts: bool = False
    """It samples from prefixes, which needs gold answers and a policy that is not a chat API."""
    needs_gold: bool = False
    """It labels by final-answer correctness, so the policy must be correct sometimes."""
    needs_mixed_samples: bool = False
    """It can label only problems with both a right and a wrong sample."""
    needs_judge: bool = False
    needs_teacher: bool = False
    needs_reference: bool = False
    """It labels the problems' worked solutions, and so needs no samples."""

    labels_samples: bool = True
    """It labels `Annotation.solutions`, so `annotate.select` can choose those."""
    gives_outcomes: bool = True
    """The last step of a wrong solution gets a label too, as a loss on whole solutions needs."""
    gives_pairs: bool = False
    """It labels alternatives to a step, as a pairwise loss needs."""
    gives_neutral: bool = False

    conflicts: Callable[[Annotate, Policy], Iterable[str]] = lambda params, policy: ()
    """Any further reasons why it cannot work with these parameters, each with its remedy."""
    remedy: str = (
        "Raise annotate.budget, or check that the problems have answers and that any judge can finish a verdict in "
        "annotate.judge.max_tokens."
    )
    """What to tell the user when it labels nothing."""

    @property
    def labels_logs(self) -> bool:
        """Whether it asks another model and needs nothing else, so that it can label a team's logs too."""
        needs_more = self.needs_rollouts or self.needs_gold or self.needs_reference
        return (self.needs_judge or self.needs_teacher) and self.labels_samples and not needs_more

    def filters_problems(self, params: Annotate) -> bool:
        """Whether only problems with a right and a wrong sample are labelled."""
        return params.filter == "mixed" or (params.filter == "auto" and self.needs_mixed_samples)

    def needs_right_solutions(self, params: Annotate) -> bool:
        return self.needs_gold or self.needs_rollouts or self.filters_problems(params)


def get_annotator(params: Annotate) -> Annotator:
    found = load_method(params.method, ANNOTATORS, "annotate.method", params.workspace)
    if isinstance(found, Annotator):
        return found
    # A bare coroutine declares nothing, so no loss is ruled out for it.
    return Annotator(require_callable(found, params.method, "annotate.method"), gives_pairs=True, gives_neutral=True)
