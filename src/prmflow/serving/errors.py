"""How a request that fails is answered: in OpenAI's shape on its routes, and as `detail` on the others."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from prmflow.core.errors import RunError
from prmflow.core.progress import note
from prmflow.reward.batcher import BadSolutionError
from prmflow.reward.network import NotANumberError
from prmflow.serving.gateway.schemas import ChatError
from prmflow.serving.host import OverloadedError, UnreadableError

Result = TypeVar("Result")

OPENAI_ROUTES = ("/v1/chat/completions", "/v1/models")
MAX_ERRORS = 20
"""Listed in a 422."""
CLIENT_CLOSED_REQUEST = 499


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
