"""The scoring config that a workspace's model is trained with."""

from prmflow.config.params import Params
from prmflow.domains.loading import get_domain
from prmflow.reward.scores import ScoringConfig
from prmflow.training.objective import get_objective


def initial_scoring(params: Params) -> ScoringConfig:
    domain = get_domain(params)
    splitter, classes = domain.prompt(params.policy).splitter, get_objective(params.train).classes
    return ScoringConfig(
        params.train.view,
        neutral=params.train.neutral,
        thinking=params.policy.thinking,
        keeps_indentation=domain.is_preformatted,
        steps=splitter.steps,
        step_pattern=splitter.pattern,
        # The chances of a step's sentences can be multiplied only if there are two classes.
        by_sentence=params.train.view == "full" and not domain.is_preformatted and classes == 1,
        has_finished=True,
    )
