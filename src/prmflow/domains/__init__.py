"""What a kind of problem needs: how to prompt, find the answer and grade it."""

from prmflow.config.params import Params
from prmflow.domains.code import CodeDomain
from prmflow.domains.domain import Domain
from prmflow.domains.math import MathDomain
from prmflow.plugins import load_plugin
from prmflow.programs.sandbox import Sandbox

__all__ = ["CodeDomain", "Domain", "get_domain"]


def get_domain(params: Params) -> Domain:
    if params.domain == "code":
        return CodeDomain(Sandbox(params.code, params.runtime.sandbox))
    return MathDomain() if params.domain == "math" else load_plugin(params.domain, "domain")()
