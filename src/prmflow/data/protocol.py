"""The parts of a domain that reading data needs. `domains.domain.Domain` explains each member."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from prmflow.config.preparation import Prepare
from prmflow.core.problem import Problem
from prmflow.data.rows import Row

if TYPE_CHECKING:
    from prmflow.data.collection import Collection


class Grader(Protocol):
    def extract(self, text: str) -> str | None: ...

    def grade(self, gold: str, answer: str) -> bool | None: ...

    def gold_in(self, text: str, column: str) -> str | None: ...

    def is_gold(self, answer: str) -> bool: ...


class ProblemReader(Grader, Protocol):
    def read_problems(
        self, rows: Iterable[Row], params: Prepare, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]: ...

    def golds_agree(self, a: str, b: str) -> bool: ...

    def complete(self, collection: "Collection", params: Prepare) -> None: ...
