"""What is checked and updated before a run."""

from collections.abc import Sequence
from contextlib import chdir

from prmflow.config.document import assign, read_document, validate, write_document
from prmflow.config.params import Algorithms, Params
from prmflow.config.section import IMPORT_PATH
from prmflow.data.rows import problem_files
from prmflow.domains import get_domain
from prmflow.models.source import check_backbone, pinned_source, policy_source
from prmflow.plugins import load_plugin
from prmflow.workspace.layout import Workspace


def update_params(workspace: Workspace, assignments: Sequence[str] = ()) -> Params:
    """Applies `KEY=VALUE` changes and this release's algorithm versions. Writes nothing unless all is valid."""
    document = read_document(workspace.params_file)
    outdated = [
        f"algorithms.{stage}={version}"
        for stage, version in Algorithms()
        if (document.get("algorithms") or {}).get(stage) != version
    ]
    for assignment in (*assignments, *outdated):
        assign(document, assignment)
    params = validate(document)
    if params.prepare.data == "data":  # Git keeps no empty folder, and DVC wants each dependency to exist.
        (workspace.root / "data").mkdir(exist_ok=True)
    problem_files(workspace.root / params.prepare.data)
    if assignments:
        check_models(workspace, params)
    if assignments or outdated:
        write_document(workspace.params_file, document)
    return params


def check_models(workspace: Workspace, params: Params) -> None:
    """A misspelt backbone or import path, or a missing sandbox, should not come to light after hours of sampling."""
    annotate, logged = params.annotate, params.generate.logged
    with chdir(workspace.root):
        if not params.runtime.urls and not (logged.train and logged.validation and logged.test):
            policy_source(params.policy).check()
        check_backbone(params.train)
        if params.has_own_labels and annotate.method == "teacher":
            pinned_source(annotate.teacher, "teacher").check()
        if params.has_own_labels and annotate.select.method == "active":
            pinned_source(annotate.select, "select").check()
        get_domain(params)
        searches = (("search.method", method) for method in params.search.methods)
        for parameter, choice in (("annotate.method", annotate.method), *searches):
            if IMPORT_PATH.fullmatch(choice):
                load_plugin(choice, parameter)
