"""The HTTP routes. A failure is answered in OpenAI's shape on its routes, and as `detail` on the others."""

import asyncio
import hmac
import json
import unicodedata
from collections.abc import Coroutine, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prmflow.core.errors import InputError, RunError
from prmflow.core.progress import note
from prmflow.data.chat.conversation import locate
from prmflow.data.chat.transcripts import read_rollout, split_marks
from prmflow.domains.grading import gold_answers
from prmflow.model.batcher import BadSolutionError
from prmflow.model.network import NotANumberError
from prmflow.serving.gateway import Gateway
from prmflow.serving.host import Host, Metrics, OverloadedError, Timed, UnreadableError, Unsplit
from prmflow.serving.openai_schemas import ChatError, ChatRequest, as_events
from prmflow.serving.schemas import (
    MAX_CANDIDATES,
    Body,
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
from prmflow.serving.shaping import Reward, RewardRule

Result = TypeVar("Result")

OPENAI_ROUTES = ("/v1/chat/completions", "/v1/models")
MAX_ERRORS = 20
"""Listed in a 422."""
CLIENT_CLOSED_REQUEST = 499


class RewardSettings(Body):
    """In the URL, which is all that OpenRLHF lets its user set."""

    model_config = ConfigDict(extra="forbid")

    aggregation: Literal["min", "last", "product", "mean"] = "min"
    answer_weight: Annotated[float, Field(ge=0, le=1)] = 0.0


class RewardRequest(Body):
    model_config = ConfigDict(extra="allow")

    query: Annotated[list[str], Field(min_length=1, max_length=MAX_CANDIDATES)]
    """Each prompt, with the policy's response after it."""
    prompts: list[str]
    labels: list[Any] | None = None
    """The gold answers."""

    @model_validator(mode="after")
    def has_a_prompt_in_each_query(self) -> Self:
        if (self.model_extra or {}).keys() & RewardSettings.model_fields.keys():
            raise ValueError("`aggregation` and `answer_weight` go in the URL, as in /v1/reward?answer_weight=0.5")
        if len(self.prompts) != len(self.query) or len(self.labels or self.query) != len(self.query):
            raise ValueError("Send as many `prompts` and `labels` as there are in `query`")
        if any(_prompt_end(*pair) is None for pair in zip(self.query, self.prompts, strict=True)):
            raise ValueError("Each `query` must hold its prompt, and then the response")
        return self

    def require_golds(self) -> None:
        if not self.labels:
            raise HTTPException(422, "`answer_weight` needs the gold answers in `labels`.")
        try:
            for label in self.labels:
                gold_answers(label)
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    def solutions(self) -> list[Unsplit]:
        return [_solution(*pair) for pair in zip(self.query, self.prompts, strict=True)]


class RewardReply(Body):
    rewards: list[float]
    scores: list[float]
    """The same. OpenRLHF filters its samples by these."""
    extra_logs: dict[str, list[float]]
    """Whether each was `floored`, and with a checked answer its parts `process` and `correct`."""

    @classmethod
    def of(cls, rewards: Sequence[Reward], parts: Sequence[str]) -> Self:
        values, logs = (
            [each.value for each in rewards],
            {name: [getattr(each, name) for each in rewards] for name in parts},
        )
        return cls(rewards=values, scores=values, extra_logs=logs)


def _prompt_end(query: str, prompt: str) -> int | None:
    """The query has been through a tokenizer, which may change white space and accents, and may lack a long start."""
    tails = [tail for tail in (prompt, prompt[-200:]) if tail.strip()]
    for tail in tails:
        if (found := query.find(tail)) >= 0:
            return found + len(tail)
    return next((end for tail in tails if (end := locate([unicodedata.normalize("NFC", tail)], query)[0][1])), None)


def _solution(query: str, prompt: str) -> Unsplit:
    response = split_marks(query[_prompt_end(query, prompt) :], prompt)
    exchange = read_rollout(prompt, response, has_turns=True, needs_end=True)
    return Unsplit.reply(exchange.prompt, exchange.reply, may_fail=True)


async def answered(request: Request, work: Coroutine[Any, Any, Result], field: str | None = None) -> Result:
    """Stops the work if the client leaves. `field` names the request's list that an error should refer to."""
    # The body has been read, so the only message left to receive is a disconnect.
    leaving, working = asyncio.ensure_future(request.receive()), asyncio.create_task(work)
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(CLIENT_CLOSED_REQUEST, "The connection was closed.")
        return working.result()
    except BadSolutionError as error:
        raise _refusal(error, field) from None
    except (OverloadedError, RunError):
        raise HTTPException(503, "The model cannot take this now. Try again.", {"Retry-After": "1"}) from None
    finally:
        working.cancel()
        leaving.cancel()


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ChatError)
    async def refuse_chat(_: Request, error: ChatError) -> Response:
        return Response(json.dumps(error.to_record()), error.status, error.headers, media_type="application/json")

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if not _is_openais(request):
            return await http_exception_handler(request, error)
        code = "invalid_api_key" if error.status_code == 401 else None
        return JSONResponse(
            ChatError(error.status_code, error.detail, code=code).to_record(), error.status_code, error.headers
        )

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> Response:
        """Leaves out FastAPI's copy of the input, which may be large or invalid text."""
        first = error.errors()[:MAX_ERRORS]
        if not _is_openais(request):
            return JSONResponse({"detail": [{key: each[key] for key in ("loc", "msg", "type")} for each in first]}, 422)
        field = ".".join(map(str, first[0]["loc"][1:])) if first[0]["type"] != "json_invalid" else ""
        message = first[0]["msg"].removeprefix("Value error, ")
        return await refuse_chat(request, ChatError(400, f"`{field}`: {message}" if field else message, field or None))


