"""The schema of params.yaml. A field's docstring is its comment in a new params.yaml, and its row in the docs."""

from typing import Annotated, Literal

from prmflow.config.annotation import Annotate
from prmflow.config.code import Code
from prmflow.config.evaluation import Evaluate, Search
from prmflow.config.methods import DOMAINS
from prmflow.config.preparation import Prepare
from prmflow.config.registry import Registry
from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Generate, Policy
from prmflow.config.section import Section, or_import_path
from prmflow.config.training import Train


class Algorithms(Section):
    """The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current."""

    prepare: int = 7
    generate: int = 3
    annotate: int = 3
    train: int = 1
    evaluate: int = 7
    search: int = 3


class Params(Section):
    format: Literal[1] = 1
    """Format version of this file."""
    domain: Annotated[str, or_import_path(*DOMAINS)] = "math"
    """How problems are prompted and graded: `math`, `code`, or an import path."""
    code: Code = Code()
    prepare: Prepare = Prepare()
    policy: Policy = Policy()
    generate: Generate = Generate()
    annotate: Annotate = Annotate()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    search: Search = Search()
    registry: Registry = Registry()
    runtime: Runtime = Runtime()
    algorithms: Algorithms = Algorithms()
