"""The parameters of the policy, and of the generate stage."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from prmflow.config.section import Name, NonNegative, Section


class Policy(Section):
    """The model that writes solutions, and how it is sampled."""

    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """Hub name or folder of the policy model."""
    revision: Name = "main"
    """Hub branch, tag or commit; for a folder or server, any name for its current weights. It keys stored samples."""
    prompt: Literal["few_shot", "chat", "chat_api"] = "few_shot"
    """`few_shot` is three examples as plain text, `chat` the model's template, `chat_api` a chat-only server."""
    instruction: Name | None = None
    """Text after the question in a chat prompt; null uses the domain's default."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Options of the model's chat template, such as `{enable_thinking: false}` or `{reasoning_effort: low}`."""
    steps: Literal["line", "sentence", "paragraph", "turn", "pattern", "thought_expression"] = "line"
    """How a solution is split into steps. With `turn`, each message of the assistant is one step."""
    step_pattern: Name = r"(?m)^[^\w\n]*Step \d+"
    """With `pattern`: a step begins wherever this regular expression matches."""
    thinking: Literal["scored", "hidden"] = "scored"
    """Whether the policy's thinking is scored as ordinary steps, or hidden from the reward model."""
    temperature: NonNegative = 0.7
    """Sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 turns it off."""
    max_tokens: PositiveInt = 128
    """Token limit of one rollout."""
    seed: int = 0
    """Mixed into the seed of every rollout."""
    thought_prompt: Name = "Each Thought says in words what to find next."
    """With `thought_expression`: the instruction under which thoughts are sampled."""
    expression_prompt: Name = "Each Math line carries out the Thought before it."
    """With `thought_expression`: the instruction under which expressions are sampled."""
    expression_temperature: NonNegative = 0.7
    """With `thought_expression`: the temperature of expressions. Thoughts use `temperature`."""

    @model_validator(mode="after")
    def has_a_usable_pattern(self) -> Self:
        try:
            re.compile(self.step_pattern)
        except re.error as error:
            raise ValueError(f"step_pattern is not a regular expression ({error})") from None
        return self

    @model_validator(mode="after")
    def has_usable_template_options(self) -> Self:
        if self.chat_template_kwargs and self.prompt == "few_shot":
            raise ValueError("few_shot uses no chat template. Set prompt to chat, or chat_template_kwargs to {}")
        # A template would take `off` or `no`, which YAML reads as text, for true.
        if not isinstance(switch := self.chat_template_kwargs.get("enable_thinking", False), bool):
            raise ValueError(f"chat_template_kwargs has enable_thinking: {switch!r}. Write true or false")
        return self

    def greedy(self) -> Self:
        return self.model_copy(update={"temperature": 0.0, "expression_temperature": 0.0})


def _is_not_one(samples: int) -> int:
    if samples == 1:
        raise ValueError("one sample cannot be ranked; give 2 or more, or 0 to judge the model on step labels")
    return samples


class Samples(Section):
    train: NonNegativeInt = 8
    """Solutions sampled per training problem. With 0, training uses only imported labels."""
    validation: Annotated[NonNegativeInt, AfterValidator(_is_not_one)] = 8
    """Solutions sampled per validation problem. With 0, the model is evaluated on held-out step labels."""
    test: NonNegativeInt = 8
    """Solutions sampled per test problem. With 0, test is not reranked, so it stays unseen while you tune."""
    extra: NonNegativeInt = 8
    """Solutions sampled per problem in `data/held_out`. With 0, those sets stay unseen."""


class Logged(Section):
    train: bool = False
    """Use the logged solutions of training problems instead of sampling."""
    validation: bool = False
    """Use the logged solutions of validation problems instead of sampling."""
    test: bool = False
    """Use the logged solutions of test problems instead of sampling."""
    extra: bool = False
    """Use the logged solutions of the problems in `data/held_out` instead of sampling."""


class Generate(Section):
    """Where each problem's initial solutions come from: sampled, or logged in your data."""

    samples: Samples = Samples()
    logged: Logged = Logged()
