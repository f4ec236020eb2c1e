"""Which solution comes next, and the process that scores solutions for that. This file is also that process's program.

Only a bounded part of a large workspace is read and scored at a time.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import TextIO

from prmflow.config.document import read_document
from prmflow.core.errors import FAILURE_FILE_VARIABLE, exit_on_error, reported_error
from prmflow.core.files import write_text
from prmflow.core.processes import child_environment, supervised
from prmflow.core.progress import note
from prmflow.model.batcher import BadSolutionError, Batcher
from prmflow.model.scores import SCORING_FILE, Backend
from prmflow.pages.review.pending import Finished, ModelView, Reviewable, TrainingSolutions, priority
from prmflow.pages.review.ratings import Review, ReviewFile, Solution
from prmflow.registry.choice import ModelChoice
from prmflow.workspace.dvc.lock_file import locked_stages
from prmflow.workspace.folder import Workspace

BATCH_FILE, URGENT_FILE = "batch.json", "urgent.json"
NO_MODEL = "There is no model yet, so no score orders the solutions. `prmflow run` trains one."

READ_AT_ONCE, READ_SECONDS, PER_PROBLEM = 5000, 2, 16
SCORED_AT_ONCE, FEW_SCORED = 300, 30
REPEAT_PENALTY = 0.2
"""Taken off a solution's priority for each solution of its problem that was reviewed or skipped."""
NICENESS = 10
"""Of the scoring process. The page and any run come first."""


class BackgroundScorer:
    def __init__(self, workspace: Workspace, model: str | None, folder: Path) -> None:
        """With no `model`, the workspace's last trained one scores, once there is one. Requests go into `folder`."""
        self._workspace, self._model, self._folder = workspace, model, folder
        self.scores: dict[str, ModelView] = {}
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
        command = [sys.executable, "-m", "prmflow.pages.review.queue", str(self._workspace.root), str(self._folder)]
        environment = child_environment() | {FAILURE_FILE_VARIABLE: str(failure)}
        # In a session of its own, Ctrl-C does not reach it, and so does not pass for a failure.
        options = {"env": environment, "stdout": subprocess.PIPE, "start_new_session": True}
        with supervised([*command, self._model or ""], **options) as process:
            for line in process.stdout or ():
                key, scores, threshold = json.loads(line)
                self.scores[key] = ModelView(scores, threshold)
            status = process.wait()
        # A run removes the model while it trains the next. That one is taken once it is there.
        if status and self._has_model():
            cause = reported_error(failure) or f"Its process ended with status {status}."
            self._failure = f"The model could not score. {cause} Rating works without it."
            note(f"warning: {self._failure}")


class ReviewQueue:
    def __init__(self, solutions: TrainingSolutions, file: ReviewFile, scorer: BackgroundScorer) -> None:
        self.file, self.scorer = file, scorer
        self.candidates: dict[str, Reviewable] = {}
        self._found: dict[str, Reviewable] = {}
        self._solutions, self._unread = solutions, solutions.by_problem()
        self._shown, self._passed, self._looked_for = set[str](), set[str](), set[str]()
        reviews = file.read()
        self._elsewhere = solutions.rated_in_other_files(file)
        finished = Finished(reviews, self._elsewhere)
        self._read_more(finished)
        self._score_more(self._unfinished(finished))

    def next(self, after: str | None) -> Reviewable | None:
        """`after` is the solution that the tab leaves. Without it, the tab is new, and may get one shown before."""
        reviews = self.file.read()
        finished = Finished(reviews, self._elsewhere)
        if after:
            self._passed.add(after)
        taken = self._passed | self._shown if after else self._passed
        half_rated = [each for each in self._half_rated(reviews, finished) if each.id not in taken]
        while not (left := [each for each in self._unfinished(finished) if each.id not in taken]):
            if not self._read_more(finished):
                return None
        seen = {review.solution.id: review.solution for review in reviews}
        seen |= {key: self.candidates[key] for key in self._passed & self.candidates.keys()}
        repeats = Counter(solution.problem.id for solution in seen.values())
        last = seen[after].problem.id if after in seen else None

        def rank(candidate: Reviewable) -> tuple[bool, float]:
            value = priority(candidate, self.scorer.scores.get(candidate.id)).value
            return candidate.problem.id != last, value - REPEAT_PENALTY * repeats[candidate.problem.id]

        chosen = half_rated[0] if half_rated else max(left, key=rank)
        self._shown.add(chosen.id)
        if sum(each.id in self.scorer.scores for each in left) < FEW_SCORED:
            self._score_more(left)
        self.scorer.hurry(chosen)
        return chosen

    def find(self, key: str, problem: str) -> Reviewable | None:
        """Also one that is not on offer: it is finished, an earlier start showed it, or only its review is left."""
        if known := self.candidates.get(key) or self._found.get(key):
            return known
        reviewed = (each.solution for each in self.file.read())
        unlabelled = (Reviewable(each.problem, each.steps, (None,) * len(each.steps), None) for each in reviewed)
        for candidate in chain(self._solutions.of_problems({problem}), unlabelled):
            if candidate.id == key:
                return self._found.setdefault(key, candidate)
        return None

    def reopen(self, candidate: Reviewable) -> None:
        """A solution whose rating is changed is being worked on again, so it resumes in a new tab."""
        self._passed.discard(candidate.id)

    def has_half_rated(self) -> bool:
        reviews = self.file.read()
        return bool(self._half_rated(reviews, Finished(reviews, self._elsewhere)))

    def skipped(self) -> int:
        finished = Finished(self.file.read(), self._elsewhere)
        return sum(each.id in self._passed for each in self._unfinished(finished))

    def _unfinished(self, finished: Finished) -> list[Reviewable]:
        return [each for each in self.candidates.values() if each not in finished]

    def _half_rated(self, reviews: Sequence[Review], finished: Finished) -> list[Reviewable]:
        """The latest first. They may be anywhere in the outputs, or no longer in training."""
        begun = [each.solution for each in reversed(reviews) if each.solution not in finished]
        missing = {each.id: each.problem.id for each in begun if each.id not in self.candidates}
        if missing.keys() - self._looked_for:
            self._looked_for.update(missing)
            for candidate in self._solutions.of_problems(set(missing.values())):
                if candidate.id in missing:
                    self.candidates.setdefault(candidate.id, candidate)
        return [self.candidates[each.id] for each in begun if each.id in self.candidates]

    def _read_more(self, finished: Finished) -> bool:
        """Starts again at the end of the outputs, for solutions past a problem's limit and those of a new run."""
        before, deadline = len(self.candidates), time.monotonic() + READ_SECONDS
        for _ in range(2):
            for of_problem in self._unread:
                new = (each for each in of_problem if each.id not in self.candidates and each not in finished)
                self.candidates.update((each.id, each) for each in _mostly_wrong(new)[:PER_PROBLEM])
                added = len(self.candidates) - before
                if added >= READ_AT_ONCE or (added and time.monotonic() > deadline):
                    return True
            self._unread = self._solutions.by_problem()
            if len(self.candidates) > before:
                return True
        return False

    def _score_more(self, candidates: Sequence[Reviewable]) -> None:
        """Takes one solution of each problem before a second of any."""
        turns = Counter[str]()

        def turn(candidate: Reviewable) -> int:
            turns[candidate.problem.id] += 1
            return turns[candidate.problem.id]

        unscored = sorted((each for each in candidates if each.id not in self.scorer.scores), key=turn)
        # A frozen backbone has stored the features of labelled steps, so those take no time.
        self.scorer.start(sorted(_mostly_wrong(unscored)[:SCORED_AT_ONCE], key=lambda each: not all(each.labels)))


