"""The routes behind the page. They are private to it, and may change with any release."""

import os
import threading
import time
from collections.abc import Callable
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, NonNegativeInt

from prmflow.core.errors import RunError
from prmflow.core.files import Record
from prmflow.review.candidates import Candidate
from prmflow.review.guard import Guard
from prmflow.review.queue import ReviewQueue
from prmflow.review.ratings import ChangedError, DataInUseError, Rating, ratings_in
from prmflow.review.views import hints, solution_html

RANKING_SECONDS = 20
"""How long the first solution waits for scores, unless the rater starts at once."""

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/review.css": ("review.css", "text/css"),
    "/review.js": ("review.js", "text/javascript"),
    "/saving.js": ("saving.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


class Next(BaseModel):
    after: str | None = None
    at_once: bool = False


class NewRating(BaseModel):
    solution: str
    step: NonNegativeInt
    rating: Rating | None
    replaces: Rating | None = None
    """An undo names the rating that it takes back."""


class UnknownSolutionError(RunError):
    pass


def make_app(queue: ReviewQueue, token: str, is_code: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(Guard(token, frozenset(PAGE_FILES)))
    for error in (RunError, OSError):
        app.add_exception_handler(error, _failure)
    for path, (name, kind) in PAGE_FILES.items():
        app.get(path)(_page_file(name, kind))
    one_at_a_time, ranked_by, scorer = threading.Lock(), time.monotonic() + RANKING_SECONDS, queue.scorer

    def find(key: str, step: int = 0) -> Candidate:
        if (candidate := queue.candidates.get(key)) is None or step >= len(candidate.steps):
            raise UnknownSolutionError("That step is not among those on offer. Reload the page.")
        return candidate

    def state(candidate: Candidate | None) -> Record:
        reviews = queue.file.read()
        ratings = ratings_in(reviews)
        return {
            "ratings": {step: ratings.get(step) for step in candidate.step_ids} if candidate else {},
            "totals": {"steps": len(ratings), "solutions": len(reviews)},
            "file": os.path.relpath(queue.file.path, queue.file.workspace.root),
            "notice": scorer.trouble,
        }

    @app.post("/api/next")
    def next_solution(asked: Next) -> Record:
        with one_at_a_time:
            may_wait = not (asked.after or asked.at_once) and time.monotonic() < ranked_by
            if may_wait and scorer.is_running and not queue.has_half_rated():
                return {"ranking": {"scored": len(scorer.scores), "of": scorer.requested}} | state(None)
            if (candidate := queue.next(asked.after)) is None:
                return {"skipped": queue.skipped()} | state(None)
        solution = {"id": candidate.id, "steps": candidate.step_ids, "html": solution_html(candidate, is_code)}
        return {"solution": solution} | state(candidate)

    @app.post("/api/rate")
    def rate(new: NewRating) -> Record:
        candidate = find(new.solution, new.step)
        queue.file.rate(candidate, new.step, new.rating, new.replaces)
        if new.replaces:
            queue.reopen(candidate)
        return state(candidate)

    @app.get("/api/ratings/{key}")
    def ratings_of(key: str) -> Record:
        return state(find(key))

    @app.get("/api/hints/{key}")
    def hints_of(key: str) -> Record:
        candidate = find(key)
        with one_at_a_time:
            scorer.hurry(candidate)
        is_scoring, scored = scorer.is_running, scorer.scores.get(key)
        return hints(candidate, scored, shows_answer=not is_code) | {"pending": is_scoring and scored is None}

    return app


def _page_file(name: str, kind: str) -> Callable[[], Response]:
    content = (files("prmflow.review") / "page" / name).read_bytes()
    return lambda: Response(content, media_type=kind)


def _failure(_: Request, error: Exception) -> Response:
    """The page gives up on a 404 or a 409, and tries the others again."""
    statuses: dict[type[Exception], int] = {UnknownSolutionError: 404, ChangedError: 409, DataInUseError: 423}
    return JSONResponse({"error": str(error)}, statuses.get(type(error), 503))
