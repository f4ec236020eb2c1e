"""One whole run of the flow, which the tests of all workers share."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from prmflow.config.document import assign, read_document, write_document
from support.commands import in_process, prmflow, set_options
from support.server import StandIn
from support.small import FINE_TUNED


@dataclass
class FirstRun:
    root: Path
    snapshot: Path
    """As the run left it. Copies are made from here, since another worker may be busy in `root`."""
    server: StandIn
    output: str

    def point_at_server(self, root):
        document = read_document(root / "params.yaml")
        assign(document, f"runtime.urls=[{self.server.url}]")
        write_document(root / "params.yaml", document)


def run_once(folder, backbone, server):
    root, snapshot, output = folder / "my workspace", folder / "snapshot", folder / "output.txt"
    settings = FINE_TUNED | {
        "policy.model": "simulated",
        "runtime.urls": [server.url],
        "prepare.limit.train": 130,
        "prepare.limit.validation": 32,
        "prepare.limit.test": 40,
        "generate.samples.validation": 8,
        "generate.samples.test": 8,
        "search.method": "beam",
        "search.split": "test",
        "search.problems": 2,
        "train.backbone": backbone,
    }
    with FileLock(folder / "first-run.lock"):
        if not output.exists():
            prmflow("init", root, cwd=folder)
            printed = prmflow("run", *set_options(settings), cwd=root).stdout
            shutil.copytree(root, snapshot)
            output.write_text(printed)
    return FirstRun(root, snapshot, server, output.read_text())


def versions(root):
    listed = json.loads(in_process("models", "list", "--json", cwd=root))
    return {entry["version"]: entry["aliases"] for entry in listed}


def stages_run(result):
    return [line.partition(":")[0] for line in result.stderr.splitlines() if line.endswith(": done")]


def results(root):
    files = [file for folder in ("outputs", "metrics") for file in (root / folder).rglob("*") if file.is_file()]
    return {file: file.read_bytes() for file in [*files, root / "dvc.lock"]}