def _is_openais(request: Request) -> bool:
    return any(route in request.url.path for route in OPENAI_ROUTES)


def _refusal(error: BadSolutionError, field: str | None) -> HTTPException:
    where = f"{field}[{error.index}]: " if field else ""
    if isinstance(error.cause, NotANumberError):
        note(f"warning: {error.cause}")  # Its folder and the remedy are for whoever runs the server.
        return HTTPException(500, f"{where}The model gives NaN or infinity in place of a score. Serve another version.")
    return HTTPException(422 if isinstance(error.cause, UnreadableError) else 413, f"{where}{error.cause}")


def chat_routes(gateway: Gateway | None, host: Host, metrics: Metrics) -> APIRouter:
    routes = APIRouter(include_in_schema=gateway is not None)

    def required() -> Gateway:
        if gateway is None:
            raise ChatError(404, "This server only scores. Start it with --policy-url, and it answers chats too.")
        return gateway

    @routes.post("/chat/completions")
    async def complete(body: ChatRequest, request: Request) -> Response:
        """Samples the policy several times, and returns the reply that the reward model selects."""
        reply = await answered(request, required().complete(body, host, metrics))
        if not body.stream:
            return Response(json.dumps(reply), media_type="application/json")
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(as_events(reply, with_usage), media_type="text/event-stream")

    @routes.get("/models")
    async def models() -> Response:
        """The policy's models."""
        return Response(json.dumps(await required().policy.models()), media_type="application/json")

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        for entry in (await required().policy.models()).get("data", []):
            if entry.get("id") == name:
                return Response(json.dumps(entry), media_type="application/json")
        raise ChatError(404, "The policy has no such model. /v1/models lists its own.", "model", "model_not_found")

    return routes


def make_app(host: Host, key: str | None, max_bytes: int, gateway: Gateway | None = None) -> FastAPI:
    app = FastAPI(title="prmflow", summary="Scores the steps of solutions.", version=version("prmflow"), redoc_url=None)
    app.add_middleware(_BodyLimit, max_bytes=max_bytes)
    app.add_middleware(Timed, metrics=(metrics := Metrics(host)))
    handle_errors(app)

    def authorize(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> None:
        if not (given and key and hmac.compare_digest(given.credentials.encode(), key.encode())):
            raise HTTPException(401, "Send the key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})

    routes = APIRouter(prefix="/v1", dependencies=[Depends(authorize)] if key else [])

    @routes.post("/score")
    async def score(body: ScoreRequest, request: Request) -> ScoreReply:
        """Scores each step of one solution."""
        reply = await answered(request, host.score([body.solution()]))
        return ScoreReply(model=reply.model.name, version=reply.model.version, **reply.results[0])

    @routes.post("/rerank")
    async def rerank(body: RerankRequest, request: Request) -> RerankReply:
        """Orders solutions of one problem by their scores. Ties keep their order."""
        reply = await answered(request, host.score(body.solutions()), "candidates")
        ranking = [Ranked(index=index, **each) for index, each in enumerate(reply.results)]
        ranking.sort(key=lambda each: (each.score is None, -(each.score or 0.0)))
        return RerankReply(model=reply.model.name, version=reply.model.version, best=ranking[0].index, ranking=ranking)

    @routes.post("/probabilities")
    async def probabilities(body: ProbabilitiesRequest, request: Request) -> ProbabilitiesReply:
        """The model's raw outputs and how to read them, for a prmflow that scores through this server."""
        solutions = [each.solution() for each in body.solutions]
        model, _, results, _ = await answered(request, host.score(solutions, body.stops_at_context), "solutions")
        return ProbabilitiesReply(
            model=model.name,
            version=model.version,
            scoring=model.batcher.scoring.to_record(),
            probabilities=[Probabilities(**each._asdict()) for each in results],
        )

    @routes.post("/reward")
    async def reward(
        body: RewardRequest, request: Request, settings: Annotated[RewardSettings, Query()]
    ) -> RewardReply:
        """OpenRLHF's remote reward. An empty, overlong or unfinished response gets 0."""
        if settings.answer_weight:
            body.require_golds()
        rule, reply = RewardRule(**dict(settings)), await answered(request, host.score(body.solutions()))
        scores, golds = [each["scores"] for each in reply.results], body.labels or [None] * len(body.query)
        rewards = map(rule.reward, reply.steps, scores, [each["finished"] for each in reply.results], golds)
        return RewardReply.of(await asyncio.to_thread(list, rewards), rule.parts)

    @app.get("/metrics")
    async def prometheus() -> Response:
        """In Prometheus's format. Needs no key."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health(response: Response) -> Health:
        """Needs no key."""
        response.status_code, model = 200 if await host.is_healthy() else 503, host.model
        status = "ok" if response.status_code == 200 else "failing"
        return Health(model=model.name, version=model.version, status=status, batches=host.batches)

    routes.include_router(chat_routes(gateway, host, metrics))
    app.include_router(routes)
    return app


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
