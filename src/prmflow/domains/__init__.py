"""What a kind of problem needs: how to prompt, find the answer and grade it."""

from prmflow.config.params import Params
from prmflow.core.plugins import load_plugin
from prmflow.domains.code.domain import CodeDomain
from prmflow.domains.code.grading.sandbox import Sandbox
from prmflow.domains.domain import Domain
from prmflow.domains.math.domain import MathDomain

__all__ = ["CodeDomain", "Domain", "get_domain"]


def get_domain(params: Params) -> Domain:
    if params.domain == "code":
        return CodeDomain(Sandbox(params.code, params.runtime.sandbox))
    return MathDomain() if params.domain == "math" else load_plugin(params.domain, "domain")()
