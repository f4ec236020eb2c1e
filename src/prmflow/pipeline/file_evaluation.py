"""Evaluating any model on the problems or the step labels of a file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from prmflow.config.params import Params
from prmflow.config.sampling import Samples
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.core.tree import Tree
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.figures import AnswerFigures, StepFigures
from prmflow.evaluation.first_errors import measure_steps
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.scoring import score_solutions, score_trees
from prmflow.evaluation.step_metrics import first_error_threshold
from prmflow.pipeline.models import open_sampler
from prmflow.pipeline.placement import serving_beside
from prmflow.reward.batcher import UNMERGED, Batcher
from prmflow.reward.protocol import Backend
from prmflow.reward.scores import ScoringConfig
from prmflow.rollout.solutions import generate_trees


class FileEvaluator:
    def __init__(self, backend: Backend, threshold: float | None) -> None:
        self._backend, self._scorer = backend, Batcher(backend, batch_size=UNMERGED)
        self._scoring: ScoringConfig = self._scorer.scoring
        if threshold is not None:
            self._scoring = replace(self._scoring, threshold=threshold)

    async def calibrate(self, labelled: Sequence[Tree]) -> None:
        solutions = await score_solutions(labelled, self._scorer, "tune the threshold")
        if (threshold := first_error_threshold(solutions, self._scoring)) is None:
            raise InputError("--tune-on needs solutions with an error and solutions with none. Give a larger file.")
        self._scoring = replace(self._scoring, threshold=threshold)

    async def first_errors(self, judged: HeldOut, whole: HeldOut) -> StepFigures:
        """The baseline learns from the rest of `whole` too."""
        solutions = await score_solutions(judged.labelled, self._scorer, "evaluate")
        baseline = word_baseline(judged.labelled, whole.without(judged.ids).labelled)
        return measure_steps(solutions, self._scoring, baseline)

    async def reranking(
        self, problems: Sequence[Problem], samples: int | None, params: Params, journals: Path | None
    ) -> AnswerFigures:
        """On the file's own solutions, unless it has none or `samples` asks for new ones."""
        own, trees, serving = params.generate.samples, list[Tree](), None
        if samples is None and (logged := [problem for problem in problems if LOGGED in problem.extra]):
            note(f"Using the file's own solutions, which {len(logged)} of {len(problems)} problems have.")
            problems, title, params = logged, "grade", _splitting_as(self._scoring, params)
        else:
            samples, title = samples or own.test or own.validation or Samples().test, f"sample {params.policy.model}"
            serving = serving_beside(self._backend, params)
        concurrency = params.runtime.concurrency
        async with open_sampler(params, journals, serving) as policy:
            await generate_trees(problems, samples, policy, trees.append, concurrency=concurrency, title=title)
        scored = await score_trees(trees, len(trees), policy.domain, self._scorer, "evaluate")
        return measure_reranking([each for _, each in scored], self._scoring)[0]


def _splitting_as(scoring: ScoringConfig, params: Params) -> Params:
    """The parameters with the model's own rule for cutting steps, if it saved one that a policy can have."""
    if scoring.steps in (None, "statement"):
        return params
    pattern = scoring.step_pattern or params.policy.step_pattern
    rule = {"steps": scoring.steps, "step_pattern": pattern, "thinking": scoring.thinking}
    return params.model_copy(update={"policy": params.policy.model_copy(update=rule)})
