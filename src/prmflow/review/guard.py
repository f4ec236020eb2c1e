"""Keeps other sites, and other users of the machine, from reading solutions and posting ratings."""

import re
import secrets
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse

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
