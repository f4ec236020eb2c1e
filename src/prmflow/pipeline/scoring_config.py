"""The scoring config that a workspace's model is trained with."""

from prmflow.config.params import Params
from prmflow.domains.loading import get_domain
from prmflow.reward.scores import ScoringConfig


def initial_scoring(params: Params) -> ScoringConfig:
    domain = get_domain(params)
    splitter = domain.prompt(params.policy).splitter
    return ScoringConfig(
        params.train.view,
        neutral=params.train.neutral,
        thinking=params.policy.thinking,
        keeps_indentation=domain.is_preformatted,
        steps=splitter.steps,
        step_pattern=splitter.pattern,
    )
