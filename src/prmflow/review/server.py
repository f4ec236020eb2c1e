"""Opening a workspace for review, and serving the page on loopback until stopped."""

import secrets
import socket
import tempfile
import time
from pathlib import Path

import uvicorn

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.domains.loading import get_domain
from prmflow.pipeline.dvc.internals import is_in_use
from prmflow.pipeline.workspace import Workspace
from prmflow.review.app import make_app, page_path
from prmflow.review.candidates import TrainingSolutions
from prmflow.review.queue import ReviewQueue
from prmflow.review.ratings import ReviewFile
from prmflow.review.scoring import BackgroundScorer

ADDRESS, USUAL_PORT = "127.0.0.1", 8420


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


def serve(workspace: Workspace, model: str | None, port: int | None) -> None:
    with _listener(port) as listener, tempfile.TemporaryDirectory() as scratch:
        queue, token = (
            open_queue(workspace, BackgroundScorer(workspace, model, Path(scratch))),
            secrets.token_urlsafe(16),
        )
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
