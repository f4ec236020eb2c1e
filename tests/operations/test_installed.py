"""prmflow as a package, with no checkout in reach."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.commands import set_options

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_init_and_run(tmp_path, backbone, policy, kind):
    source, environment = tmp_path / "source", tmp_path / "environment"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    venv.create(environment, with_pip=True)
    run(environment / "bin/pip", "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(source)
    # The dependencies are borrowed. A folder that is added so has its own .pth files, and so the checkout, ignored.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    place = run(environment / "bin/python", "-c", "import prmflow.stages as it; print(it.__file__)", cwd=tmp_path)
    assert Path(place).is_relative_to(environment)

    run(environment / "bin/prmflow", "init", "w", cwd=tmp_path)
    settings = {"policy.model": "simulated", "runtime.urls": [policy.url], "train.backbone": backbone}
    output = run(environment / "bin/prmflow", "run", *set_options(settings), cwd=tmp_path / "w")
    assert "Registered prm version 1" in output