def _mostly_wrong(candidates: Iterable[Reviewable]) -> list[Reviewable]:
    """Three known wrong solutions to one other, since the model can disagree with the labels of any."""
    counts = Counter[bool]()

    def place(candidate: Reviewable) -> int:
        counts[is_wrong := candidate.is_known_wrong] += 1
        return counts[is_wrong] if is_wrong else 3 * counts[is_wrong]

    return sorted(candidates, key=place)


async def print_scores(workspace: Workspace, model: str | None, folder: Path, output: TextIO) -> None:
    """A line for each requested solution: its id, its step scores and the threshold."""
    from prmflow.evaluation.calibration import Calibration  # The page need not wait for it.

    solutions, done = deque(_take(folder / BATCH_FILE)), set[str]()
    async with _open_backend(workspace, model) as backend:
        batcher, scoring = Batcher(backend), backend.scoring
        if model is None and workspace.calibration.exists():
            scoring = Calibration.load(workspace.calibration).scoring
        while solutions:
            solutions.extendleft(_take(folder / URGENT_FILE))
            key, question, steps = solutions.popleft()
            if key in done:
                continue
            done.add(key)
            try:
                [probabilities] = await batcher.probabilities([(question, steps)])
                scores = scoring.step_scores(probabilities)
            except BadSolutionError:
                scores = []
            print(json.dumps([key, scores, scoring.threshold]), file=output, flush=True)


def _take(request: Path) -> list[tuple[str, str, list[str]]]:
    """Removes the file, since it holds the user's data, and a parent that is killed could not."""
    if not request.exists():
        return []
    solutions = list(json.loads(request.read_text()))
    request.unlink()
    return solutions


@asynccontextmanager
async def _open_backend(workspace: Workspace, model: str | None) -> AsyncIterator[Backend]:
    if model is None and _is_trained_with_current_parameters(workspace):
        from prmflow.hardware.devices import compute
        from prmflow.model.local import LocalBackend
        from prmflow.workspace.models import own_model_loader

        yield LocalBackend(await compute(own_model_loader(workspace.model, workspace, workspace.params())))
    else:
        async with ModelChoice(workspace, model or str(workspace.model)).open_backend() as backend:
            yield backend


def _is_trained_with_current_parameters(workspace: Workspace) -> bool:
    """Stored features are found by params.yaml, which may name another backbone by now."""
    trained_with = locked_stages(workspace).get("evaluate", {}).get("params", {}).get(workspace.params_file.name, {})
    return bool(trained_with) and trained_with.get("train") == read_document(workspace.params_file).get("train")


def _main(root: str, folder: str, model: str) -> None:
    os.nice(NICENESS)
    output = sys.stdout
    with exit_on_error(), redirect_stdout(sys.stderr):
        asyncio.run(print_scores(Workspace(Path(root)), model or None, Path(folder), output))


if __name__ == "__main__":
    _main(*sys.argv[1:])
