"""Parameters that are each valid, and make no sense together. They are refused before anything is sampled."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from prmflow.config.annotation import ANNOTATORS, PinnedModel
from prmflow.config.params import Params

GIVE_PAIRS = ("omegaprm", "adaptive", "every_step", "mcts", "mutation")


@dataclass(frozen=True)
class DataSummary:
    """What the data holds for training, besides problems."""

    imported_labels: int
    neutral_labels: int
    widest_pair_gap: float
    """The most that two imported sibling labels differ by."""
    worked_solutions: int
    extra_problems: int = 0


def conflicts(params: Params) -> Iterator[str]:
    """Those that the parameters alone show."""
    yield from _sampling_conflicts(params)
    yield from _code_conflicts(params)
    if params.train.mode == "fine_tune" and params.train.precision == "int8":
        yield "train.precision is int8, which cannot be fine-tuned. Set it to auto, or train.mode to frozen."
    if params.runtime.offload in ("optimizer", "all") and params.train.zero_stage not in ("auto", 3):
        yield f"runtime.offload is {params.runtime.offload}, which needs ZeRO-3. Set train.zero_stage to auto or 3."
    if params.has_own_labels:
        yield from _annotation_conflicts(params)
    if params.train.loss == "outcome":
        yield from _outcome_conflicts(params)
    split, generate = params.search.split, params.generate
    if params.search.methods and not (getattr(generate.samples, split) or getattr(generate.logged, split)):
        yield (
            f"generate.samples.{split} is 0, and a search on {split} is measured against those samples. Set "
            "search.split to a split that has samples, or search.method to none."
        )


def data_conflicts(params: Params, summary: DataSummary) -> Iterator[str]:
    """Those that show once the data has been read."""
    train, method = params.train, params.annotate.method
    import_some = "Put a file of step labels, such as PRM800K, into the data folder"
    is_plugin = params.has_own_labels and method not in ANNOTATORS
    mutates_code = method == "mutation" and params.domain == "code"
    if not params.has_own_labels and not summary.imported_labels:
        yield f"generate.samples.train is 0, and no imported label is left for training. {import_some}, or raise it."
    elif train.loss == "three_class" and not (summary.neutral_labels or is_plugin or mutates_code):
        yield f"train.loss is three_class, and no training label is neutral. {import_some}, or use the hard loss."
    gives_pairs = method in GIVE_PAIRS or params.annotate.mutation.right_solutions
    has_own_pairs = is_plugin or (params.has_own_labels and gives_pairs)
    if train.loss == "pairwise" and not has_own_pairs and summary.widest_pair_gap <= train.pair_gap:
        yield (
            "train.loss is pairwise, and nothing gives pairs: no imported sibling steps differ by more than "
            "train.pair_gap, and no annotator values alternatives to a step. Set annotate.method to mcts or omegaprm, "
            "or use another loss."
        )
    if train.tune_epochs and train.mode == "fine_tune" and not summary.worked_solutions:
        yield (
            f"train.tune_epochs is {train.tune_epochs}, and no training problem has a worked solution. Add a "
            "`solution` column, or set it to 0."
        )
    if method == "mutation" and not summary.worked_solutions and not summary.imported_labels:
        yield (
            "annotate.method is mutation, and no training problem has a solution to mutate. Add a `solution` column, "
            "or set it to omegaprm and raise generate.samples.train."
        )
    if params.search.methods and params.search.split == "extra" and not summary.extra_problems:
        yield "search.split is extra, and there is no such set. Put problems into data/held_out, or set it to test."


def _code_conflicts(params: Params) -> Iterator[str]:
    if params.domain != "code":
        return
    if params.policy.steps != "line" or params.annotate.spans:
        yield "A step of code is a statement. Set policy.steps to line, and annotate.spans to null."
    if params.train.view != "full":
        yield f"train.view is {params.train.view}, which shows only a step's math. Set it to full for code."


def _sampling_conflicts(params: Params) -> Iterator[str]:
    policy = params.policy
    if policy.prompt != "chat_api":
        return
    cannot = "policy.prompt is chat_api, which cannot continue a half-written solution"
    if not params.runtime.urls and params.runtime.engine != "vllm":
        yield "policy.prompt is chat_api, which needs a server. Give one in runtime.urls, or set the prompt to chat."
    if policy.steps == "thought_expression":
        yield f"{cannot} as policy.steps: thought_expression needs. Use line, paragraph or pattern."
    if params.has_own_labels and params.annotate.needs_rollouts:
        yield f"{cannot} as {params.annotate.method} needs. Set annotate.method to outcome, teacher or judge."
    if set(params.search.methods) - {"best_of_n"}:
        yield f"{cannot} as a search by steps needs. Set search.method to best_of_n or none."


def _annotation_conflicts(params: Params) -> Iterator[str]:
    annotate, method = params.annotate, params.annotate.method
    if annotate.needs_mixed_samples and not params.generate.logged.train and params.generate.samples.train < 2:
        yield "annotate.filter needs a right and a wrong sample of a problem. Set generate.samples.train to 2 or more."
    if method in ("every_step", "consensus") and annotate.budget < annotate.rollouts_per_probe:
        yield f"annotate.budget does not pay for one probe of {annotate.rollouts_per_probe} rollouts. Raise it."
    if method == "mcts" and annotate.budget < annotate.mcts.candidates + 2:
        yield "annotate.budget does not pay for one expansion and two rollouts of mcts. Raise it."
    if method in ("mcts", "mutation") and annotate.select.method != "all":
        yield f"{method} writes its own solutions, so none can be chosen for it. Set annotate.select.method to all."
    if annotate.spans and (method == "mcts" or params.policy.steps == "thought_expression"):
        yield "annotate.spans cuts inside steps, and mcts and thought_expression sample whole ones. Set it to null."
    if method == "mutation" and params.domain != "code" and (annotate.spans or params.policy.steps != "line"):
        yield "annotate.method is mutation, which labels lines. Set policy.steps to line, and annotate.spans to null."
    if annotate.needs_judge and not (annotate.judge.model and params.runtime.judge_url):
        yield f"annotate.method is {method}, which needs a judge. Set annotate.judge.model and runtime.judge_url."
    if method == "teacher":
        yield from _unpinned("annotate.teacher.model", annotate.teacher)
    if annotate.select.method == "active":
        yield from _unpinned("annotate.select.model", annotate.select)


def _unpinned(key: str, pinned: PinnedModel) -> Iterator[str]:
    if pinned.model is None:
        yield f"{key} is not set. Give a reward model's Hub name or folder."
    elif pinned.model.startswith("models:") or PurePath(pinned.model).parts[:1] == ("outputs",):
        yield (
            f"{key} must be a fixed input that `dvc repro` can read, and {pinned.model} is the pipeline's own product. "
            "Copy the model to a folder of its own, as in `cp -r outputs/model selector`."
        )


def _outcome_conflicts(params: Params) -> Iterator[str]:
    annotate, baseline = params.annotate, "train.loss is outcome, which learns from whole solutions"
    stops_early = annotate.needs_judge or (annotate.method == "teacher" and annotate.teacher.labels == "step")
    if not params.has_own_labels or stops_early or annotate.method in ("mcts", "mutation"):
        yield (
            f"{baseline}, and none gets an outcome label. Sample training solutions, and set annotate.method to "
            "outcome, or to teacher with annotate.teacher.labels: outcome."
        )
    if params.train.view in ("last_expression", "next_thought"):
        yield f"{baseline}, and the view {params.train.view} never shows one. Set train.view to full or math."
    if params.train.stop_at_first_error or params.train.min_visits > 1:
        yield f"{baseline}, each seen once. Set train.stop_at_first_error to false and train.min_visits to 1."
    if params.evaluate.aggregation not in ("auto", "last"):
        yield f"{baseline} and is read at their end. Set evaluate.aggregation to last."
