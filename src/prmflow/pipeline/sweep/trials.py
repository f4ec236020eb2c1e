"""Running one set of parameters beside a workspace, and reading how it did on validation."""

from prmflow.config.document import write_document
from prmflow.core.files import read_json
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import AnswerFigures, Estimate, Figures, MethodFigures, StepFigures
from prmflow.evaluation.outcomes import Outcomes, outcomes
from prmflow.pipeline.dvc import repro
from prmflow.pipeline.evaluation import stored_scores
from prmflow.pipeline.sweep.grid import Trial
from prmflow.pipeline.workspace import Workspace

TrialOutcomes = tuple[Outcomes, Outcomes]
"""Of ranking, and of the weighted vote."""


class SweepRow(Figures):
    values: dict[str, str]
    error: str | None = None
    problems: int | None = None
    f1: Estimate | None = None
    step_auc: Estimate | None = None
    f1_lead: Estimate | None = None
    step_auc_lead: Estimate | None = None
    ranking_problems: int | None = None
    ranking: Estimate | None = None
    majority_vote: float | None = None
    label_tokens: int | None = None
    weighted_vote: MethodFigures | None = None
    best_of_n: MethodFigures | None = None
    search: MethodFigures | None = None
    run_id: str | None = None
    ranking_lead: Estimate | None = None
    """This and the next are paired with the first row."""
    weighted_vote_lead: Estimate | None = None

    def compare(self, own: TrialOutcomes, first: TrialOutcomes) -> None:
        leads = (ours - theirs for ours, theirs in zip(own, first, strict=True))
        self.ranking_lead, self.weighted_vote_lead = (lead.estimate() if lead else None for lead in leads)


def run_trial(side: Workspace, trial: Trial) -> tuple[SweepRow, TrialOutcomes]:
    write_document(side.params_file, trial.document)
    repro.reproduce(side, *repro.STAGES)
    calibration = Calibration.load(side.calibration)
    judged = stored_scores(side, "validation").without(calibration.problem_ids).samples
    ranking, vote = (outcomes(judged, metric, calibration.scoring) for metric in ("ranking", "weighted_vote"))
    return _row(side, trial), (ranking, vote)


def _row(side: Workspace, trial: Trial) -> SweepRow:
    row = SweepRow(values=trial.values)
    if steps := StepFigures.read(side.metrics("steps")).get("validation"):
        row.problems, row.f1, row.step_auc = steps.problems, steps.f1, steps.step_auc
        row.f1_lead, row.step_auc_lead = steps.f1_lead, steps.step_auc_lead
    if answers := AnswerFigures.read(side.metrics("evaluate")).get("validation"):
        row.problems, row.ranking_problems, row.ranking = answers.problems, answers.ranking_problems, answers.ranking
        row.majority_vote = answers.methods["majority_vote"].accuracy.value
        row.weighted_vote, row.best_of_n = answers.methods["weighted_vote"], answers.methods["best_of_n"]
        row.label_tokens = sum(read_json(side.metrics(name))["tokens"] for name in ("generate-train", "annotate"))
    if search := AnswerFigures.read(side.metrics("search")).get("validation"):
        row.search = next(own for name, own in search.methods.items() if name.endswith("_search"))
    return row
