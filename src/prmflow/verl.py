"""A reward function for verl, which loads this file by its path."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from threading import Lock
from typing import Any

from prmflow.api.model import RewardModel
from prmflow.api.process_reward import ProcessReward
from prmflow.core.errors import InputError

PROMPT_NAMES = ("prompt", "question", "problem")
SETTINGS = ("model", "aggregation", "answer_weight", "device", "precision")

# verl calls from many threads at once, and each would load a copy.
_load, _loading = cache(RewardModel.load), Lock()


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    *,
    model: str = "models:/prm@champion",
    aggregation: str = "min",
    answer_weight: float = 0.0,
    device: str | None = None,
    precision: str | None = None,
    **others: Any,
) -> dict[str, float]:
    """The keywords come from verl's `reward_kwargs`. verl trains on `score`, and logs the rest."""
    for name in others:  # verl adds keywords of its own, so only a likely misspelling is refused.
        if meant := get_close_matches(name, SETTINGS, cutoff=0.75):
            raise InputError(f"reward_kwargs has {name!r}. Write {meant[0]!r}.")
    prompt = next((extra_info[name] for name in PROMPT_NAMES if extra_info and extra_info.get(name) is not None), None)
    if prompt is None:
        raise InputError("verl does not pass the prompt. Put it in each row's extra_info, as `prompt` or `question`.")
    with _loading:
        loaded = _load(model, device=device, precision=precision)
    function = ProcessReward(loaded, aggregation=aggregation, answer_weight=answer_weight)
    # Parquet gives a list of messages as an array.
    [reward] = function.rewards([prompt if isinstance(prompt, str) else list(prompt)], [solution_str], [ground_truth])
    return {"score": reward.value} | {name: getattr(reward, name) for name in function.rule.parts}
