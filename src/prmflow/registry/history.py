"""Every move of the `champion` alias, in one order that all machines agree on.

MLflow's aliases have no history and no compare-and-swap. A run's parameter can be set only once, though. So move n is
claimed by setting parameter n of a run that is kept for this, and the alias follows the last move.
"""

import json
import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Literal, Self

from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from prmflow.core.errors import InputError
from prmflow.core.files import check_format
from prmflow.registry.connection import CHAMPION, Registry
from prmflow.registry.lineage import FORMAT_TAG

FORMAT = "1"
HISTORY_TAG = "prmflow.history"
LONGEST_REASON = 400
"""A parameter holds 6,000 characters, and JSON spells one with up to 12."""

Action = Literal["gate", "promote", "rollback", "outside"]
"""The last is a move that was made in MLflow itself, and noticed later."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Move:
    action: Action
    before: str | None
    after: str | None
    reason: str = ""
    time: str = field(default_factory=now)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Setting a parameter to the value that it has is no error, so no two claims may be alike."""


class History:
    def __init__(self, registry: Registry, run_id: str) -> None:
        self._registry, self._run_id = registry, run_id
        self.moves: list[Move] = []
        self._is_applied = True

    @classmethod
    def start(cls, registry: Registry) -> None:
        """Makes the registered model and its history, where they are missing."""
        client, name, tag = registry.client, registry.name, registry.tags.name(HISTORY_TAG)
        if _run_of(registry, found := registry.model()):
            return
        run_name = f"history of {name}@{CHAMPION}: do not delete"
        run_id = client.create_run(registry.experiment(), tags={FORMAT_TAG: FORMAT}, run_name=run_name).info.run_id
        client.set_terminated(run_id)
        if found:
            client.set_registered_model_tag(name, tag, run_id)
        else:
            client.create_registered_model(name, tags={tag: run_id})

    @classmethod
    def read(cls, registry: Registry) -> Self:
        """As it is recorded, with nothing written."""
        history = cls(registry, _run_of(registry, registry.model()))
        if history._run_id:
            history._reload()
        return history

    @classmethod
    def settled(cls, registry: Registry) -> Self:
        """In step with the alias: finishes a move that was cut short, and takes in one that was made outside."""
        cls.start(registry)
        history = cls.read(registry)
        history._apply()
        while (alias := registry.aliases().get(CHAMPION)) != history.champion:
            history.move("outside", alias)
        return history

    @property
    def champion(self) -> str | None:
        return self.moves[-1].after if self.moves else None

    @property
    def succession(self) -> list[str]:
        """The champion last, after the versions that one rollback after another would restore."""
        line: list[str] = []
        for move in self.moves:
            if move.after in line and move.action in ("rollback", "outside"):
                line = line[: line.index(move.after) + 1]
            elif move.after:
                line = [*(each for each in line if each != move.after), move.after]
        return line

    @property
    def rejected(self) -> set[str]:
        """Versions that a person took the alias from, and has not given it back to."""
        rejected: set[str] = set()
        for move in self.moves:
            if move.before and move.action != "gate":
                rejected.add(move.before)
            rejected -= {move.after}
        return rejected

    def move(self, action: Action, version: str | None, reason: str = "") -> bool:
        """False if another move came first. This history then holds that one."""
        place, move = len(self.moves), Move(action, self.champion, version, reason[:LONGEST_REASON])
        try:
            self._registry.client.log_param(self._run_id, _key(place), json.dumps(asdict(move)))
        except MlflowException:
            self._reload()
            if len(self.moves) == place:
                raise
        self._reload()
        self._apply()
        return self.moves[place] == move

    def _apply(self) -> None:
        """A slow writer may overwrite a later move's alias. It then sees that move, and puts the alias right."""
        client, name = self._registry.client, self._registry.name
        while not self._is_applied:
            count = len(self.moves)
            if self.champion:
                client.set_registered_model_alias(name, CHAMPION, self.champion)
            mark = f"applied.{_key(count - 1)}"
            try:
                client.set_tag(self._run_id, mark, "true")
            except MlflowException:  # PostgreSQL refuses the second of two writers that add one tag at once.
                if mark not in client.get_run(self._run_id).data.tags:
                    raise
            self._reload()
            self._is_applied = len(self.moves) == count

    def _reload(self) -> None:
        run = self._registry.client.get_run(self._run_id)
        if run.info.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow run {self._run_id} holds the champion's history, and was deleted. Restore it with "
                f"`mlflow runs restore --run-id {self._run_id}`, after its experiment if that was deleted too."
            )
        check_format(f"The history of {self._registry.name}", run.data.tags.get(FORMAT_TAG), FORMAT)
        self.moves = [Move(**json.loads(run.data.params[_key(place)])) for place in range(len(run.data.params))]
        self._is_applied = not self.moves or f"applied.{_key(len(self.moves) - 1)}" in run.data.tags


def _run_of(registry: Registry, model: RegisteredModel | None) -> str:
    tags = model.tags if model else {}
    return str(tags.get(HISTORY_TAG) or tags.get(registry.tags.name(HISTORY_TAG), ""))


def _key(place: int) -> str:
    return f"move.{place + 1:06}"
