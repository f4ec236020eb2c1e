"""The parameters of the stages that make training data: prepare, generate and annotate."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from prmflow.config.plugins import ANNOTATORS
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path

Seconds = Annotated[float, Field(ge=0.05, le=3600)]


class CodeParams(Section):
    """With `domain: code`: limits on a program under test, which fails if it exceeds one."""

    seconds: Seconds = 10.0
    """CPU time."""
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024
    """Memory, in MiB."""
    output_mb: Annotated[PositiveInt, Field(le=2**20)] = 8
    """Printed output, and files in the program's folder, in MiB each."""
    packages: list[Name] = []
    """Folders of importable packages, besides the standard library."""


def _is_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is no encoding; give one such as utf-8, cp1251 or shift_jis") from None
    return name


class Limits(Section):
    train: PositiveInt | None = None
    """Limit on training problems, and on those with imported labels; null keeps all."""
    validation: PositiveInt | None = None
    """Most validation problems; null keeps all."""
    test: PositiveInt | None = None
    """Most test problems; null keeps all."""
    extra: PositiveInt | None = None
    """Most problems per set in `data/held_out`; null keeps all."""
    steps_per_source: PositiveInt | None = None
    """Most imported training steps per `source`. For imported labels, it replaces the `train` limit."""


class PrepareParams(Section):
    """The problems' sources and splits."""

    data: Name = "data"
    """A file or folder of problems, logged solutions and step labels."""
    hub: list[Name] = []
    """Hub data sets, as `NAME[:CONFIG][@REVISION]`."""
    builtin: PositiveInt = 1000
    """With no data file or Hub data set: problems to generate, besides the written ones."""
    question_column: str | None = None
    """The question's column; null tries the usual names."""
    answer_column: str | None = None
    """The answer's column; null tries the usual names."""
    messages_column: str | None = None
    """A log's chat column, such as `request.messages`; null tries the usual names."""
    outcome_column: str | None = None
    """Column saying whether a log passed, such as `info.solved`; null tries the usual names."""
    group_column: str | None = None
    """Column whose equal values keep rows in one split; null takes `group`, or else a log's task or session id."""
    encoding: Annotated[Name, AfterValidator(_is_encoding)] | None = None
    """Encoding of text files, such as `cp1252`; null reads Unicode."""
    decimal_comma: bool | None = None
    """Whether `2,5` in a table's answers means 2.5; null goes by the delimiter and other answers."""
    choice_answer: Literal["auto", "index_from_0", "index_from_1", "text"] = "auto"
    """How to read a numeric multiple-choice answer; `auto` goes by the file."""
    prefer_outcomes: bool = False
    """Read a row with an outcome and an answer as a log, not as a problem."""
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Fraction of problems held out for calibration and promotion, besides the data's own validation split."""
    test_share: Share = 0.15
    """Fraction held out for test, besides the data's own test split."""
    split_revision: PositiveInt = 1
    """Questions keep their splits when shares change. Raise this to split all data afresh."""
    near_duplicate: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Word-set overlap with a held-out problem that drops a training problem."""
    limit: Limits = Limits()

    def for_other_files(self) -> "PrepareParams":
        """The settings for reading held-out sets, which have their own columns for questions and answers."""
        shared = {"encoding", "decimal_comma", "choice_answer", "prefer_outcomes"}
        return PrepareParams(**self.model_dump(include=shared | {"messages_column", "outcome_column", "group_column"}))

    @model_validator(mode="after")
    def leaves_training_problems(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share leave nothing to train on; keep their sum below 1")
        return self


class PolicyParams(Section):
    """The model that writes solutions, and how it is sampled."""

    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """Hub name or folder."""
    revision: Name = "main"
    """Hub branch, tag or commit, or any name for a folder's or server's weights. A new one is sampled anew."""
    prompt: Literal["few_shot", "chat", "chat_api"] = "few_shot"
    """`few_shot` is three examples as plain text, `chat` the model's template, `chat_api` a chat-only server."""
    instruction: Name | None = None
    """Follows the question in a chat prompt; null takes the domain's."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Chat template options, such as `{enable_thinking: false}` or `{reasoning_effort: low}`."""
    steps: Literal["line", "sentence", "paragraph", "turn", "pattern", "thought_expression"] = "line"
    """What a step is. A `turn` is one message of the assistant."""
    step_pattern: Name = r"(?m)^[^\w\n]*Step \d+"
    """With `pattern`: a regular expression that begins each step."""
    thinking: Literal["scored", "hidden"] = "scored"
    """Whether thinking is `scored` as ordinary steps, or `hidden` from the reward model."""
    temperature: NonNegative = 0.7
    """Sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 turns it off."""
    max_tokens: PositiveInt = 128
    """Token limit per rollout."""
    seed: int = 0
    """Mixed into every rollout's seed."""
    thought_prompt: Name = "Each Thought says in words what to find next."
    """With `thought_expression`: the instruction for sampling thoughts."""
    expression_prompt: Name = "Each Math line carries out the Thought before it."
    """With `thought_expression`: the instruction for sampling expressions."""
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
    """Per validation problem. With 0, evaluation uses held-out step labels."""
    test: NonNegativeInt = 8
    """Per test problem. With 0, test is not reranked, and stays unseen while you tune."""
    extra: NonNegativeInt = 8
    """Per problem in `data/held_out`. With 0, those sets stay unseen."""


