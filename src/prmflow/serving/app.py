"""The HTTP routes."""

import asyncio
import hmac
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prmflow.core.errors import RunError
from prmflow.core.progress import note
from prmflow.reward.batcher import BadSolutionError
from prmflow.reward.network import NotANumberError
from prmflow.reward.protocol import Solution
from prmflow.serving.host import Host, OverloadedError, Reply, UnreadableError, Unsplit
from prmflow.serving.schemas import (
    Health,
    Probabilities,
    ProbabilitiesReply,
    ProbabilitiesRequest,
    Ranked,
    RerankReply,
    RerankRequest,
    ScoreReply,
    ScoreRequest,
)

MAX_ERRORS = 20
"""Listed in a 422."""
CLIENT_CLOSED_REQUEST = 499


def make_app(host: Host, key: str | None, max_bytes: int) -> FastAPI:
    app = FastAPI(title="prmflow", summary="Scores the steps of solutions.", version=version("prmflow"), redoc_url=None)
    app.add_middleware(_BodyLimit, max_bytes=max_bytes)

    def authorize(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> None:
        if not (given and key and hmac.compare_digest(given.credentials.encode(), key.encode())):
            raise HTTPException(401, "Send the key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})

    async def scored(
        request: Request, solutions: Sequence[Solution | Unsplit], field: str | None, stops_at_context: bool = False
    ) -> Reply:
        """Scores a request's solutions. `field` names the request's list that an error should refer to."""
        # The body has been read, so the only message left to receive is a disconnect.
        leaving = asyncio.ensure_future(request.receive())
        scoring = asyncio.create_task(host.score(solutions, stops_at_context))
        try:
            await asyncio.wait([scoring, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not scoring.done():
                raise HTTPException(CLIENT_CLOSED_REQUEST, "The connection was closed.")
            return scoring.result()
        except BadSolutionError as error:
            raise _refusal(error, field) from None
        except (OverloadedError, RunError):
            raise HTTPException(503, "The model cannot take this now. Try again.", {"Retry-After": "1"}) from None
        finally:
            scoring.cancel()
            leaving.cancel()

    routes = APIRouter(prefix="/v1", dependencies=[Depends(authorize)] if key else [])

    @routes.post("/score")
    async def score(body: ScoreRequest, request: Request) -> ScoreReply:
        """Scores each step of one solution."""
        reply = await scored(request, [body.solution()], None)
        return ScoreReply(model=reply.model.name, version=reply.model.version, **reply.results[0])

    @routes.post("/rerank")
    async def rerank(body: RerankRequest, request: Request) -> RerankReply:
        """Orders solutions of one problem by their scores. Ties keep their order."""
        reply = await scored(request, body.solutions(), "candidates")
        ranking = [Ranked(index=index, **each) for index, each in enumerate(reply.results)]
        ranking.sort(key=lambda each: (bool(each.unscored), -each.score))
        return RerankReply(model=reply.model.name, version=reply.model.version, best=ranking[0].index, ranking=ranking)

    @routes.post("/probabilities")
    async def probabilities(body: ProbabilitiesRequest, request: Request) -> ProbabilitiesReply:
        """The model's raw outputs and how to read them, for a prmflow that scores through this server."""
        solutions = [(each.problem, each.steps) for each in body.solutions]
        model, _, results = await scored(request, solutions, "solutions", body.stops_at_context)
        return ProbabilitiesReply(
            model=model.name,
            version=model.version,
            scoring=model.batcher.scoring.to_record(),
            probabilities=[Probabilities(**each._asdict()) for each in results],
        )

    @app.get("/health")
    async def health(response: Response) -> Health:
        """Needs no key."""
        response.status_code, model = 200 if await host.is_healthy() else 503, host.model
        status = "ok" if response.status_code == 200 else "failing"
        return Health(model=model.name, version=model.version, status=status, batches=host.batches)

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> Response:
        """Answers 422 without FastAPI's copy of the input, which may be large or invalid text."""
        first = error.errors()[:MAX_ERRORS]
        return JSONResponse({"detail": [{key: each[key] for key in ("loc", "msg", "type")} for each in first]}, 422)

    app.include_router(routes)
    return app


def _refusal(error: BadSolutionError, field: str | None) -> HTTPException:
    where = f"{field}[{error.index}]: " if field else ""
    if isinstance(error.cause, NotANumberError):
        note(f"warning: {error.cause}")  # Its folder and the remedy are for whoever runs the server.
        return HTTPException(500, f"{where}The model gives NaN or infinity in place of a score. Serve another version.")
    return HTTPException(422 if isinstance(error.cause, UnreadableError) else 413, f"{where}{error.cause}")


class _BodyLimit:
    """Limits a request body's size by counting bytes as they arrive, since a chunked one states no length."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app, self._max_bytes = app, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self._max_bytes:
                raise HTTPException(413, f"The body is over {self._max_bytes} bytes. Send fewer or shorter solutions.")
            return message

        await self._app(scope, counted, send)
