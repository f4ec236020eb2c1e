"""Requests for which a server gives no sample, as when its content filter stops one."""

from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import counted, note
from prmflow.inference.completions import Complete, Completion, Request

MAX_FAILURE_RATE = 0.1
"""A higher failure rate would bias which problems have samples."""
FEW_PROBLEMS = 10


class FailedRequests:
    """Tracks failed requests. A few are reported and skipped; many mean a faulty server, and stop the stage."""

    def __init__(self, parameter: str) -> None:
        self._parameter, self._asked, self._failed = parameter, 0, 0
        self._causes: dict[str, str] = {}
        self._named: dict[str, str] = {}

    def watching(self, complete: Complete) -> Complete:
        async def watched(request: Request) -> list[Completion]:
            completions = await complete(request)
            faults = [each.fault for each in completions if each.fault]
            self._asked, self._failed = self._asked + len(completions), self._failed + len(faults)
            if faults:
                self._causes[request.family] = faults[0]
            return completions

        return watched

    def report(self, problem: Problem) -> None:
        if problem.id in self._causes and problem.id not in self._named:
            self._named[problem.id] = f"{problem.quoted}: {self._causes[problem.id]}"
            note(f"warning: a request gave no sample, and is left out. It was for {self._named[problem.id]}.")
        if len(self._named) > FEW_PROBLEMS:
            self.require_few(of=self._asked)

    def require_few(self, of: int) -> None:
        """Raises if too many samples failed. A single problem may always fail, unless it is the only one."""
        if self._named and self._failed > MAX_FAILURE_RATE * of and (len(self._named) > 1 or self._failed >= of):
            raise InputError(
                f"{self._parameter} failed to give {counted(self._failed, 'samples')}, as for "
                f"{min(self._named.values())}. Check the server, or remove the problems that are named above. "
                "Finished samples are kept."
            )
