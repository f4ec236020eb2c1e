"""The routes behind the page. They are private to it, and may change with any release."""

import os
import threading
import time
from collections.abc import Callable
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel, NonNegativeInt

from prmflow.core.errors import RunError
from prmflow.core.files import Record, digest
from prmflow.report.typesetting import FONT, STYLE
from prmflow.review.candidates import Candidate
from prmflow.review.guard import Guard
from prmflow.review.queue import ReviewQueue
from prmflow.review.ratings import ChangedError, DataInUseError, Rating, ReviewFile, ratings_in
from prmflow.review.views import hints, rated_html, solution_html

RANKING_SECONDS = 20
"""How long the first solution waits for scores, unless the rater starts at once."""

PAGE_FILES = {
    "review.css": "text/css",
    "icon.svg": "image/svg+xml",
} | {f"{name}.js": "text/javascript" for name in ("review", "saving", "keeping", "panels")}


class Next(BaseModel):
    after: str | None = None
    at_once: bool = False


class Search(BaseModel):
    words: str


class NewRating(BaseModel):
    solution: str
    problem: str = ""
    step: NonNegativeInt
    rating: Rating | None
    replaces: Rating | None = None
    """What the page showed for the step, so that a rating which its rater has not seen is kept."""


class UnknownSolutionError(RunError):
    pass


def page_path(file: ReviewFile) -> str:
    """The same at each start and on any port. The browser keeps a workspace's unsaved ratings under it."""
    return f"/{digest(str(file.path))[:8]}"


def make_app(queue: ReviewQueue, token: str, is_code: bool) -> FastAPI:
    app, page, folder = FastAPI(openapi_url=None), page_path(queue.file), files("prmflow.review") / "page"
    public = {f"/{name}": _constant((folder / name).read_bytes(), kind) for name, kind in PAGE_FILES.items()} | {
        "/": lambda: RedirectResponse(page),
        page: _constant((folder / "index.html").read_bytes(), "text/html"),
        "/formulas.css": _constant(STYLE.encode(), "text/css"),
        "/formulas.ttf": _constant(FONT.read_bytes(), "font/ttf"),
    }
    app.middleware("http")(Guard(token, page, frozenset(public)))
    for error in (RunError, OSError):
        app.add_exception_handler(error, _failure)
    for path, answer in public.items():
        app.get(path)(answer)
    one_at_a_time, ranked_by, scorer = threading.Lock(), time.monotonic() + RANKING_SECONDS, queue.scorer

    def find(key: str, problem: str, step: int = 0) -> Candidate:
        if (candidate := queue.find(key, problem)) is None or step >= len(candidate.steps):
            raise UnknownSolutionError("Its solution is not in the workspace now. A run may have sampled anew.")
        return candidate

    def shown(candidate: Candidate) -> Record:
        ids = {"id": candidate.id, "problem": candidate.problem.id, "steps": candidate.step_ids}
        return {"solution": ids | {"html": solution_html(candidate, is_code)}} | state(candidate)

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
        return shown(candidate)

    @app.post("/api/rate")
    def rate(new: NewRating) -> Record:
        candidate = find(new.solution, new.problem, new.step)
        queue.file.rate(candidate, new.step, new.rating, new.replaces)
        if new.replaces:
            queue.reopen(candidate)
        return state(candidate)

    @app.post("/api/rated")
    def rated(search: Search) -> Record:
        return {"html": rated_html(queue.file.read(), search.words)}

    @app.get("/api/solution/{key}")
    def solution(key: str, problem: str = "") -> Record:
        return shown(find(key, problem))

    @app.get("/api/ratings/{key}")
    def ratings_of(key: str, problem: str = "") -> Record:
        return state(find(key, problem))

    @app.get("/api/hints/{key}")
    def hints_of(key: str, problem: str = "") -> Record:
        candidate = find(key, problem)
        with one_at_a_time:
            scorer.hurry(candidate)
        is_scoring, scored = scorer.is_running, scorer.scores.get(key)
        return hints(candidate, scored, shows_answer=not is_code) | {"pending": is_scoring and scored is None}

    return app


def _constant(content: bytes, kind: str) -> Callable[[], Response]:
    return lambda: Response(content, media_type=kind)


def _failure(_: Request, error: Exception) -> Response:
    """The page asks its rater about a 404 or a 409, and tries the others again."""
    statuses: dict[type[Exception], int] = {UnknownSolutionError: 404, ChangedError: 409, DataInUseError: 423}
    details = {"current": error.current} if isinstance(error, ChangedError) else {}
    return JSONResponse({"error": str(error)} | details, statuses.get(type(error), 503))
