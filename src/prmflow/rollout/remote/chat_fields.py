"""Adapting a request to a hosted chat model, which reveals the fields it supports only by refusing others."""

from prmflow.clients.endpoint import RefusedRequestError
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.inference.completions import Request

NEWER_LIMIT = "max_completion_tokens"
TEMPLATE_OPTIONS, EFFORT = "chat_template_kwargs", "reasoning_effort"


class ChatFields:
    def __init__(self) -> None:
        self._refused: set[str] = set()

    def adapt(self, body: Record, request: Request) -> Record:
        """The body without refused fields. A field is dropped only if that does not change what is sampled."""
        if "max_tokens" in self._refused:
            body = {NEWER_LIMIT if field == "max_tokens" else field: value for field, value in body.items()}
        dropped = self._refused & _optional_fields(body, request)
        return {field: value for field, value in body.items() if field not in dropped}

    def learn(self, error: RefusedRequestError, body: Record, request: Request) -> None:
        named = {field for field in ("temperature", "top_p", "seed", TEMPLATE_OPTIONS, EFFORT) if field in error.cause}
        needed = sorted((named & body.keys()) - _optional_fields(body, request))
        if {TEMPLATE_OPTIONS, EFFORT}.intersection(needed):
            raise InputError(f"{error.refusal} Take what this model does not support out of policy.{TEMPLATE_OPTIONS}.")
        if needed:
            raise InputError(f"{error.refusal} If this model takes only its default, set policy.{needed[0]} to 1.")
        if "temperature" in named - self._refused and request.temperature != 1:
            note(f"warning: the model refuses a temperature of {request.temperature}, and is asked at its own.")
        self._refused |= named | ({"max_tokens"} if NEWER_LIMIT in error.cause else set())


def _optional_fields(body: Record, request: Request) -> set[str]:
    is_optional = {
        "seed": True,
        TEMPLATE_OPTIONS: body.get(TEMPLATE_OPTIONS, {}).keys() == {EFFORT},
        "top_p": request.top_p == 1,
        "temperature": request.temperature == 1 or request.any_temperature,
    }
    return {field for field, optional in is_optional.items() if optional}
