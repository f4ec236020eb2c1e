"""The routes that an OpenAI client calls."""

import json

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from prmflow.serving.errors import answered
from prmflow.serving.gateway.sampling import Gateway
from prmflow.serving.gateway.schemas import ChatError, ChatRequest, as_events
from prmflow.serving.host import Host
from prmflow.serving.metrics import Metrics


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
