"""Which models and labels a run needs, and parameters that conflict, so that it is refused before anything is sampled.

Nothing here asks which method was chosen. It reads the records of the annotator, the objective and the domain, so a
plugin is checked as a built-in method is.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from pydantic import BaseModel, ValidationError

from prmflow.annotators.annotator import get_annotator
from prmflow.config.data_stages import AnnotateParams, PinnedModel, PolicyParams
from prmflow.config.hub import ModelSource, awaits_parent, backbone_source, labeller_source, policy_source
from prmflow.config.model_stages import FINE_TUNING_ONLY, TrainParams
from prmflow.config.params import Params
from prmflow.config.plugins import ANNOTATORS, SEARCHES
from prmflow.core.errors import InputError
from prmflow.core.files import digest
from prmflow.domains.domain import get_domain
from prmflow.sampling.judge import reply_identities
from prmflow.sampling.sampler import policy_identity
from prmflow.training.objective import get_objective
from prmflow.training.parent import base_of


def has_own_labels(params: Params) -> bool:
    """Whether the annotate stage has anything to label. If not, training has only the imported labels."""
    generate, annotator = params.generate, get_annotator(params.annotate)
    # A workspace of step labels may name a teacher that waits for samples, and must not load it until then.
    has_judge = annotator.needs_judge and params.annotate.judge.model is not None
    labels_logs = annotator.labels_logs and (params.prepare.prefer_outcomes or has_judge)
    return generate.logged.train or generate.samples.train > 0 or annotator.needs_reference or labels_logs


def needs_policy(params: Params) -> bool:
    logged = params.generate.logged
    draws = any(count and not getattr(logged, split) for split, count in params.generate.samples if split != "extra")
    rolls_out = has_own_labels(params) and get_annotator(params.annotate).needs_rollouts
    return draws or rolls_out or runs_searches(params)


def runs_searches(params: Params) -> bool:
    """A split with no samples is to stay unseen, and has no votes to set a search beside."""
    split, generate = params.search.split, params.generate
    return bool(params.search.methods and (getattr(generate.samples, split) or getattr(generate.logged, split)))


def sampled_policies(params: Params) -> list[PolicyParams]:
    """The settings that the stages sample with: the policy's own, a search's, and greedy decoding."""
    return [params.policy, searching := params.search.applied_to(params.policy), searching.greedy()]


def journals_in_use(params: Params) -> set[str]:
    """The folders of .prmflow/samples that a run reads. It loads no plugin, whose code may have changed or gone."""
    policies = [policy_identity(each, params.domain) for each in sampled_policies(params)]
    return {digest(identity) for identity in (*policies, *reply_identities(params.annotate.judge))}


def labeller_sources(params: Params) -> dict[str, ModelSource]:
    """The reward models that the annotate stage loads, by their section of `annotate`."""
    annotate = params.annotate
    used = {"teacher": get_annotator(annotate).needs_teacher, "select": annotate.select.method == "active"}
    roles = [role for role in used if used[role] and has_own_labels(params)]
    return {role: labeller_source(getattr(annotate, role), role) for role in roles}


def local_models(params: Params) -> Iterator[ModelSource]:
    """The models that the stages load themselves, as opposed to those behind a URL."""
    if needs_policy(params) and not params.runtime.urls:
        yield policy_source(params.policy)
    if not awaits_parent(params.train):
        yield from dict.fromkeys([backbone_source(params.train), backbone_source(running_backbone(params.train))])
    yield from labeller_sources(params).values()


def running_backbone(params: TrainParams) -> TrainParams:
    """For plans and estimates, which must not need the Hub: a model there is taken to be what training runs."""
    with suppress(InputError):  # Checking the folder says what is wrong with it.
        if backbone_source(params).folder:
            return base_of(params)
    return params


def unused_parameters(params: Params) -> set[str]:
    """The parameters and sections that the chosen methods do not read. None of them is one that dvc.yaml names."""
    policy, annotate, train, searches = params.policy, params.annotate, params.train, set(params.search.methods)
    annotator, is_tuned, samples = get_annotator(annotate), train.mode == "fine_tune", needs_policy(params)
    in_roles, has_plugin_search = policy.steps == "thought_expression", bool(searches - SEARCHES.keys())
    is_used_if: dict[str, object] = {
        "code runtime.sandbox": params.domain != "math",
        "policy.model policy.revision policy.prompt policy.temperature policy.top_p policy.max_tokens": samples,
        "policy.seed runtime.engine runtime.urls runtime.api_key_variable runtime.vllm_command": samples,
        "runtime.embedded_batch runtime.grader_timeouts": samples,
        "runtime.startup_seconds runtime.request_seconds runtime.retry_seconds": samples or annotator.needs_judge,
        "policy.instruction policy.chat_template_kwargs": samples and policy.prompt != "few_shot",
        "policy.thought_prompt policy.expression_prompt policy.expression_temperature": in_roles,
        "annotate.budget annotate.rollouts_per_probe annotate.spans annotate.cut_rollouts": annotator.needs_rollouts,
        "annotate.options": annotate.method not in ANNOTATORS,
        **{f"annotate.{name}": annotate.method == name for name in ("omegaprm", "adaptive", "mcts")},
        "annotate.teacher": annotator.needs_teacher,
        "annotate.judge runtime.judge_url runtime.judge_key_variable": annotator.needs_judge,
        "runtime.judge_requests_per_minute": annotator.needs_judge,
        "annotate.select": annotate.select.method != "all",
        " ".join(f"train.{name}" for name in FINE_TUNING_ONLY if name != "lora_alpha"): is_tuned,
        "runtime.offload runtime.checkpoint_seconds": is_tuned,
        "train.lora_alpha": train.lora_rank,
        "train.frozen": not is_tuned,
        "train.parent": train.is_warm,
        "train.pair_gap train.pair_target": get_objective(train).steps_per_term > 1,
        "search.also search.greedy search.problems search.candidates search.max_steps search.budget": searches,
        "search.aggregation search.temperature": searches,
        "search.expression_temperature": searches and in_roles,
        "search.beams": searches & {"beam", "dvts"} or has_plugin_search,
        "search.iterations search.accept": "hgs" in searches,
        "search.walks": "mcts" in searches,
        "search.options": has_plugin_search,
    }
    return {name for names, is_used in is_used_if.items() if not is_used for name in names.split()}


def refuse_conflicts(params: Params) -> Params:
    if reasons := list(_conflicts(params)):
        raise InputError("\n".join(reasons))
    return params


def _conflicts(params: Params) -> Iterator[str]:
    if params.policy.prompt == "chat_api":
        yield from _chat_api_conflicts(params)
    yield from get_domain(params).conflicts(params)
    if params.train.mode == "fine_tune" and params.train.precision == "int8":
        yield "train.precision is int8, which cannot be fine-tuned. Set it to auto, or train.mode to frozen."
    if params.runtime.offload in ("optimizer", "all") and params.train.zero_stage not in ("auto", 3):
        yield f"runtime.offload is {params.runtime.offload}, which needs ZeRO-3. Set train.zero_stage to auto or 3."
    if has_own_labels(params):
        yield from _annotation_conflicts(params)
    if get_objective(params.train).on_whole_solutions:
        yield from _outcome_conflicts(params)


def _chat_api_conflicts(params: Params) -> Iterator[str]:
    cannot = "policy.prompt is chat_api, which cannot continue a half-written solution"
    if not params.runtime.urls and params.runtime.engine != "vllm":
        yield "policy.prompt is chat_api, which needs a server. Give one in runtime.urls, or set the prompt to chat."
    if params.policy.steps == "thought_expression":
        yield f"{cannot} as policy.steps: thought_expression needs. Use line, paragraph or pattern."
    if has_own_labels(params) and get_annotator(params.annotate).needs_rollouts:
        yield f"{cannot} as {params.annotate.method} needs. Set annotate.method to outcome, teacher or judge."
    if set(params.search.methods) - {"best_of_n"}:
        yield f"{cannot} as a search by steps needs. Set search.method to best_of_n or none."


def _annotation_conflicts(params: Params) -> Iterator[str]:
    annotate, method, annotator = params.annotate, params.annotate.method, get_annotator(params.annotate)
    samples = params.generate.samples.train
    takes_logs = params.generate.logged.train or (annotator.labels_logs and not samples)
    if annotator.filters_problems(annotate) and not takes_logs and samples < 2:
        yield "annotate.filter needs a right and a wrong sample of a problem. Set generate.samples.train to 2 or more."
    yield from annotator.conflicts(annotate, params.policy)
    if not annotator.labels_samples and annotate.select.method != "all":
        yield f"{method} writes its own solutions, so none can be chosen for it. Set annotate.select.method to all."
    if annotate.spans and params.policy.steps == "thought_expression":
        yield "annotate.spans cuts inside steps, and thought_expression samples whole ones. Set it to null."
    if annotator.needs_judge and not (annotate.judge.model and params.runtime.judge_url):
        yield f"annotate.method is {method}, which needs a judge. Set annotate.judge.model and runtime.judge_url."
    if annotator.needs_teacher:
        yield from _unpinned("annotate.teacher.model", annotate.teacher)
    if annotate.select.method == "active":
        yield from _unpinned("annotate.select.model", annotate.select)
    if annotator.options:
        yield from _option_conflicts(annotator.options, annotate)


def _option_conflicts(schema: type[BaseModel], params: AnnotateParams) -> Iterator[str]:
    try:
        schema.model_validate(params.options, extra=schema.model_config.get("extra", "forbid"))
    except ValidationError as error:
        known = ", ".join(schema.model_fields)
        for each in error.errors():
            key = ".".join(["annotate.options", *map(str, each["loc"])])
            yield f"{key} does not suit {params.method}: {each['msg']}. Its options are {known}."


def _unpinned(key: str, pinned: PinnedModel) -> Iterator[str]:
    if pinned.model is None:
        yield f"{key} is not set. Give a reward model's Hub name or folder."
    elif pinned.model.startswith("models:") or PurePath(pinned.model).parts[:1] == ("outputs",):
        yield (
            f"{key} must be a fixed input that `dvc repro` can read, and {pinned.model} is the pipeline's own product. "
            "Copy the model to a folder of its own, as in `cp -r outputs/model selector`."
        )


def _outcome_conflicts(params: Params) -> Iterator[str]:
    annotator = get_annotator(params.annotate)
    learns = f"train.loss is {params.train.loss}, which learns from whole solutions"
    teacher_stops_at_errors = annotator.needs_teacher and params.annotate.teacher.labels == "step"
    # With nothing to annotate, the outcomes are those that prepare has read from logs.
    lacks_samples = annotator.needs_rollouts and not has_own_labels(params)
    if lacks_samples or not annotator.gives_outcomes or teacher_stops_at_errors:
        yield (
            f"{learns}, and none gets an outcome label. Use logs with outcomes or sample training solutions, and set "
            "annotate.method to outcome, or to teacher with annotate.teacher.labels: outcome."
        )
    if params.train.view in ("last_expression", "next_thought"):
        yield f"{learns}, and the view {params.train.view} never shows one. Set train.view to full or math."
    if params.train.stop_at_first_error or params.train.min_visits > 1:
        yield f"{learns}, each seen once. Set train.stop_at_first_error to false and train.min_visits to 1."
    if params.evaluate.aggregation not in ("auto", "last"):
        yield f"{learns} and is read at their end. Set evaluate.aggregation to last."
