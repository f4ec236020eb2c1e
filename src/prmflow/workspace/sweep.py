"""A grid of parameter values, the copy of a workspace that it runs in, and how each trial did on validation."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from prmflow.config.document import Document, assign, read_document, validate, write_document
from prmflow.config.params import Params
from prmflow.config.section import PARENTS, PinnedVersion
from prmflow.core.errors import InputError
from prmflow.core.files import read_json, write_text
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import AnswerFigures, Estimate, Figures, MethodFigures, StepFigures
from prmflow.evaluation.votes import Outcomes, outcomes
from prmflow.workspace.creation import DVC_CONFIG
from prmflow.workspace.dvc import repro
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.dvc.storage import cache_folder
from prmflow.workspace.folder import Workspace
from prmflow.workspace.preflight import check_models
from prmflow.workspace.results import stored_scores

Grid = dict[str, list[str]]
"""Each parameter's values, as YAML."""

NOT_SHARED = {
    *("params.yaml", "dvc.yaml", "dvc.lock", "parent.dvc", "outputs", "metrics", "headline.json"),
    *("mlflow.db", "mlartifacts", "reproduced"),
}
# Choosing between runs is tuning.
TEST_UNSEEN = ("generate.samples.test=0", "generate.samples.extra=0")
SPLITTING = ("prepare.validation_share", "prepare.test_share", "prepare.split_revision")
TrialOutcomes = tuple[Outcomes, Outcomes]
"""Of ranking, and of the weighted vote."""


@dataclass(frozen=True)
class Trial:
    values: dict[str, str]
    document: Document
    params: Params


def read_grid(assignments: Sequence[str]) -> Grid:
    grid = {}
    for assignment in assignments:
        key, _, text = map(str.strip, assignment.partition("="))
        try:
            values = YAML(typ="safe", pure=True).load(f"[{text}]")
        except YAMLError:
            values = []
        if not values or key in grid:
            raise InputError(f"--grid takes each key once, as in train.loss=soft,hard, and got {assignment!r}.")
        if key in SPLITTING:
            raise InputError(
                f"--grid cannot vary {key}: questions keep their splits, and all trials are judged on the same ones. "
                "To vary how much is trained on, use prepare.limit.train."
            )
        grid[key] = [each if isinstance(each, str) else json.dumps(each) for each in values]
    return grid


def trials(workspace: Workspace, grid: Grid, pin: Callable[[str], PinnedVersion] | None = None) -> list[Trial]:
    """Every combination, checked. `pin` gives the version that a backbone in the registry names."""
    # A search that does not vary is not worth its cost.
    search = "search.split=validation" if any(key.startswith("search.") for key in grid) else "search.method=none"
    found = []
    for combination in product(*grid.values()):
        values, document = dict(zip(grid, combination, strict=True)), read_document(workspace.params_file)
        assignments = [f"{key}={value}" for key, value in values.items()]
        for assignment in (*assignments, search, *TEST_UNSEEN):
            assign(document, assignment)
        try:
            params = validate(document, workspace.root)
            if pin and (params.train.is_warm or params.train.parent):
                parent = pin(params.train.backbone).text if params.train.is_warm else "null"
                params = validate(document, workspace.root, [f"train.parent={parent}"])
            check_models(workspace, params)
        except InputError as error:
            raise InputError(f"With {', '.join(assignments)}: {error}") from None
        found.append(Trial(values, document, params))
    return found


@contextmanager
def side_workspace(workspace: Workspace) -> Iterator[Workspace]:
    """Shares the workspace's files, samples, features and DVC cache, and leaves its parameters and results as they are.

    DVC's run cache is part of that cache, so a stage that has ever run with the same inputs is not run again.
    """
    cache = cache_folder(workspace)
    workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sweep-", dir=workspace.state) as folder:
        side = Workspace(Path(folder))
        for entry in workspace.root.iterdir():
            if entry.name not in NOT_SHARED and not entry.name.startswith("."):
                (side.root / entry.name).symlink_to(entry)
        if not side.splits_lock.is_symlink():  # What a trial trains or tunes on is recorded, also before any run.
            side.splits_lock.symlink_to(workspace.splits_lock)
        shutil.copy(workspace.root / "dvc.yaml", side.root)
        write_text(side.root / ".dvcignore", "__pycache__/\n")
        write_text(side.root / ".dvc" / "config", f'{DVC_CONFIG}    no_scm = true\n[cache]\n    dir = "{cache}"\n')
        side.state.mkdir()
        stores = [(side.journals, workspace.journals), (side.features, workspace.features)]
        for own, shared in (*stores, (side.root / PARENTS, workspace.root / PARENTS)):
            shared.mkdir(exist_ok=True)
            own.symlink_to(shared)
        yield side


class SweepRow(Figures):
    values: dict[str, str]
    error: str | None = None
    problems: int | None = None
    f1: Estimate | None = None
    step_auc: Estimate | None = None
    f1_lead: Estimate | None = None
    step_auc_lead: Estimate | None = None
    outcome_auc: Estimate | None = None
    outcome_auc_lead: Estimate | None = None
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
    repro.reproduce(side, *STAGES)
    calibration = Calibration.load(side.calibration)
    judged = stored_scores(side, "validation").without(calibration.problem_ids).samples
    ranking, vote = (outcomes(judged, metric, calibration.scoring) for metric in ("ranking", "weighted_vote"))
    return _row(side, trial), (ranking, vote)


def _row(side: Workspace, trial: Trial) -> SweepRow:
    row = SweepRow(values=trial.values)
    if steps := StepFigures.read(side.metrics("steps")).get("validation"):
        row.problems, row.f1, row.step_auc = steps.problems, steps.f1, steps.step_auc
        row.f1_lead, row.step_auc_lead = steps.f1_lead, steps.step_auc_lead
        row.outcome_auc, row.outcome_auc_lead = steps.outcome_auc, steps.outcome_auc_lead
    if answers := AnswerFigures.read(side.metrics("evaluate")).get("validation"):
        row.problems, row.ranking_problems, row.ranking = answers.problems, answers.ranking_problems, answers.ranking
        row.majority_vote = answers.methods["majority_vote"].accuracy.value
        row.weighted_vote, row.best_of_n = answers.methods["weighted_vote"], answers.methods["best_of_n"]
        row.label_tokens = sum(read_json(side.metrics(name))["tokens"] for name in ("generate-train", "annotate"))
    if search := AnswerFigures.read(side.metrics("search")).get("validation"):
        row.search = next(own for name, own in search.methods.items() if name.endswith("_search"))
    return row
