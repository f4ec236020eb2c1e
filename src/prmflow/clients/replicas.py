"""Routing among one vLLM server's data-parallel replicas, with a limit on the work in flight."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

SEQUENCES_IN_FLIGHT = 2048
"""Twice vLLM's maximum batch of 1,024: enough to keep it busy, and more would only queue there."""
MAX_ASSIGNMENTS = 100_000


class Replica:
    def __init__(self, rank: str | None) -> None:
        self.headers = {} if rank is None else {"X-data-parallel-rank": rank}
        self.load = 0
        """The sequences in flight, and those that wait here."""
        self._in_flight = 0
        self._waiting = deque[tuple[int, asyncio.Future[None]]]()

    @asynccontextmanager
    async def room_for(self, sequences: int) -> AsyncIterator[None]:
        """Waits for capacity, first come first served, so that small requests cannot starve a large one."""
        turn = asyncio.get_running_loop().create_future()
        self.load += sequences
        self._waiting.append((sequences, turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            self.load -= sequences
            if turn.done() and not turn.cancelled():
                self._in_flight -= sequences
            turn.cancel()
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            sequences, turn = self._waiting[0]
            if not turn.cancelled():
                if self._in_flight and self._in_flight + sequences > SEQUENCES_IN_FLIGHT:
                    return
                self._in_flight += sequences
                turn.set_result(None)
            self._waiting.popleft()


class Replicas:
    """Pins each problem to one replica. vLLM's own load balancing would prefill its prefix on all of them."""

    def __init__(self, ranks: Sequence[str] = ()) -> None:
        self.ranks = list(ranks)
        self._each = [Replica(rank) for rank in ranks] if len(ranks) > 1 else [Replica(None)]
        self._assigned = OrderedDict[str, Replica]()

    def replica_for(self, family: str) -> Replica:
        """The problem's replica. A new problem is assigned to the least loaded one."""
        if family not in self._assigned:
            self._assigned[family] = min(self._each, key=lambda each: each.load)
            if len(self._assigned) > MAX_ASSIGNMENTS:
                self._assigned.popitem(last=False)
        self._assigned.move_to_end(family)
        return self._assigned[family]
