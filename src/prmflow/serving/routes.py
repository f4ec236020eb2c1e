"""The HTTP routes. A failure is answered in OpenAI's shape on its routes, and as `detail` on the others."""

import asyncio
import hmac
import json
import time
from collections.abc import Coroutine, Mapping
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.domains.grading import gold_answers
from prmflow.model.batcher import BadSolutionError
from prmflow.model.network import NotANumberError
from prmflow.serving import schemas
from prmflow.serving.gateway import ChatError, ChatRequest, Gateway, as_events
from prmflow.serving.host import Host, Metrics, OverloadedError, UnreadableError
from prmflow.serving.shaping import RewardRule

Result = TypeVar("Result")

OPENAI_ROUTES = ("/v1/chat/completions", "/v1/models")
MAX_ERRORS = 20
"""Listed in a 422."""
CLIENT_CLOSED_REQUEST = 499


def make_app(host: Host, key: str | None, max_bytes: int, gateway: Gateway | None = None) -> FastAPI:
    app = FastAPI(title="prmflow", summary="Scores the steps of solutions.", version=version("prmflow"), redoc_url=None)
    app.add_middleware(_Metered, max_bytes=max_bytes, metrics=host.metrics)
    for kind in (ChatError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)

    def authorize(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> None:
        if not (given and key and hmac.compare_digest(given.credentials.encode(), key.encode())):
            raise HTTPException(401, "Send the key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        """In Prometheus's format. Needs no key."""
        return Response(generate_latest(host.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health(response: Response) -> schemas.Health:
        """Needs no key."""
        response.status_code, status = (200, "ok") if await host.is_healthy() else (503, "failing")
        return schemas.Health(model=host.model.name, version=host.model.version, status=status, batches=host.batches)

    for routes in (_scoring_routes(host), _chat_routes(host, gateway)):
        app.include_router(routes, dependencies=[Depends(authorize)] if key else [])
    return app


def _scoring_routes(host: Host) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/score")
    async def score(body: schemas.ScoreRequest, request: Request) -> schemas.ScoreReply:
        """Scores each step of one solution."""
        served = await _answered(request, host.score([body.solution()]))
        return schemas.ScoreReply(**served.names, **served.results[0])

    @routes.post("/rerank")
    async def rerank(body: schemas.RerankRequest, request: Request) -> schemas.RerankReply:
        """Orders solutions of one problem by their scores. Ties keep their order."""
        served = await _answered(request, host.score(body.solutions()), "candidates")
        ranking = [schemas.Ranked(index=index, **each) for index, each in enumerate(served.results)]
        ranking.sort(key=lambda each: (each.score is None, -(each.score or 0.0)))
        return schemas.RerankReply(**served.names, best=ranking[0].index, ranking=ranking)

    @routes.post("/probabilities")
    async def probabilities(body: schemas.ProbabilitiesRequest, request: Request) -> schemas.ProbabilitiesReply:
        """The model's raw outputs and how to read them, for a prmflow that scores through this server."""
        solutions = [each.solution() for each in body.solutions]
        served = await _answered(request, host.score(solutions, body.stops_at_context), "solutions")
        found = [schemas.Probabilities(**each._asdict()) for each in served.probabilities]
        scoring = served.model.batcher.scoring.to_record()
        return schemas.ProbabilitiesReply(**served.names, scoring=scoring, probabilities=found)

    @routes.post("/reward")
    async def reward(
        body: schemas.RewardRequest, request: Request, settings: Annotated[schemas.RewardSettings, Query()]
    ) -> schemas.RewardReply:
        """OpenRLHF's remote reward. An empty, overlong or unfinished response gets 0."""
        if settings.answer_weight:
            _require_golds(body.labels)
        rule, served = RewardRule(**dict(settings)), await _answered(request, host.score(body.solutions()))
        given = zip(served.readings, served.results, body.labels or [None] * len(body.query), strict=True)
        domain = served.model.batcher.scoring.domain
        graded = (rule.reward(each.steps, own["scores"], own["finished"], gold, domain) for each, own, gold in given)
        rewards = await asyncio.to_thread(list, graded)
        values = [each.value for each in rewards]
        logs = {name: [getattr(each, name) for each in rewards] for name in rule.parts}
        return schemas.RewardReply(rewards=values, scores=values, extra_logs=logs)

    return routes


def _require_golds(labels: list[Any] | None) -> None:
    if not labels:
        raise HTTPException(422, "`answer_weight` needs the gold answers in `labels`.")
    try:
        for label in labels:
            gold_answers(label)
    except InputError as error:
        raise HTTPException(422, str(error)) from None


def _chat_routes(host: Host, gateway: Gateway | None) -> APIRouter:
    routes = APIRouter(prefix="/v1", include_in_schema=gateway is not None)

    def required() -> Gateway:
        if gateway is None:
            raise ChatError(404, "This server only scores. Start it with --policy-url, and it answers chats too.")
        return gateway

    @routes.post("/chat/completions")
    async def complete(body: ChatRequest, request: Request) -> Response:
        """Samples the policy several times, and returns the reply that the reward model selects."""
        reply = await _answered(request, required().complete(body, host))
        if not body.stream:
            return _json(reply)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(as_events(reply, with_usage), media_type="text/event-stream")

    @routes.get("/models")
    async def models() -> Response:
        """The policy's models."""
        return _json(await required().policy.models())

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        for entry in (await required().policy.models()).get("data", []):
            if entry.get("id") == name:
                return _json(entry)
        raise ChatError(404, "The policy has no such model. /v1/models lists its own.", "model", "model_not_found")

    return routes


async def _answered(request: Request, work: Coroutine[Any, Any, Result], field: str | None = None) -> Result:
    """Stops the work if the client leaves. `field` names the request's list that an error should refer to."""
    # The body has been read, so the only message left to receive is a disconnect.
    leaving, working = asyncio.ensure_future(request.receive()), asyncio.create_task(work)
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(CLIENT_CLOSED_REQUEST, "The connection was closed.")
        return working.result()
    except BadSolutionError as error:
        status, cause = 422 if isinstance(error.cause, UnreadableError) else 413, str(error.cause)
        if isinstance(error.cause, NotANumberError):
            note(f"warning: {cause}")  # Its folder and the remedy are for whoever runs the server.
            status, cause = 500, "The model gives NaN or infinity in place of a score. Serve another version."
        raise HTTPException(status, f"{field}[{error.index}]: {cause}" if field else cause) from None
    except (OverloadedError, RunError):
        raise HTTPException(503, "The model cannot take this now. Try again.", {"Retry-After": "1"}) from None
    finally:
        working.cancel()
        leaving.cancel()


async def _refuse(request: Request, error: Any) -> Response:
    is_openais = any(route in request.url.path for route in OPENAI_ROUTES)
    if isinstance(error, RequestValidationError):
        # Without FastAPI's copy of the input, which may be large or invalid text.
        faults = [{key: each[key] for key in ("loc", "msg", "type")} for each in error.errors()[:MAX_ERRORS]]
        if not is_openais:
            return JSONResponse({"detail": faults}, 422)
        field = ".".join(map(str, faults[0]["loc"][1:])) if faults[0]["type"] != "json_invalid" else ""
        message = faults[0]["msg"].removeprefix("Value error, ")
        error = ChatError(400, f"`{field}`: {message}" if field else message, field or None)
    elif isinstance(error, HTTPException):
        if not is_openais:
            return await http_exception_handler(request, error)
        code = "invalid_api_key" if error.status_code == 401 else None
        error = ChatError(error.status_code, error.detail, code=code, headers=error.headers)
    return _json(error.to_record(), error.status, error.headers)


def _json(content: Record, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`JSONResponse` would fail on what a policy may send, such as half of a surrogate pair or an infinity."""
    return Response(json.dumps(content), status, headers, media_type="application/json")


class _Metered:
    """Counts and times each request, and limits its body as the bytes arrive, since a chunked one states no length."""

    def __init__(self, app: ASGIApp, max_bytes: int, metrics: Metrics) -> None:
        self._app, self._max_bytes, self._metrics = app, max_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, size, status = time.perf_counter(), 0, 500

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self._max_bytes:
                raise HTTPException(413, f"The body is over {self._max_bytes} bytes. Send fewer or shorter solutions.")
            return message

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, counted, noted)
        finally:
            route = scope["route"].path if "route" in scope else "other"  # Never a path that a client made up.
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
