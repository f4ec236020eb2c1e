"""The parameters of the policy, and of the generate stage."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from prmflow.config.section import Name, NonNegative, Section


class Policy(Section):
    """The model that writes solutions, and how it is sampled."""

    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """Hub name or folder."""
    revision: Name = "main"
    """Hub branch, tag or commit; for a folder or a server, any name for its present weights. Samples are kept by it."""
    prompt: Literal["few_shot", "chat", "chat_api"] = "few_shot"
    """Three worked examples as plain text, the model's chat template, or a server that can only chat."""
    instruction: Name | None = None
    """Follows the question in a chat prompt; null is the domain's own."""
    steps: Literal["line", "paragraph", "pattern", "thought_expression"] = "line"
    """What counts as one step."""
    step_pattern: Name = r"(?m)^[^\w\n]*Step \d+"
    """With `pattern`: a step begins wherever this regular expression matches."""
    thinking: Literal["scored", "hidden"] = "scored"
    """Whether `<think>` text is steps like any other, or is kept from the reward model."""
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
    """With `thought_expression`: the temperature of expressions. Thoughts have `temperature`."""

    @model_validator(mode="after")
    def has_a_usable_pattern(self) -> Self:
        try:
            re.compile(self.step_pattern)
        except re.error as error:
            raise ValueError(f"step_pattern is not a regular expression ({error})") from None
        return self

    def greedy(self) -> Self:
        return self.model_copy(update={"temperature": 0.0, "expression_temperature": 0.0})


def _is_not_one(samples: int) -> int:
    if samples == 1:
        raise ValueError("one sample cannot be ranked; give 2 or more, or 0 to judge the model on step labels")
    return samples


class Samples(Section):
    train: NonNegativeInt = 8
    """Solutions per training problem. With 0, training has the imported labels alone."""
    validation: Annotated[NonNegativeInt, AfterValidator(_is_not_one)] = 8
    """Solutions per validation problem. With 0, the model is judged on held-out step labels."""
    test: NonNegativeInt = 8
    """Solutions per test problem. With 0, test is not reranked, which keeps it unseen while you tune."""
    extra: NonNegativeInt = 8
    """Solutions per problem in `data/held_out`; 0 leaves them unseen too."""


class Logged(Section):
    train: bool = False
    """Take the training problems' logged solutions in place of samples."""
    validation: bool = False
    """The same for validation."""
    test: bool = False
    """The same for test."""
    extra: bool = False
    """The same for `data/held_out`."""


class Generate(Section):
    """Where each problem's first solutions come from."""

    samples: Samples = Samples()
    logged: Logged = Logged()
