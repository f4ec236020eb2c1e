"""The few figures by which runs are compared at a glance, in DVC's tables and MLflow's.

They are validation's, since choosing between runs is tuning. Their names are short, so that a row fits 120 columns.
"""

from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import AnswerFigures, Estimate, StepFigures
from prmflow.evaluation.robustness import read_robustness
from prmflow.pipeline.workspace import Workspace


def headline(workspace: Workspace) -> dict[str, float]:
    """The number of problems, and the others in percent. A figure that was not measured is left out."""
    answers = AnswerFigures.read(workspace.metrics("evaluate")).get("validation")
    steps = StepFigures.read(workspace.metrics("steps")).get("validation")
    searches = AnswerFigures.read(workspace.metrics("search")).get("validation")
    robustness = read_robustness(workspace.metrics("robustness")).get("validation")

    figures: dict[str, Estimate | float | None] = {}
    if answers:
        reranked = answers.methods[Calibration.load(workspace.calibration).selection]
        figures |= {"vote": answers.methods["majority_vote"].accuracy, "reranked": reranked.accuracy}
        figures |= {"gain": reranked.gain, "gain_low": reranked.gain.low, "ranking": answers.ranking}
    if searches and searches.searches:
        gain = next(iter(searches.searches.values())).gain
        figures |= {"search": gain, "search_low": gain.low}
    if steps:
        figures["f1"] = steps.f1
    if steps and not answers:
        figures |= {"f1_lead": steps.f1_lead, "step_auc": steps.step_auc, "step_lead": steps.step_auc_lead}
        figures |= {"outcome_auc": steps.outcome_auc, "outcome_lead": steps.outcome_auc_lead}
    if robustness and robustness.methods:
        figures["fooled"] = robustness.methods[robustness.worst].fooled
    shares = {name: each.value if isinstance(each, Estimate) else each for name, each in figures.items()}
    problems = next((each.problems for each in (answers, steps) if each), 0)
    return {"problems": problems} | {name: round(100 * each, 1) for name, each in shares.items() if each is not None}
