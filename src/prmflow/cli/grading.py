"""`prmflow grade`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prmflow.config.document import validate
from prmflow.core.errors import InputError
from prmflow.core.progress import Progress, clear_line, note
from prmflow.data.sources import read_json_objects
from prmflow.domains.code.grading.sandbox import CORES
from prmflow.domains.loading import get_domain
from prmflow.pipeline.workspace import Workspace, params_of


def grade(file: Path, domain_name: str | None, sandbox: str | None) -> None:
    """Reads the whole file first, so that a bad row stops it before any verdict is printed."""
    workspace = Workspace.find()
    document = params_of(workspace).model_dump(include={"domain", "code", "runtime"})
    document["domain"] = domain_name or document["domain"]
    document["runtime"] = {"sandbox": sandbox or document["runtime"]["sandbox"]}
    if not (rows := list(read_json_objects(file))):
        raise InputError(f"{file} is empty. Give one JSON object a line, with a `response` and its `gold` or `tests`.")
    domain = get_domain(validate(document, workspace.root if workspace else None))
    domain.check_machine()
    checks = list(map(domain.row_check, rows))
    right = timeouts = 0
    with Progress("grade", len(checks), "responses") as progress, ThreadPoolExecutor(CORES) as pool:
        for verdict in pool.map(lambda check: check(), checks):
            clear_line()
            print(json.dumps(verdict), flush=True)
            right += verdict["correct"]
            timeouts += bool(verdict.get("timed_out"))
            progress.advance()
    timed_out = f" On {timeouts} the grader timed out." if timeouts else ""
    note(f"grade: {right} of {len(checks)} are right.{timed_out}")
