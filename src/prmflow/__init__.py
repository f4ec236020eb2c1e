"""Problems with checkable answers in, a registered process reward model out."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prmflow.core.errors import InputError

if TYPE_CHECKING:
    from prmflow.annotators.annotation import Annotation
    from prmflow.annotators.annotator import Annotator
    from prmflow.api.model import RewardModel, ScoredText
    from prmflow.api.process_reward import ProcessReward
    from prmflow.api.tokens import token_rewards
    from prmflow.core.tree import Label
    from prmflow.domains.domain import Domain
    from prmflow.reward.scores import Scored
    from prmflow.search.explorer import Candidate, Explorer
    from prmflow.training.objective import Objective, Term

__all__ = [
    "Annotation",
    "Annotator",
    "Candidate",
    "Domain",
    "Explorer",
    "InputError",
    "Label",
    "Objective",
    "ProcessReward",
    "RewardModel",
    "Scored",
    "ScoredText",
    "Term",
    "token_rewards",
]

# Huge pages for large tensors, which speed up a forward pass on a CPU. torch reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Imported on first use: torch takes seconds to load, and `prmflow --help` has no need of it.
_LAZY = {
    "Annotation": "prmflow.annotators.annotation",
    "Annotator": "prmflow.annotators.annotator",
    "Candidate": "prmflow.search.explorer",
    "Domain": "prmflow.domains.domain",
    "Explorer": "prmflow.search.explorer",
    "Label": "prmflow.core.tree",
    "Objective": "prmflow.training.objective",
    "ProcessReward": "prmflow.api.process_reward",
    "RewardModel": "prmflow.api.model",
    "Scored": "prmflow.reward.scores",
    "ScoredText": "prmflow.api.model",
    "Term": "prmflow.training.objective",
    "token_rewards": "prmflow.api.tokens",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prmflow' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
