"""Problems with checkable answers in, a registered process reward model out."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prmflow.core.errors import InputError

if TYPE_CHECKING:
    from prmflow.annotators.annotator import Annotation, Annotator
    from prmflow.core.tree import Label
    from prmflow.domains.domain import Domain
    from prmflow.model.scores import Scored
    from prmflow.search.explorer import Candidate, Explorer
    from prmflow.serving.process_reward import ProcessReward
    from prmflow.serving.reward_model import RewardModel, ScoredText, token_rewards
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
    "Annotation": "prmflow.annotators.annotator",
    "Annotator": "prmflow.annotators.annotator",
    "Candidate": "prmflow.search.explorer",
    "Domain": "prmflow.domains.domain",
    "Explorer": "prmflow.search.explorer",
    "Label": "prmflow.core.tree",
    "Objective": "prmflow.training.objective",
    "ProcessReward": "prmflow.serving.process_reward",
    "RewardModel": "prmflow.serving.reward_model",
    "Scored": "prmflow.model.scores",
    "ScoredText": "prmflow.serving.reward_model",
    "Term": "prmflow.training.objective",
    "token_rewards": "prmflow.serving.reward_model",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prmflow' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