class Logged(Section):
    train: bool = False
    """Use training problems' logged solutions instead of sampling."""
    validation: bool = False
    """The same for validation."""
    test: bool = False
    """The same for test."""
    extra: bool = False
    """The same for `data/held_out`."""


class GenerateParams(Section):
    """Each problem's initial solutions: sampled, or logged in your data."""

    samples: Samples = Samples()
    logged: Logged = Logged()


class OmegaPrm(Section):
    max_searches: PositiveInt = 100
    """Most binary searches per problem."""


class Adaptive(Section):
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """A search stops once a step is the first error with this probability."""


class Mcts(Section):
    iterations: PositiveInt = 500
    """Most iterations per problem."""
    candidates: Annotated[int, Field(ge=2)] = 6
    """Next steps sampled per expansion."""
    max_depth: PositiveInt = 8
    """Deepest expansion, in steps."""


class Mutation(Section):
    mutants_per_line: PositiveInt = 2
    """Most mutants per line of a reference solution."""
    right_solutions: NonNegativeInt = 0
    """With another method: also mutate this many correct solutions per problem, sampled ones first."""


class PinnedModel(Section):
    model: Name | None = None
    """A reward model's Hub name or folder."""
    revision: Name = "main"
    """Hub branch, tag or commit, or any name for a folder's current content."""
    layout: Literal["token_classifier", "skywork", "plus_minus", "chat_plus_minus", "qwen"] | None = None
    """Input format, if prmflow did not train it; null recognises a published model."""
    step_tag: Name | None = None
    """What ends a step; null takes the layout's default."""


class Teacher(PinnedModel):
    threshold: Share = 0.2
    """A step is labelled wrong if the teacher's probability of that exceeds this."""
    labels: Literal["step", "outcome"] = "step"
    """Label each `step` up to the first wrong one, or only the whole solution's `outcome`."""


class JudgeParams(Section):
    model: Name | None = None
    """The chat model at `runtime.judge_url`."""
    revision: Name = "main"
    """Change it when the name means another model, to stop reusing stored verdicts."""
    max_tokens: PositiveInt = 1024
    """Token limit per verdict."""
    max_requests: NonNegativeInt | None = None
    """Most requests per run, retries included; null is unlimited. Stored verdicts cost none."""


class Select(PinnedModel):
    method: Literal["all", "uniform", "active"] = "all"
    """Which solutions are labelled. `active` needs a selector in `model`."""
    solutions: PositiveInt = 4
    """Solutions chosen per problem."""
    wrong_share: Share = 0.8
    """With `active`: the fraction chosen from the highest-scoring wrong solutions."""


class AnnotateParams(Section):
    """How steps are labelled."""

    method: Annotated[str, or_import_path(*ANNOTATORS)] = "omegaprm"
    """omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path."""
    budget: NonNegativeInt = 64
    """Most new rollouts per problem; a single sampled step counts as one."""
    rollouts_per_probe: PositiveInt = 8
    """Rollouts that estimate one prefix's value."""
    filter: Literal["auto", "mixed", "none"] = "auto"
    """`mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts."""
    spans: Annotated[int, Field(ge=2)] | None = None
    """Split solutions into equal-length spans, this many per average solution; null keeps the policy's steps."""
    cut_rollouts: Literal["unknown", "wrong"] = "unknown"
    """Whether a rollout that hits the token limit is ignored (`unknown`) or `wrong`."""
    options: dict[str, Any] = {}
    """A custom annotator's parameters."""
    omegaprm: OmegaPrm = OmegaPrm()
    adaptive: Adaptive = Adaptive()
    mcts: Mcts = Mcts()
    mutation: Mutation = Mutation()
    teacher: Teacher = Teacher()
    judge: JudgeParams = JudgeParams()
    select: Select = Select()
