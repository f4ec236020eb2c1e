"""Sizing a preset to a user's data: the token limits, the held-out shares, and limits on the number of problems."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from prmflow.annotators.annotator import get_annotator
from prmflow.config.document import Document, validate
from prmflow.config.params import Params
from prmflow.config.preparation import Limits
from prmflow.core.errors import InputError
from prmflow.data.splits import Splits
from prmflow.pipeline.needs import needs_policy
from prmflow.pipeline.preset_choice import backbones_that_fit
from prmflow.pipeline.survey import Survey, questions_in
from prmflow.pipeline.workspace import Workspace
from prmflow.planning.published import published_sizes

MIN_SAMPLE_TOKENS, MAX_SAMPLE_TOKENS = 256, 2048
"""A sample that ends sooner costs no more for a high limit, and problems that are added later may be longer."""
MAX_LENGTH = 8192
HELD_OUT = 400
"""The validation problems to aim for. With 300, the gate nearly always promotes a model that is 5 points better."""
MIXED_SHARE = 0.4
"""A cautious guess at the problems that get both right and wrong samples. Only those count for the gate."""
SMALL_DATAS_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
SHARE_OF_TOO_LITTLE = 0.4
"""Where no share gives the gate enough, this one soon will as the data grows."""
FIRST_RUN_SECONDS = 12 * 3600
"""Every problem is used, also those added later, unless the first run would take longer than this."""
MIN_TRAIN = 200
BACKBONE_SECONDS = 4000
"""A larger backbone finds far more errors, and is worth about an hour."""


def lift_limits(document: Document) -> None:
    """What holds for any data, and so also for data that cannot be read yet."""
    document["prepare"].pop("limit", None)
    if needs_policy(params := validate(document)):
        document.setdefault("policy", {})["max_tokens"] = max(params.policy.max_tokens, MIN_SAMPLE_TOKENS)


def choose_backbone(document: Document, workspace: Workspace, survey: Survey) -> None:
    """The largest that this machine can run on all of the data in time, or else the smallest."""
    from prmflow.pipeline.estimate import first_run_seconds

    def seconds(backbone: str) -> float:
        params = validate(document | {"train": document["train"] | {"backbone": backbone}})
        return first_run_seconds(workspace, params, splits)

    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        splits, (*larger, smallest) = survey.splits(validate(document)), backbones_that_fit()
        document["train"]["backbone"] = next((each for each in larger if seconds(each) <= BACKBONE_SECONDS), smallest)


def size_to_data(document: Document, workspace: Workspace, survey: Survey) -> None:
    params, collection = validate(document), survey.collection
    has_references = any(problem.worked_solution for problem in collection.problems)
    if get_annotator(params.annotate).needs_reference and not (has_references or collection.labelled):
        document["annotate"] = {"method": "omegaprm", "budget": 8, "rollouts_per_probe": 4}
        document["generate"]["samples"]["train"] = 4
        document["train"]["loss"] = "soft"
    fit_lengths(document, survey, only_if_cut=False)
    _fit_shares(document, survey)
    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        _fit_time(document, workspace, survey.splits(validate(document)))


def fit_lengths(document: Document, survey: Survey, only_if_cut: bool) -> None:
    """Raises the token limits. With `only_if_cut`, a limit that suits three quarters of the data is kept."""
    params = validate(document)
    sample, length = params.policy.max_tokens if needs_policy(params) else 0, params.train.max_length
    if sample and not (only_if_cut and survey.sample_tokens(0.75) <= sample):
        sample = max(sample, min(64 * math.ceil(survey.sample_tokens(0.99) / 64), MAX_SAMPLE_TOKENS))
        document.setdefault("policy", {})["max_tokens"] = sample

    def longest(share: float) -> float:
        return max(survey.question_tokens(share) + sample, survey.labelled_tokens(share), 1)

    if not (only_if_cut and longest(0.75) <= length):
        context = published_sizes(params.train.backbone)["max_position_embeddings"]
        # A frozen backbone keeps nothing for a backward pass, so room for longer data costs it nothing now.
        wanted = MAX_LENGTH if params.train.mode == "frozen" else 2 ** math.ceil(math.log2(longest(0.99)))
        document["train"]["max_length"] = max(length, min(wanted, context, MAX_LENGTH))


def _fit_shares(document: Document, survey: Survey) -> None:
    """Holds out as much as the gate needs: a small share of much data, and up to half of little."""
    params = validate(document)
    needed = _needed_for_the_gate(params)
    share = min(max(math.ceil(100 * max(HELD_OUT, 1.2 * needed) / max(survey.questions, 1)) / 100, 0.02), 0.25)
    document["prepare"] |= {"validation_share": share, "test_share": min(params.prepare.test_share, share, 0.1)}
    if share * survey.questions < 2 * needed and share == SMALL_DATAS_SHARES[0]:
        enough = (each for each, count in _validation_sizes(document, survey) if count >= needed)
        document["prepare"]["validation_share"] = next(enough, SHARE_OF_TOO_LITTLE)


def _needed_for_the_gate(params: Params) -> float:
    is_sampled = params.generate.samples.validation and not params.registry.judges_steps
    return params.registry.min_problems / (1 - params.evaluate.tuning_share) / (MIXED_SHARE if is_sampled else 1)


def _fit_time(document: Document, workspace: Workspace, splits: Splits) -> None:
    """If all of `splits` would take too long, limits the held-out problems, and then those for training."""
    from prmflow.pipeline.estimate import first_run_seconds

    params = validate(document)

    def seconds(limits: dict[str, int]) -> float:
        return first_run_seconds(workspace, params, _first_of(splits, Limits(**limits)))

    if seconds({}) <= FIRST_RUN_SECONDS:
        return
    # Held-out problems get up to a third of the time, but the gate gets what it needs. Test decides nothing.
    needed = math.ceil(1.2 * _needed_for_the_gate(params))
    for most in (2 * HELD_OUT, HELD_OUT, HELD_OUT // 2):
        wanted = {"validation": max(most, needed), "test": most // 2, "extra": most // 2}
        limits = {name: limit for name, limit in wanted.items() if questions_in(splits, name) > limit}
        if seconds(limits | {"train": 1}) <= FIRST_RUN_SECONDS / 3:
            break
    if (whole := seconds(limits)) > FIRST_RUN_SECONDS and (train := questions_in(splits, "train")) > MIN_TRAIN:
        least = seconds(limits | {"train": MIN_TRAIN})
        fitting = MIN_TRAIN + (train - MIN_TRAIN) * max(FIRST_RUN_SECONDS - least, 0) / max(whole - least, 1)
        limits["train"] = int(float(f"{fitting:.2g}"))
    document["prepare"]["limit"] = limits


def _validation_sizes(document: Document, survey: Survey) -> Iterator[tuple[float, int]]:
    for share in SMALL_DATAS_SHARES:
        params = validate(document | {"prepare": document["prepare"] | {"validation_share": share}})
        with suppress(InputError):
            yield share, questions_in(survey.splits(params), "validation")


def _first_of(splits: Splits, limits: Limits) -> Splits:
    """About what the limits would leave, without the time that splitting again takes."""
    problems, labelled = {}, {}
    for name, trees in splits.labelled.items():
        kept = set(sorted({tree.problem.id for tree in trees})[: getattr(limits, name)])
        labelled[name] = [tree for tree in trees if tree.problem.id in kept]
        problems[name] = splits.problems[name][: getattr(limits, name)]
    return replace(splits, problems=problems, labelled=labelled)
