"""Runs a copy of a workspace on a small disk with more and more of it free. Prints what each run did."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

FREE_KIB = (0, 1100, 2000, None)


def prmflow(*arguments):
    return subprocess.run([sys.executable, "-m", "prmflow", *arguments], cwd=root, capture_output=True, text=True)


def stored():
    folders = (".dvc/cache/files", ".prmflow/samples", "mlartifacts")
    return {file: file.read_bytes() for folder in folders for file in (root / folder).rglob("*") if file.is_file()}


if __name__ == "__main__":
    disk = Path(sys.argv[2])
    root = shutil.copytree(sys.argv[1], disk / "w")
    before = stored()
    for free in FREE_KIB:
        if free is not None:
            (disk / "ballast").write_bytes(bytes(max(shutil.disk_usage(disk).free - 1024 * free, 0)))
        result = prmflow("run")
        (disk / "ballast").unlink(missing_ok=True)
        after = stored()
        lost = [str(file) for file, content in before.items() if not after.get(file, b"").startswith(content)]
        numbers = [each["version"] for each in json.loads(prmflow("models", "list", "--json").stdout)]
        print(
            json.dumps(
                {"free": free, "status": result.returncode, "stderr": result.stderr, "lost": lost, "versions": numbers}
            )
        )
