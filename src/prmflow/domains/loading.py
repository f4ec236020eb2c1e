"""Loading the domain that params.yaml names, and a digest of what in a plugin's domain shapes its samples."""

import ast
import inspect
import textwrap
from contextlib import suppress
from dataclasses import astuple, is_dataclass
from typing import Any

from prmflow.config.data_stages import Mutation, PolicyParams
from prmflow.config.params import Params
from prmflow.config.plugins import DOMAINS, load_method, require_callable
from prmflow.core.completions import Completion, Request
from prmflow.core.errors import InputError
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Node
from prmflow.domains.domain import Domain
from prmflow.domains.math.mistakes import mutation_labels

QUESTION, START = "<question>", ("<step>\n",)


def get_domain(params: Params) -> Domain:
    found = require_callable(load_method(params.domain, DOMAINS, "domain", params.workspace), params.domain, "domain")
    is_subclass = isinstance(found, type) and issubclass(found, Domain)
    if is_subclass and (missing := sorted(found.__abstractmethods__)):
        raise InputError(f"domain is {params.domain}, which lacks {' and '.join(missing)}. See docs/extending.md.")
    domain: Domain = found.from_params(params) if is_subclass else _DuckTyped(found())
    domain.name = params.domain
    return domain


class _DuckTyped(Domain):
    """A plugin that has the members for prompting and grading, and does not inherit from Domain."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin
        for name in ("instruction", "examples", "thought_examples"):
            setattr(self, name, getattr(plugin, name, getattr(Domain, name)))

    def extract(self, text: str) -> Any:
        return self._plugin.extract(text)

    def grade(self, gold: str, answer: str) -> Any:
        return self._plugin.grade(gold, answer)

    def same(self, a: str, b: str) -> Any:
        return self._plugin.same(a, b)

    def mutate(self, problem: Problem, steps: Node, params: Mutation) -> list[Label]:
        return mutation_labels(problem, steps, params)


def prompt_digest(domain: Domain, policy: PolicyParams) -> str:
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
