"""What is checked and updated before a run."""

from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path

from prmflow.config.document import assign, read_document, validate, write_document
from prmflow.config.params import Algorithms, Params
from prmflow.core.plugins import load_plugin
from prmflow.data.sources import problem_files
from prmflow.domains import get_domain
from prmflow.inference.pins import pinned, pinned_backbone, start_lock
from prmflow.inference.source import ModelSource, backbone_source, check_backbone, labeller_sources, policy_source
from prmflow.pipeline.dvc.plugin_code import plugin_paths
from prmflow.pipeline.workspace import Workspace
from prmflow.training.launch import launcher_words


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
    pin_models(workspace, params)
    with chdir(workspace.root):
        check_backbone(pinned_backbone(params.train))
        get_domain(params)
        for parameter, path in plugin_paths(params):
            load_plugin(path, parameter)
        if params.runtime.launcher:
            launcher_words(params.runtime.launcher)


def pin_models(workspace: Workspace, params: Params) -> None:
    """Also where nothing is stale: DVC cannot see that a model's folder has changed."""
    start_lock(workspace.root)
    with chdir(workspace.root):
        for source in local_models(params):
            if Path(source.name).is_dir():  # Before it is pinned, so that mending it is no change of model.
                source.check()
            pinned(source)


def local_models(params: Params) -> Iterator[ModelSource]:
    """Those that the stages load, and do not reach through a URL."""
    if params.needs_policy and not params.runtime.urls:
        yield policy_source(params.policy)
    yield backbone_source(params.train)
    yield from labeller_sources(params).values()
