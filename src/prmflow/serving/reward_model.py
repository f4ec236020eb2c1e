"""`RewardModel`, the public Python interface for scoring, and `token_rewards`, which spreads its scores over tokens."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast, overload

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.splitter import Splitter
from prmflow.core.steps import without_mark
from prmflow.data.chat.conversation import Conversation, Span, locate, locate_in_chat
from prmflow.data.chat.solutions import Chat, read_reply
from prmflow.data.rows import UnusableRowError
from prmflow.model.encoder import require_fit, too_long
from prmflow.model.network import Network
from prmflow.model.scores import Scored, ScoringConfig, Solution, StepProbabilities, result_of, veto
from prmflow.registry.choice import ModelChoice

if TYPE_CHECKING:
    from prmflow.model.local import SyncModel

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ScoredText(Scored):
    """The scores of a text or a chat, which the model has cut into steps."""

    steps: list[str]
    """The steps that were scored."""
    unscored: list[str]
    """The steps after those, which lie past the model's context. If there are any, `score` is None."""
    spans: list[Span]
    """Where each scored step starts and ends, in the text or in its message's content."""
    messages: list[int]
    """For a chat, the index of each scored step's message."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    """For a chat, each message of the assistant: its index in `message`, and its `score`, None if it was not read."""


class Reading(NamedTuple):
    """A solution as a model cuts it. The steps before `first` are of earlier turns, and are only context."""

    chat: Conversation
    first: int = 0
    will_go_on: bool = False
    """Whether a reply is not expected to end with an answer, so that `finished` does not count."""

    @property
    def solution(self) -> Solution:
        return self.chat.question, self.chat.steps

    @property
    def steps(self) -> Sequence[str]:
        return self.chat.steps[self.first :]

    def result(self, probabilities: StepProbabilities, scoring: ScoringConfig) -> Record:
        """`probabilities` are of the whole `solution`."""
        is_whole, turns = self.chat.is_reply and not self.will_go_on, self.chat.turns_from(self.first)
        return result_of(self.steps, probabilities.after(self.first), scoring, is_whole, turns)


UNREADABLE = Reading(Conversation("", ()))
"""In place of a reply that fails alone. It has no steps, and so gets no scores."""


class _Given(NamedTuple):
    """A problem with a list of steps, a problem or a chat with a reply as one text, or a whole chat with no reply."""

    prompt: Any
    reply: str | Sequence[str] | None = None
    tools: Messages | None = None

    def read(self, splitter: Splitter) -> Reading:
        if self.reply is None:
            return Reading(Chat(list(self.prompt), tools=self.tools).read(splitter))
        if isinstance(self.reply, str):
            return Reading(*read_reply(self.prompt, self.reply, splitter))
        return Reading(Conversation(without_mark(self.prompt), tuple(map(without_mark, self.reply))))

    def scored(self, reading: Reading, probabilities: StepProbabilities, scoring: ScoringConfig) -> Scored:
        if not isinstance(self.reply, str | None):
            return scoring.read(probabilities)
        result = reading.result(probabilities, scoring)
        read = len(result["scores"])
        if self.reply is not None:
            return ScoredText(**result, spans=locate(reading.steps[:read], self.reply), messages=[])
        places = list(locate_in_chat(reading.chat, self.prompt))[:read]
        return ScoredText(**result, spans=[span for _, span in places], messages=[index for index, _ in places])


class RewardModel:
    """Scores each step of a solution. Make one with `load`. Threads may share it."""

    def __init__(self, model: Network | ModelChoice) -> None:
        self._origin, self._lock = model, RLock()
        self._loaded: SyncModel | None = None

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        revision: str = "main",
        layout: str | None = None,
        step_tag: str | None = None,
        precision: str | None = None,
        device: str | None = None,
    ) -> Self:
        """Loads a folder, a Hub name, `models:/NAME@ALIAS` or `models:/NAME/VERSION`, or connects to a server's URL.

        `precision` is fp32, bf16, int8, or auto for the fastest on the device. The default is the model's own.
        `device` is cpu, cuda or cuda:N. The default is this process's GPU, if there is one.
        `layout` and `step_tag` are for models that prmflow did not train.
        """
        choice = ModelChoice(None, str(model), layout, step_tag, precision, revision=revision, device=device)
        loaded = cls(choice.pinned())
        loaded._backend()
        return loaded

    def __reduce__(self) -> tuple[type[Self], tuple[Network | ModelChoice]]:
        """A copy loads the same model when it first scores."""
        return type(self), (self._origin,)

    @property
    def scoring(self) -> ScoringConfig:
        return self._backend().scoring

    @overload
    def score(self, problem: str | Messages, steps: str) -> ScoredText: ...
    @overload
    def score(self, problem: str, steps: Sequence[str]) -> Scored: ...
    def score(self, problem: Any, steps: Sequence[str]) -> Scored:
        """`steps` is a list of steps, or one text for the model to cut. A text may also be the reply to a chat.

        A text is a whole reply, whose `score` counts `finished`. A list of steps may be a beginning.
        """
        return self.score_many([(problem, steps)])[0]

    def score_messages(self, messages: Messages, tools: Messages | None = None) -> ScoredText:
        """Scores what the assistant wrote in a chat."""
        return cast(ScoredText, self._score([_Given(messages, None, tools)])[0])

    def score_many(self, solutions: Iterable[Solution | Messages]) -> list[Scored]:
        """Each is a (problem, steps) pair as for `score`, or a chat's messages. Shared prefixes are computed once."""
        return self._score(list(map(_given, solutions)))

    def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        """The raw outputs, for as many steps as the model reads."""
        backend = self._backend()
        with self._lock if isinstance(backend, Network) else nullcontext():
            return backend.probabilities(solutions) if solutions else []

    def checked_probabilities(self, readings: Sequence[Reading]) -> list[StepProbabilities]:
        """Refuses a reply of which no step fits, and a list that does not fit whole, as `Scored` has no `unscored`."""
        if isinstance(network := self._backend(), Network) and network.context:
            for solution in (each.solution for each in readings if not each.chat.is_reply):
                require_fit(network.layout, *solution, network.context)
        found = self.probabilities([each.solution for each in readings])
        for (chat, first, _), probabilities in zip(readings, found, strict=True):
            if chat.is_reply and len(probabilities.positive) <= first:
                raise InputError("The problem and its first step have more tokens than the model reads. Shorten them.")
            if not chat.is_reply and len(probabilities.positive) < len(chat.steps):
                raise too_long(None)
        return found

    def _score(self, solutions: Sequence[_Given]) -> list[Scored]:
        scoring, splitter = self.scoring, self.scoring.split
        try:
            readings = [each.read(splitter) for each in solutions]
        except UnusableRowError as reason:
            raise InputError(f"The solution has {reason}. Give a problem with a response, or a chat.") from None
        found = zip(solutions, readings, self.checked_probabilities(readings), strict=True)
        return [given.scored(reading, probabilities, scoring) for given, reading, probabilities in found]

    def _backend(self) -> "SyncModel":
        with self._lock:
            if self._loaded is None:
                self._loaded = self._origin.open() if isinstance(self._origin, ModelChoice) else self._origin
            return self._loaded


