"""The parameters of the annotate stage."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from prmflow.config.code import Seconds
from prmflow.config.methods import ANNOTATORS
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path


class OmegaPrm(Section):
    max_searches: PositiveInt = 100
    """Most binary searches per problem."""
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Lower prefers wrong rollouts from states that are mostly right."""
    beta: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Lower prefers short rollouts."""
    length_scale: PositiveInt = 500
    """Tokens over which Q falls by a factor of `beta` (the paper's L)."""
    c_puct: NonNegative = 0.125
    """Weight of exploration."""


class Adaptive(Section):
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """A search stops when one step is the first error with this chance."""
    max_rollouts: PositiveInt = 48
    """Most rollouts for one solution."""


class Mcts(Section):
    iterations: PositiveInt = 500
    """Most walks from the root per problem."""
    candidates: Annotated[int, Field(ge=2)] = 6
    """Next steps sampled per expansion."""
    max_depth: PositiveInt = 8
    """Steps below which the tree is not expanded."""
    exploration: NonNegative = 1.0
    """Weight of exploration in UCT."""


class Mutation(Section):
    mutants_per_line: PositiveInt = 2
    """Most mutants of one line of a reference."""
    right_solutions: NonNegativeInt = 0
    """With another method, on math: right solutions of each problem that are mutated too. Samples come first."""
    seconds: Seconds = 1.0
    """For code: processor time after which a mutant has failed, or three times its reference's if that is more."""


class PinnedModel(Section):
    model: Name | None = None
    """Hub name or folder of a reward model."""
    revision: Name = "main"
    """Hub branch, tag or commit. For a folder, any name for its present content."""
    layout: Literal["token_classifier", "plus_minus", "chat_plus_minus", "qwen"] | None = None
    """How a model that prmflow did not train reads steps; null goes by its architecture."""
    step_tag: Name | None = None
    """What ends a step in that layout; null is the layout's own."""


class Teacher(PinnedModel):
    threshold: Share = 0.2
    """A step is wrong when the teacher gives that a higher chance than this."""
    labels: Literal["step", "outcome"] = "step"
    """Label each step up to the first wrong one, or only the whole solution."""


class Judge(Section):
    model: Name | None = None
    """Name of the chat model at `runtime.judge_url`."""
    revision: Name = "main"
    """Change it when that name comes to mean another model, so that stored verdicts are not reused."""
    max_tokens: PositiveInt = 1024
    """Token limit of one verdict."""


class Select(PinnedModel):
    method: Literal["all", "uniform", "active"] = "all"
    """Which solutions are labelled. `active` needs a selector in `model`."""
    solutions: PositiveInt = 4
    """Solutions chosen per problem."""
    wrong_share: Share = 0.8
    """With `active`: the share that goes to the wrong solutions with the highest scores."""


class Annotate(Section):
    """How steps are labelled."""

    method: Annotated[str, or_import_path(*ANNOTATORS)] = "omegaprm"
    """omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path."""
    budget: NonNegativeInt = 64
    """Most new rollouts per problem; a single sampled step counts as one."""
    rollouts_per_probe: PositiveInt = 8
    """Rollouts that estimate the value of one prefix."""
    filter: Literal["auto", "mixed", "none"] = "auto"
    """`mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts."""
    spans: Annotated[int, Field(ge=2)] | None = None
    """Cut solutions into equal spans, this many to a mean solution, in place of the policy's steps."""
    cut_rollouts: Literal["unknown", "wrong"] = "unknown"
    """How a rollout cut by the token limit counts."""
    options: dict[str, Any] = {}
    """Free settings for an annotator of your own."""
    omegaprm: OmegaPrm = OmegaPrm()
    adaptive: Adaptive = Adaptive()
    mcts: Mcts = Mcts()
    mutation: Mutation = Mutation()
    teacher: Teacher = Teacher()
    judge: Judge = Judge()
    select: Select = Select()
