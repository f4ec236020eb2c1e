"""A digest of what in a plugin's domain shapes its samples, which leaves out how they are graded."""

import ast
import inspect
import textwrap
from contextlib import suppress
from dataclasses import astuple, is_dataclass

from prmflow.config.sampling import Policy
from prmflow.core.files import digest
from prmflow.core.tree import ROOT
from prmflow.domains.domain import Domain
from prmflow.inference.completions import Completion, Request

QUESTION, START = "<question>", ("<step>\n",)


def prompt_digest(domain: Domain, policy: Policy) -> str:
    """Hashes the text that the policy gets, so an instruction that it never sees may change at no cost."""
    prompt = domain.prompt(policy)
    # The chat template is the model's, and loading it may need the Hub.
    plain = domain.prompt(policy.model_copy(update={"prompt": "chat_api"})) if prompt.is_chat else prompt
    splitter = prompt.splitter
    return digest(
        [plain.render(QUESTION, start) for start in (ROOT, START)],
        prompt.stop,
        prompt.separator,
        astuple(splitter) if is_dataclass(splitter) else None,
        [_own_code(part) for part in (prompt, prompt.generator(_no_completions), splitter)],
    )


def _own_code(part: object) -> list[str]:
    """The plugin's own source of a function, or of an object's classes, without comments and layout."""
    sources = []
    for each in [part] if inspect.isroutine(part) else type(part).__mro__:
        if not str(each.__module__).startswith("prmflow."):
            with suppress(OSError, TypeError, SyntaxError):  # Python's own classes have no source.
                sources.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each)))))
    return sources


async def _no_completions(request: Request) -> list[Completion]:
    return []
