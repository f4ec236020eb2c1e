"""The parameters of the annotate stage."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from prmflow.config.code import Seconds
from prmflow.config.methods import ANNOTATORS
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path


class OmegaPrm(Section):
    max_searches: PositiveInt = 100
    """Maximum number of binary searches per problem."""
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Lower prefers wrong rollouts from states that are mostly right."""
    beta: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Lower prefers short rollouts."""
    length_scale: PositiveInt = 500
    """Rollout length in tokens over which Q falls by a factor of `beta` (the paper's L)."""
    c_puct: NonNegative = 0.125
    """Weight of the exploration term U."""


class Adaptive(Section):
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """A search stops when one step is the first error with this probability."""
    max_rollouts: PositiveInt = 48
    """Maximum number of rollouts for one solution."""


class Mcts(Section):
    iterations: PositiveInt = 500
    """Maximum number of MCTS iterations per problem."""
    candidates: Annotated[int, Field(ge=2)] = 6
    """Next steps sampled per expansion."""
    max_depth: PositiveInt = 8
    """Maximum depth, in steps, to which the tree is expanded."""
    exploration: NonNegative = 1.0
    """Weight of exploration in UCT."""


class Mutation(Section):
    mutants_per_line: PositiveInt = 2
    """Maximum number of mutants of one line of a reference solution."""
    right_solutions: NonNegativeInt = 0
    """With another method, on math: also mutate this many correct solutions per problem, sampled ones first."""
    seconds: Seconds = 1.0
    """For code: a mutant fails after this much CPU time, or three times its reference's if that is more."""


class PinnedModel(Section):
    model: Name | None = None
    """Hub name or folder of a reward model."""
    revision: Name = "main"
    """Hub branch, tag or commit. For a folder, any name for its present content."""
    layout: Literal["token_classifier", "skywork", "plus_minus", "chat_plus_minus", "qwen"] | None = None
    """Input format of a reward model that prmflow did not train; null recognises a published one."""
    step_tag: Name | None = None
    """The tag that ends a step in that layout; null uses the layout's default."""


class Teacher(PinnedModel):
    threshold: Share = 0.2
    """A step is labelled wrong when the teacher's probability that it is wrong exceeds this."""
    labels: Literal["step", "outcome"] = "step"
    """Label each step up to the first wrong one, or only the whole solution."""


class Judge(Section):
    model: Name | None = None
    """Name of the chat model at `runtime.judge_url`."""
    revision: Name = "main"
    """Change this when the name points to another model, so that stored verdicts are not reused."""
    max_tokens: PositiveInt = 1024
    """Token limit of one verdict."""
    max_requests: NonNegativeInt | None = None
    """Most requests in a run, retries included; null is no limit. Stored verdicts cost none."""


class Select(PinnedModel):
    method: Literal["all", "uniform", "active"] = "all"
    """Which solutions are labelled. `active` needs a selector in `model`."""
    solutions: PositiveInt = 4
    """Solutions chosen per problem."""
    wrong_share: Share = 0.8
    """With `active`: the fraction of chosen solutions that are the highest-scoring wrong ones."""


class Annotate(Section):
    """How steps are labelled."""

    method: Annotated[str, or_import_path(*ANNOTATORS)] = "omegaprm"
    """omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path."""
    budget: NonNegativeInt = 64
    """Maximum number of new rollouts per problem; a single sampled step counts as one."""
    rollouts_per_probe: PositiveInt = 8
    """Rollouts that estimate the value of one prefix."""
    filter: Literal["auto", "mixed", "none"] = "auto"
    """`mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts."""
    spans: Annotated[int, Field(ge=2)] | None = None
    """Split solutions into equal-length spans, this many for an average solution; null keeps the policy's steps."""
    cut_rollouts: Literal["unknown", "wrong"] = "unknown"
    """Whether a rollout truncated by the token limit is ignored (`unknown`) or counts as `wrong`."""
    options: dict[str, Any] = {}
    """Parameters for a custom annotator."""
    omegaprm: OmegaPrm = OmegaPrm()
    adaptive: Adaptive = Adaptive()
    mcts: Mcts = Mcts()
    mutation: Mutation = Mutation()
    teacher: Teacher = Teacher()
    judge: Judge = Judge()
    select: Select = Select()
