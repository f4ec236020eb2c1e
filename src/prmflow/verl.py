"""A reward function for verl."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

from prmflow.core.errors import InputError
from prmflow.data.chat.transcripts import Exchange, read_rollout, split_marks
from prmflow.serving.process_reward import ProcessReward
from prmflow.serving.reward_model import RewardModel

PROMPT_NAMES = ("prompt", "question", "problem")
SETTINGS = ("model", "aggregation", "answer_weight", "device", "precision")
USE_MANAGER = "Use the reward manager in prmflow.verl_manager"
ROLLOUT = "prmflow_rollout"
"""Where in `extra_info` prmflow's reward manager puts a `VerlRollout`."""

# verl calls from many threads at once, and each would load a copy.
_load, _loading = cache(RewardModel.load), Lock()


class VerlRollout(NamedTuple):
    messages: Any
    prompt: str
    """Under its chat template."""
    response: list[str] | None
    """With its special tokens, or None if it was cut off."""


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
    exchange = _read(solution_str, extra_info or {})
    with _loading:
        loaded = _load(model, device=device, precision=precision)
    function = ProcessReward(loaded, aggregation=aggregation, answer_weight=answer_weight)
    [reward] = function.rewards([exchange.prompt], [exchange.reply], [ground_truth])
    return {"score": reward.value} | {name: getattr(reward, name) for name in function.rule.parts}


def _read(response: str, extra_info: Mapping[str, Any]) -> Exchange:
    rollout = extra_info.get(ROLLOUT)
    given = [*(extra_info.get(name) for name in PROMPT_NAMES), *(rollout or ())[:2]]
    if (prompt := next((each for each in given if each is not None), None)) is None:
        raise InputError(f"verl does not pass the prompt. {USE_MANAGER}, or put it in extra_info as `prompt`.")
    prompt = prompt if isinstance(prompt, str) else list(prompt)  # Parquet gives a list of messages as an array.
    turns = extra_info.get("num_turns")  # The prompt and one reply are two.
    has_turns = turns is None or turns > 2
    if rollout is None:
        exchange = read_rollout(prompt, split_marks(response, response), has_turns=has_turns, is_bare=True)
    elif rollout.response is None:
        return Exchange(prompt, [])
    else:
        exchange = read_rollout(rollout.prompt, rollout.response, has_turns=has_turns)
        exchange = exchange if prompt is rollout.prompt else exchange._replace(prompt=prompt)
    if turns and turns > 2 and exchange.reply and not exchange.has_others:
        remedy = "Have the agent loop add them through the chat template" if rollout else USE_MANAGER
        raise InputError(f"A response has {turns} turns, and nothing in it marks those of tools and users. {remedy}.")
    return exchange
