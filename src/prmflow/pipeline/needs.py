"""Which models and labels a run needs, according to its parameters and the annotator's record."""

from collections.abc import Iterator
from contextlib import suppress

from prmflow.annotators.annotator import get_annotator
from prmflow.config.params import Params
from prmflow.config.sampling import Policy
from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.files import digest
from prmflow.inference.source import ModelSource, awaits_parent, backbone_source, labeller_source, policy_source
from prmflow.rollout.judge import reply_identities
from prmflow.rollout.sampler import policy_identity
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
    return draws or rolls_out or bool(params.search.methods)


def sampled_policies(params: Params) -> list[Policy]:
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


def running_backbone(params: Train) -> Train:
    """For plans and estimates, which must not need the Hub: a model there is taken to be what training runs."""
    with suppress(InputError):  # Checking the folder says what is wrong with it.
        if backbone_source(params).folder:
            return base_of(params)
    return params
