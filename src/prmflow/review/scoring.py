"""Scoring behind the page. A child process scores a batch of solutions and ends, so no model stays in memory."""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from prmflow.core.errors import FAILURE_FILE_VARIABLE, reported_error
from prmflow.core.files import write_text
from prmflow.core.processes import child_environment, supervised
from prmflow.core.progress import note
from prmflow.pipeline.workspace import Workspace
from prmflow.review.priority import StepScores
from prmflow.review.ratings import Solution
from prmflow.reward.scores import SCORING_FILE

BATCH_FILE, URGENT_FILE = "batch.json", "urgent.json"
NO_MODEL = "There is no model yet, so no score orders the solutions. `prmflow run` trains one."


class BackgroundScorer:
    def __init__(self, workspace: Workspace, model: str | None, folder: Path) -> None:
        """With no `model`, the workspace's last trained one scores, once there is one. Requests go into `folder`."""
        self._workspace, self._model, self._folder = workspace, model, folder
        self.scores: dict[str, StepScores] = {}
        self.requested = 0
        self._failure: str | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def trouble(self) -> str | None:
        """Why no more solutions get scores."""
        return self._failure or (None if self._has_model() else NO_MODEL)

    def start(self, solutions: Sequence[Solution]) -> None:
        """Scores them in their order, unless others are being scored."""
        if solutions and not self.is_running and not self.trouble:
            self.requested = len(self.scores) + len(solutions)
            self._request(BATCH_FILE, solutions)
            # The child ends with this process, so nothing waits for the thread.
            self._thread = threading.Thread(target=self._score, daemon=True)
            self._thread.start()

    def hurry(self, solution: Solution) -> None:
        """Has the solution that is on the page scored next."""
        if solution.id not in self.scores:
            self.start([solution])
            if self.is_running:
                self._request(URGENT_FILE, [solution])

    def _request(self, name: str, solutions: Sequence[Solution]) -> None:
        rows = [(each.id, each.problem.question, each.steps) for each in solutions]
        write_text(self._folder / name, json.dumps(rows))

    def _has_model(self) -> bool:
        return bool(self._model) or (self._workspace.model / SCORING_FILE).exists()

    def _score(self) -> None:
        failure = self._folder / "failure"
        command = [sys.executable, "-m", "prmflow.review.worker", str(self._workspace.root), str(self._folder)]
        environment = child_environment() | {FAILURE_FILE_VARIABLE: str(failure)}
        # In a session of its own, Ctrl-C does not reach it, and so does not pass for a failure.
        options = {"env": environment, "stdout": subprocess.PIPE, "start_new_session": True}
        with supervised([*command, self._model or ""], **options) as process:
            for line in process.stdout or ():
                key, scores, threshold = json.loads(line)
                self.scores[key] = StepScores(scores, threshold)
            status = process.wait()
        # A run removes the model while it trains the next. That one is taken once it is there.
        if status and self._has_model():
            cause = reported_error(failure) or f"Its process ended with status {status}."
            self._failure = f"The model could not score. {cause} Rating works without it."
            note(f"warning: {self._failure}")
