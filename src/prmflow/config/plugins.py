"""Annotators, objectives, domains and searches: the built-in ones by name, and loading any by its import path.

A new one takes a module and a line here. It is loaded as a user's plugin is, so it gets the same checks, and only the
methods that a run uses are imported.
"""

import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from prmflow.core.errors import InputError

ANNOTATORS = {
    "omegaprm": "prmflow.annotators.omegaprm:OMEGAPRM",
    "adaptive": "prmflow.annotators.adaptive:ADAPTIVE_SEARCH",
    "every_step": "prmflow.annotators.monte_carlo:EVERY_STEP",
    "mcts": "prmflow.annotators.monte_carlo:MCTS",
    "outcome": "prmflow.annotators.monte_carlo:OUTCOME",
    "teacher": "prmflow.annotators.labellers:TEACHER",
    "judge": "prmflow.annotators.labellers:JUDGE",
    "consensus": "prmflow.annotators.labellers:CONSENSUS",
    "mutation": "prmflow.annotators.mutation:MUTATION",
}

OBJECTIVES = {
    "chain": "prmflow.training.objectives:CHAIN",
    "soft": "prmflow.training.objectives:SOFT",
    "hard": "prmflow.training.objectives:HARD",
    "visit_weighted": "prmflow.training.objectives:VISIT_WEIGHTED",
    "pairwise": "prmflow.training.objectives:PAIRWISE",
    "three_class": "prmflow.training.objectives:THREE_CLASS",
    "outcome": "prmflow.training.objectives:OUTCOME_ONLY",
}

DOMAINS = {
    "math": "prmflow.domains.math.problems:MathDomain",
    "code": "prmflow.domains.code.programs:CodeDomain",
}

SEARCHES = {
    "beam": "prmflow.search.methods:beam",
    "dvts": "prmflow.search.methods:dvts",
    "mcts": "prmflow.search.methods:mcts",
    "hgs": "prmflow.search.methods:hgs",
    "best_of_n": "prmflow.search.methods:best_of_n",
}


def load_method(choice: str, built_in: Mapping[str, str], parameter: str, workspace: Path | None) -> Any:
    """`choice` is a key of `built_in`, or the `module:name` of a module that is installed or lies in the workspace."""
    module, _, name = built_in.get(choice, choice).partition(":")
    if choice in built_in:
        return getattr(import_module(module), name)
    if (folder := str(workspace or Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        plugin = getattr(import_module(module), name, None)
    except ImportError as error:
        raise InputError(
            f"{parameter} is {choice}, which cannot be imported ({error}). Check its spelling, and put the module into "
            "the workspace or install it."
        ) from None
    except Exception as error:
        cause = "".join(traceback.format_exception(error, limit=-1, chain=False)[1:]).rstrip()
        raise InputError(f"{parameter} is {choice}, which cannot be imported. Fix this error:\n{cause}") from None
    if plugin is None:
        raise InputError(
            f"{parameter} is {choice}, which cannot be imported: {module} has no {name}. Check its spelling."
        )
    return plugin


def require_callable(plugin: Any, choice: str, parameter: str) -> Any:
    if not callable(plugin):
        raise InputError(f"{parameter} is {choice}, which cannot be called. Name a function or a class.")
    return plugin
