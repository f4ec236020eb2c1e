"""Making a workspace: the user's data, a preset that suits it, the pipeline, and Git and DVC."""

import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path

from prmflow.config.data_stages import PrepareParams
from prmflow.config.document import Document, load_preset, render, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import is_taken, write_text
from prmflow.core.progress import note
from prmflow.data.collection import HELD_OUT_FOLDER, read_sources
from prmflow.data.formats import PROBLEMS, detect
from prmflow.data.rows import Row
from prmflow.data.sources import is_test_file, problem_files, read_file, splits_named
from prmflow.domains.code.tasks import is_humaneval
from prmflow.domains.domain import get_domain
from prmflow.workspace import sizing
from prmflow.workspace.dvc.dependencies import TEMPLATE
from prmflow.workspace.folder import Workspace, git
from prmflow.workspace.needs import unused_parameters

DEPLOYMENT = files("prmflow.workspace") / "prefect.yaml"
IGNORED = """\
/.prmflow/
/outputs/
/metrics/
/mlflow.db
/mlartifacts/
/reproduced/
/report.html
/dvc_plots/

# DVC and `prmflow reproduce` need these in Git, whatever an outer or global rule says. Rules for data/ still hold.
!/params.yaml
!/dvc.yaml
!/prefect.yaml
!/headline.json
!/*.lock
!*.dvc
!/.dvc/config
!/.dvcignore
!.gitignore
"""
ROWS_TRIED = 1000
DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"


@dataclass(frozen=True)
class Created:
    preset: str
    unread: list[Path]
    """The files that it cannot use as they are, by their paths in the workspace."""
    survey: sizing.Survey | None
    """None if there is no data, or it cannot be read yet."""


def create_workspace(root: Path, preset: str | None, data: Sequence[Path], assignments: Sequence[str] = ()) -> Created:
    """With no `preset`, the data and the machine choose one, and it is sized to them."""
    if is_taken(root):
        raise InputError(f"{root} exists and is not an empty folder. Choose another name.")
    copies = _copies(data)
    reading = validate({}, None, [each for each in assignments if each.startswith("prepare.")]).prepare
    firsts = {name: _first_row(source, reading) for name, source in copies.items()}
    is_sized = bool(data) and preset is None
    trained_on = [source for name, source in copies.items() if name.parts[0] != HELD_OUT_FOLDER]
    preset = preset or sizing.choose_preset(trained_on or list(copies.values()), reading)
    document = _preset_for(preset, firsts)
    if preset == "logs":
        sizing.suit_to_logs(document, list(copies.values()), reading)
    if is_sized:
        sizing.suit_to_machine(document)
        sizing.lift_limits(document)
    params = validate(document, None, assignments)
    unread = [name for name, first in firsts.items() if not (first.fields and _is_usable(name, copies[name], params))]

    workspace, existed = Workspace(root), root.exists()
    try:
        write_text(root / "data" / ".gitkeep", "")
        for name, source in copies.items():
            (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, root / "data" / name)
        if survey := _survey(validate(document, workspace.root)) if data and not unread else None:
            if preset == "logs":
                sizing.choose_backbone(document, workspace, survey)
            if is_sized:
                sizing.size_to_data(document, workspace, survey)
            else:
                sizing.fit_lengths(document, survey, only_if_cut=True)
        # The assignments again, since what the user set wins over what suits the data.
        write_text(workspace.params_file, params_text(validate(document, workspace.root, assignments)))
        write_text(root / "dvc.yaml", TEMPLATE.read_text(encoding="utf-8"))
        write_text(root / "prefect.yaml", DEPLOYMENT.read_text(encoding="utf-8"))
        write_text(root / ".gitignore", IGNORED)
        _start_version_control(root)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        if existed:
            root.mkdir(exist_ok=True)
        raise
    return Created(preset, ["data" / name for name in unread], survey)


def params_text(params: Params) -> str:
    """A new params.yaml, with the parameters that its methods use."""
    try:
        return render(params, unused_parameters(params))
    except InputError:  # A plugin that is not in the new workspace yet.
        return render(params)


