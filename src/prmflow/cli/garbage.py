"""`prmflow gc`."""

from rich.filesize import decimal

from prmflow.core.files import size_of
from prmflow.pipeline.dvc.recovery import recover
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import open_registry
from prmflow.registry.garbage import find_garbage


def collect_garbage(dry_run: bool, rollbacks: int | None) -> None:
    workspace = Workspace.current()
    params = workspace.params()
    with workspace.locked(), open_registry(workspace, params.registry.name) as registry:
        if not dry_run:
            recover(workspace)
        garbage, spared = find_garbage(registry, workspace, params, rollbacks)
        for each in garbage:
            if not dry_run:
                each.free()
            print(f"{decimal(each.size):>10}  {each.what}")

    total = decimal(sum(each.size for each in garbage))
    print("Nothing to free." if not garbage else f"This would free {total}." if dry_run else f"Freed {total}.")
    if kept := ", ".join(f"version {each.version}" for each in spared):
        print(f"Kept, with their samples and labels: {registry.name} {kept}.")
    if size := size_of(workspace.root / "reproduced"):
        print(f"reproduced/ holds {decimal(size)}, and is yours to delete.")
