"""The HTTP routes."""

import asyncio
import hmac
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prmflow.reward.shaping import RewardRule
from prmflow.serving.errors import answered, handle_errors
from prmflow.serving.gateway.routes import chat_routes
from prmflow.serving.gateway.sampling import Gateway
from prmflow.serving.host import Host
from prmflow.serving.metrics import Metrics, Timed
from prmflow.serving.openrlhf import RewardReply, RewardRequest, RewardSettings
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
