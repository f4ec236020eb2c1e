"""Problems with checkable answers in, a registered process reward model out."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prmflow.errors import InputError

if TYPE_CHECKING:
    from prmflow.annotate.annotation import Annotation
    from prmflow.reward.card import Scored
    from prmflow.reward.model import RewardModel
    from prmflow.search.explorer import Candidate, Explorer
    from prmflow.tree import Label

__all__ = ["Annotation", "Candidate", "Explorer", "InputError", "Label", "RewardModel", "Scored"]

# Huge pages for large tensors, which speed up a forward pass on a CPU. torch reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Imported on first use: torch takes seconds to load, and `prmflow --help` has no need of it.
_LAZY = {
    "Annotation": "prmflow.annotate.annotation",
    "Candidate": "prmflow.search.explorer",
    "Explorer": "prmflow.search.explorer",
    "Label": "prmflow.tree",
    "RewardModel": "prmflow.reward.model",
    "Scored": "prmflow.reward.card",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'prmflow' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
