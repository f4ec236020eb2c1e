"""Keeping dvc.yaml's dependencies current: the code of plugins, and what a later release has added."""

import io
from collections import defaultdict
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from prmflow.config.params import Params
from prmflow.config.plugins import DOMAINS, INSTALLED, installed_digest, local_sources
from prmflow.config.section import IMPORT_PATH
from prmflow.core.files import file_digest, write_text
from prmflow.domains.domain import get_domain, prompt_digest
from prmflow.workspace.dvc.lock_file import HEADLINE
from prmflow.workspace.folder import Workspace
from prmflow.workspace.migration import SPLITTER, migrate_pipeline, migrate_results

# Under the name dvc.yaml, DVC would take it for a second pipeline of the checkout.
TEMPLATE = files("prmflow.workspace") / "pipeline.yaml"
MARK = "# plugin"
PROMPTED = "domain.lock"
"""A digest of a plugin domain's prompt, which may come from a file or a variable that DVC does not see."""
READERS = {
    "domain": ("prepare", "generate", "annotate", "train", "evaluate", "search"),
    "annotate.method": ("annotate",),
    "train.loss": ("train", "evaluate"),
    "search.method": ("search",),
}


def declare_dependencies(workspace: Workspace, params: Params) -> bool:
    """Updates dvc.yaml's deps, params and outs, keeping the user's additions. Returns whether it changed."""
    file, yaml = workspace.root / "dvc.yaml", YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.preserve_quotes, yaml.width = True, 4096
    try:
        pipeline = yaml.load(file)
        stages = _stages(pipeline)
    except (OSError, YAMLError, KeyError, TypeError, AttributeError):
        return False  # DVC says what is wrong with it.
    before, template = repr(pipeline), _stages(YAML(typ="safe").load(TEMPLATE.read_text("utf-8")))
    if params.policy.steps == "line":
        template["train"]["params"] = [name for name in template["train"]["params"] if name not in SPLITTER]
    with suppress(YAMLError, KeyError, TypeError, ValueError):  # DVC says what is wrong with a damaged dvc.lock.
        migrate_results(workspace)
    migrate_pipeline(stages)
    pipeline["stages"].setdefault(HEADLINE, template.pop(HEADLINE))
    code = _plugin_code(workspace.root, params)
    for name in template.keys() & stages.keys():
        _add_missing(stages[name], template[name])
        _set_plugin_code(stages[name]["deps"], code[name])
    if repr(pipeline) == before:
        return False
    yaml.dump(pipeline, text := io.StringIO())
    write_text(file, text.getvalue())
    return True


def plugin_paths(params: Params) -> list[tuple[str, str]]:
    """(parameter, import path) for each plugin in use."""
    choices = [("domain", params.domain), ("annotate.method", params.annotate.method)]
    choices += [("train.loss", params.train.loss), *(("search.method", method) for method in params.search.methods)]
    return [(parameter, choice) for parameter, choice in choices if IMPORT_PATH.fullmatch(choice)]


def code_digest(workspace: Workspace, stage: str) -> str:
    """A hash of the code that dvc.yaml lists for a stage: that of plugins, and in prmflow's checkout its own."""
    deps = _stages(YAML(typ="safe").load(workspace.root / "dvc.yaml"))[stage]["deps"]
    paths = [workspace.root / dep for dep in deps if not dep.startswith("outputs/")]
    return file_digest(*(file for path in paths for file in (path, *sorted(path.rglob("*.py"))) if file.is_file()))


def _stages(pipeline: Any) -> dict[str, Any]:
    return {name: stage.get("do", stage) for name, stage in pipeline["stages"].items()}


def _add_missing(stage: Any, template: Any) -> None:
    missing = [(key, entry) for key in ("deps", "params") for entry in template[key] if entry not in stage.get(key, [])]
    # An entry with options, such as `cache: false`, is a mapping from its path.
    listed = [*stage.get("outs", []), *stage.get("metrics", [])]
    written = {entry if isinstance(entry, str) else next(iter(entry)) for entry in listed}
    missing += [("outs", path) for path in template["outs"] if path not in written]
    for key, entry in missing:
        stage.setdefault(key, YAML().seq()).append(entry)


def _set_plugin_code(deps: Any, wanted: set[str]) -> None:
    marked = [deps[index] for index, (comment, *_) in deps.ca.items.items() if comment and MARK in comment.value]
    for path in set(marked) - wanted:
        del deps[deps.index(path)]
    for path in sorted(wanted - set(map(str, deps)), reverse=True):
        deps.insert(0, path)
        deps.yaml_add_eol_comment(MARK, 0)


def _plugin_code(root: Path, params: Params) -> dict[str, set[str]]:
    """The plugin files that each stage depends on, as paths in the workspace."""
    code, installed = defaultdict[str, set[str]](set), set[str]()
    for parameter, path in plugin_paths(params):
        sources = {file.relative_to(root).as_posix() for file in local_sources(root, path)}
        if not sources and (digest := installed_digest(path)):
            sources = {INSTALLED}
            installed.add(f"{path} {digest}\n")
        for stage in READERS[parameter]:
            code[stage] |= sources
    if params.domain not in DOMAINS:
        domain = get_domain(params)
        write_text(root / PROMPTED, f"{prompt_digest(domain, params.policy)} {domain.is_preformatted}\n")
        for stage in ("generate", "annotate", "train", "search"):
            code[stage].add(PROMPTED)
    if installed:
        write_text(root / INSTALLED, "".join(sorted(installed)))
    return code
