"""Running one set of parameters beside a workspace, and reading how it did on validation."""

from prmflow.config.document import write_document
from prmflow.core.files import Record, read_json
from prmflow.core.problem import read_problems
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.leads import Outcomes, outcomes
from prmflow.evaluation.samples import read_samples
from prmflow.pipeline.dvc import repro
from prmflow.pipeline.sweep.grid import Trial
from prmflow.pipeline.workspace import Workspace


def run_trial(side: Workspace, trial: Trial) -> tuple[Record, Outcomes]:
    write_document(side.params_file, trial.document)
    repro.reproduce(side, *repro.STAGES)
    calibration = Calibration.load(side.calibration)
    samples = read_samples(side.scores("validation"), read_problems(side.problems("validation")))
    return _figures(side), outcomes(calibration.untouched(samples), calibration.scoring)


def _figures(side: Workspace) -> Record:
    reranking, steps, search = (
        read_json(side.metrics(name)).get("validation", {}) for name in ("evaluate", "steps", "search")
    )
    shown = ("problems", "ranking", "f1", "step_auc")
    row = {name: value for name, value in (steps | reranking).items() if name.startswith(shown)}
    if not reranking:
        return row
    row["majority_vote"] = reranking["majority_vote"]["accuracy"]
    row["label_tokens"] = sum(read_json(side.metrics(name))["tokens"] for name in ("generate-train", "annotate"))
    methods = {name: reranking[name] for name in ("weighted_vote", "best_of_n")}
    methods["search"] = next((own for name, own in search.items() if name.endswith("_search")), {})
    return row | {f"{method}_{name}": value for method, own in methods.items() for name, value in own.items()}
