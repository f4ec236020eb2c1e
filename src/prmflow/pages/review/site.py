"""Serving the review page on loopback. Its routes are private to it, and closed to other sites and users."""

import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import BaseModel, NonNegativeInt

from prmflow.config.hub import ModelSource
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, digest
from prmflow.core.progress import note
from prmflow.domains.domain import get_domain
from prmflow.pages.formulas import FONT, STYLE
from prmflow.pages.review.pending import Reviewable, TrainingSolutions
from prmflow.pages.review.queue import BackgroundScorer, ReviewQueue
from prmflow.pages.review.ratings import ChangedError, DataInUseError, Rating, ReviewFile, ratings_in
from prmflow.pages.review.views import hints, rated_html, solution_html
from prmflow.registry.choice import ModelChoice
from prmflow.workspace.dvc.internals import is_in_use
from prmflow.workspace.folder import Workspace

ADDRESS, USUAL_PORT = "127.0.0.1", 8420
TOKEN_HEADER, PAGE_HEADER = "X-Review-Token", "X-Review-Page"
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
"""Any port, since an SSH tunnel may end at another. A site that points its own name at loopback does not match."""

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; font-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}

RANKING_SECONDS = 20
"""How long the first solution waits for scores, unless the rater starts at once."""

SCRIPTS = ("review.js", "saving.js", "keeping.js", "panels.js")
PAGE_FILES = {"review.css": "text/css", "icon.svg": "image/svg+xml"} | dict.fromkeys(SCRIPTS, "text/javascript")


def review(model: str | None, port: int | None) -> None:
    workspace = Workspace.current()
    choice = ModelChoice(workspace, model)
    # The model loads behind the page, so a wrong name is caught here.
    if model is not None and not choice.is_url and choice.registered() is None:
        ModelSource(model, "main", "--model").check()
    with _listener(port) as listener, tempfile.TemporaryDirectory() as scratch:
        queue = open_queue(workspace, BackgroundScorer(workspace, model, Path(scratch)))
        token = secrets.token_urlsafe(16)
        app = make_app(queue, token, get_domain(workspace.params()).is_preformatted)
        if queue.scorer.trouble:
            note(queue.scorer.trouble)
        note(f"Ratings are saved to {queue.file.path} as you go. Ctrl-C stops the page. Open:")
        # A browser sends the fragment to no server, so the token is in no log.
        print(f"http://{ADDRESS}:{listener.getsockname()[1]}{page_path(queue.file)}#{token}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def _listener(port: int | None) -> socket.socket:
    try:
        return socket.create_server((ADDRESS, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((ADDRESS, 0))
        raise InputError(f"Cannot listen on {ADDRESS}:{port} ({error.strerror}). Change --port, or omit it.") from None


def open_queue(workspace: Workspace, scorer: BackgroundScorer) -> ReviewQueue:
    params = workspace.params()
    file = ReviewFile.of(workspace, params.prepare)
    if is_in_use(workspace.root, file.path):
        note("Waiting for a run to finish preparing the data")
        while is_in_use(workspace.root, file.path):
            time.sleep(0.5)
    queue = ReviewQueue(TrainingSolutions(workspace, params), file, scorer)
    if not queue.candidates and not file.read():
        raise InputError(
            "There is no training solution to review yet. `prmflow run` samples some, if generate.samples.train is "
            f"above 0. Or put logs into {params.prepare.data}, and run `dvc repro prepare`."
        )
    return queue


class Guard:
    def __init__(self, token: str, page: str, public_paths: frozenset[str]) -> None:
        """The public paths hold no data, so they need no token."""
        self._token, self._page, self._public_paths = token, page, public_paths

    async def __call__(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        refusal = self._refusal(request)
        response = JSONResponse({"error": refusal}, 403) if refusal else await answer(request)
        response.headers.update(HEADERS)
        return response

    def _refusal(self, request: Request) -> str | None:
        host = request.headers.get("Host", "")
        if not LOOPBACK.fullmatch(host):
            return "This page is served only at 127.0.0.1 and localhost. From another machine, use an SSH tunnel."
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            return "Another site cannot use this page."
        has_token = secrets.compare_digest(request.headers.get(TOKEN_HEADER, "").encode(), self._token.encode())
        # The page of another workspace may hold ratings, which must not end up in this one.
        is_own = request.headers.get(PAGE_HEADER, self._page) == self._page
        if not (has_token and is_own) and request.scope["path"] not in self._public_paths:
            return "Open the whole address that `prmflow review` printed, in this tab. It is new at each start."
        return None


class Next(BaseModel):
    after: str | None = None
    at_once: bool = False


class SearchText(BaseModel):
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
    app, page, folder = FastAPI(openapi_url=None), page_path(queue.file), files("prmflow.pages.review") / "page"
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

    def find(key: str, problem: str, step: int = 0) -> Reviewable:
        if (candidate := queue.find(key, problem)) is None or step >= len(candidate.steps):
            raise UnknownSolutionError("Its solution is not in the workspace now. A run may have sampled anew.")
        return candidate

    def shown(candidate: Reviewable) -> Record:
        ids = {"id": candidate.id, "problem": candidate.problem.id, "steps": candidate.step_ids}
        return {"solution": ids | {"html": solution_html(candidate, is_code)}} | state(candidate)

    def state(candidate: Reviewable | None) -> Record:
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
    def rated(search: SearchText) -> Record:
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