def _copies(data: Sequence[Path]) -> dict[Path, Path]:
    """Each problem file, by its name in the data folder."""
    copies: dict[Path, Path] = {}
    folders = {path: (path if path.is_dir() else path.parent).resolve() for path in data}
    for path in data:
        if not (found := problem_files(path)):
            raise InputError(f"{path} holds no problem file. Give a file, or a folder that has some.")
        for file in found:
            name = file.relative_to(path) if path.is_dir() else Path(file.name)
            # With `--data train --data test`, only the folders' names say which rows are held out.
            if len(set(folders.values())) > 1 and splits_named(folders[path].name):
                name = folders[path].name / name
            if name in copies:
                name = file.resolve().parent.name / name
            if name in copies:
                raise InputError(f"{copies[name]} and {file} would both be data/{name}. Rename one.")
            copies[name] = file
    return copies


def _first_row(source: Path, reading: PrepareParams) -> Row:
    """Checks that the file reads, and returns its first row. Empty if reading it needs a `prepare` parameter."""
    try:
        rows = read_file(source, reading)
        first = next(rows, None)
        deque(rows, maxlen=0)
    except InputError as error:
        if "prepare." not in str(error):
            raise
        note(f"warning: {error}")
        return Row({}, str(source))
    if first is None:
        raise InputError(f"{source} has no rows. Give a file with a question and an answer in each row.")
    return first


def _preset_for(preset: str, firsts: dict[Path, Row]) -> Document:
    """The preset, with the user's files in place of its own problems. `firsts` has the first row of each."""
    document = load_preset(preset)
    if not firsts:
        return document
    prepare, search = document["prepare"], document.get("search", {})
    if prepare.get("hub"):
        prepare["hub"] = []
        if prepare.get("test_share") == 0:  # The preset's problems brought their own test split.
            del prepare["test_share"]
    own = {name: first for name, first in firsts.items() if name.parts[0] != HELD_OUT_FOLDER}
    if any(is_test_file(name) and detect([first])[0] is PROBLEMS for name, first in own.items()):
        prepare["test_share"] = 0
    has_extra = len(own) < len(firsts) or any(is_humaneval(first.fields) for first in own.values())
    if search.get("split") == "extra" and not has_extra:
        search["split"] = "test"
    return document


def _is_usable(name: Path, source: Path, params: Params) -> bool:
    """Tries the file's first rows. A failure only warns, since a parameter of the new workspace may fix it."""
    reading = params.prepare.for_other_files() if name.parts[0] == HELD_OUT_FOLDER else params.prepare
    try:
        domain, rows = get_domain(params), list(islice(read_file(source, reading), ROWS_TRIED))
        if detect(rows, reading)[0] is not PROBLEMS:
            read_sources([iter(rows)], reading, domain, source, domain.prompt(params.policy).splitter)
        else:
            domain.try_reading(iter(rows), reading, source)
    except InputError as error:
        note(f"warning: {error}")
        return False
    return True


def _survey(params: Params) -> sizing.Survey | None:
    try:
        return sizing.Survey(params)
    except InputError as error:
        note(f"warning: {error}")
        return None


def _start_version_control(root: Path) -> None:
    """Joins the Git repository that the folder is in, or starts one. Lineage and `dvc exp` need a commit."""
    has_git = shutil.which("git") is not None
    joins = git(root, "rev-parse", "--git-dir") is not None and git(root, "check-ignore", "dvc.yaml") is None
    if has_git and not joins:
        git(root, "init")
    mode = ["--subdir"] if joins else [] if has_git else ["--no-scm"]
    result = subprocess.run([sys.executable, "-m", "dvc", "init", *mode], cwd=root, capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"`dvc init` failed in {root}: {result.stderr.strip()}")
    write_text(root / ".dvc" / "config", DVC_CONFIG + ("" if has_git else "    no_scm = true\n"))
    if joins:
        # DVC stages its files. In the user's own repository, what gets committed is the user's choice.
        git(root, "reset", "--quiet", "--", ".")
    elif has_git:
        nameless = git(root, "config", "user.email") is None
        identity = ["-c", "user.name=prmflow", "-c", "user.email=prmflow@localhost"] if nameless else []
        git(root, "add", "params.yaml", "dvc.yaml", "prefect.yaml", ".gitignore", ".dvc", ".dvcignore")
        git(root, "add", "--force", "data/.gitkeep")
        git(root, *identity, "commit", "--message", "Create a prmflow workspace")
