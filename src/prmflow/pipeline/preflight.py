"""What is checked and updated before a run."""

from collections.abc import Sequence

from prmflow.config.document import read_document, validate, write_document
from prmflow.config.params import Algorithms, Params
from prmflow.core.tree import ROOT
from prmflow.domains.loading import get_domain
from prmflow.inference.pins import pinned, pinned_backbone, start_lock
from prmflow.inference.source import awaits_parent
from prmflow.pipeline.conflicts import refuse_conflicts
from prmflow.pipeline.data_checks import check_data_files
from prmflow.pipeline.needs import local_models, needs_policy
from prmflow.pipeline.workspace import Workspace
from prmflow.search.methods import get_search
from prmflow.training.launch import launcher_words


def update_params(workspace: Workspace, assignments: Sequence[str] = ()) -> Params:
    """Applies `KEY=VALUE` changes and this release's algorithm versions. Writes nothing unless all is valid."""
    document = read_document(workspace.params_file)
    outdated = [
        f"algorithms.{stage}={version}"
        for stage, version in Algorithms()
        if (document.get("algorithms") or {}).get(stage) != version
    ]
    params = refuse_conflicts(validate(document, workspace.root, [*assignments, *outdated]))
    if params.prepare.data == "data":  # Git keeps no empty folder, and DVC wants each dependency to exist.
        (workspace.root / "data").mkdir(exist_ok=True)
    check_data_files(workspace, params)
    if assignments:
        check_models(workspace, params)
    if assignments or outdated:
        write_document(workspace.params_file, document)
    return params


def check_models(workspace: Workspace, params: Params) -> None:
    """Checks models, plugins and the sandbox now, so that a typo does not surface after hours of sampling."""
    from prmflow.training.backbone import check_backbone  # It imports torch, which a run with nothing to do skips.

    pin_models(workspace, refuse_conflicts(params))
    if not awaits_parent(params.train):  # The flow checks again once it has the version.
        check_backbone(pinned_backbone(params.train))
    (domain := get_domain(params)).check_machine()
    if params.policy.chat_template_kwargs and needs_policy(params):
        domain.prompt(params.policy).render("", ROOT)  # The template refuses an option that it does not have.
    for method in params.search.methods:
        get_search(method, params.search)
    if params.runtime.launcher:
        launcher_words(params.runtime)


def pin_models(workspace: Workspace, params: Params) -> None:
    """Pins the run's models. It runs even if no stage is stale, since DVC cannot see a model's folder change."""
    start_lock(workspace.root)
    for source in local_models(params):
        if source.folder:  # Checked before pinning, so that repairing the folder does not count as a new model.
            source.check()
        pinned(source)
