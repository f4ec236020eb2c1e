"""Limits on the requests that a server is sent: how many a minute, and how many in all."""

from asyncio import Lock, sleep
from time import monotonic


class BudgetSpentError(Exception):
    """The request was not sent."""


class RequestLimits:
    """Every try of a request passes through here just before it is sent, so retries count as the server sees them."""

    def __init__(self, per_minute: int | None = None, budget: int | None = None) -> None:
        self.per_minute, self.budget, self.sent = per_minute, budget, 0
        self._turn, self._next_at = Lock(), -float("inf")

    async def admit(self) -> None:
        """Spaces requests evenly, since many APIs enforce a minute's limit second by second."""
        async with self._turn:
            if self.budget is not None and self.sent >= self.budget:
                raise BudgetSpentError
            if self.per_minute:
                await sleep(max(self._next_at - monotonic(), 0))
                self._next_at = monotonic() + 60 / self.per_minute
            self.sent += 1