def _given(solution: Any) -> _Given:
    if isinstance(solution, Mapping | str):
        raise InputError("A solution is a (problem, steps) pair, a (problem, text) pair, or a list of messages.")
    if len(solution) != 2 or isinstance(next(iter(solution)), Mapping):
        return _Given(solution)
    problem, steps = solution
    if isinstance(steps, str):
        if not steps.strip():
            raise InputError("The response is empty, so it has no step to score.")
    elif not (isinstance(steps, Iterable) and all(isinstance(each, str) for each in (problem, *steps))):
        raise InputError("A solution is a problem (a string) and its steps (a list of strings).")
    return _Given(problem, steps)


def token_rewards(scored: ScoredText, token_ids: Sequence[int], tokenizer: Any) -> list[float]:
    """Gives each token the score of its step, less if the text is unfinished, and 0 if it was not read to its end.

    `scored` is of the text that `token_ids` decode to. A token between two steps belongs to the earlier one.
    Only the tokenizer's `decode` is used: a policy may sample other tokens than encoding their text would give.
    """
    if not isinstance(scored, ScoredText):
        raise InputError("These are the scores of a list of steps. Score the completion as one text.")
    ids = [int(each) for each in token_ids]

    def decoded(count: int) -> str:
        return str(tokenizer.decode(ids[:count], skip_special_tokens=True, clean_up_tokenization_spaces=False))

    text = decoded(len(ids))
    spans = locate(scored.steps, text)
    if missing := [step for step, (start, end) in zip(scored.steps, spans, strict=False) if start == end]:
        raise InputError(f"The tokens do not spell the step {missing[0]!r:.60}. Score the text that they decode to.")
    if len(text[: spans[0][0]].strip()) > scored.spans[0][0]:
        raise InputError("The tokens begin with text that was not scored. Leave out those of the prompt.")
    if scored.score is None:
        return [0.0] * len(ids)

    rewards: list[float] = []
    for score, (following, _) in zip(scored.scores, spans[1:], strict=False):
        # The next step begins with the first token that reaches into its text, be it with one byte of a character.
        end = bisect_left(range(len(ids)), following + 1, len(rewards), key=lambda last: len(decoded(last + 1)))
        rewards += [score] * (end - len(rewards))
    rewards += [scored.scores[-1]] * (len(ids) - len(rewards))
    return rewards if scored.finished is None else [each * veto(scored.finished) for each in rewards]
