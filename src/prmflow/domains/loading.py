"""Loading the domain that params.yaml names."""

from typing import Any

from prmflow.config.annotation import Mutation
from prmflow.config.methods import DOMAINS
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.plugins import load_method, require_callable
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Node
from prmflow.domains.domain import Domain
from prmflow.domains.math.mutation import mutation_labels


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
