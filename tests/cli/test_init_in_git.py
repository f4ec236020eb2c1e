"""`prmflow init` under ignore rules that are not the workspace's own."""

import pytest

from prmflow.workspace.folder import git
from support.commands import dvc, in_process

RULES = "*.lock\n*.yaml\n*.dvc\n.*\nconfig\n*.jsonl\n"
TRACKED = ["params.yaml", "dvc.yaml", "dvc.lock", "models.lock", "data.dvc", ".dvc/config", ".gitignore"]


@pytest.mark.parametrize(
    ("where", "rules"), [("outer", RULES + "data\n"), ("global", RULES + "data\n"), ("outer", "*")]
)
def test_a_workspace_runs_and_its_own_files_can_be_committed(tmp_path, monkeypatch, where, rules):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (team := tmp_path / "team").mkdir()
    if where == "outer":
        git(team, "init")
        (team / ".gitignore").write_text(rules)
    else:
        (home / "ignore").write_text(rules)
        git(home, "config", "--global", "core.excludesFile", str(home / "ignore"))
    in_process("init", "w", cwd=team)
    root = team / "w"
    (root / "data/private.jsonl").write_text(
        "".join(f'{{"question": "{"x" * n}", "answer": 1}}\n' for n in range(1, 60))
    )
    if rules != "*":
        assert git(root, "check-ignore", "data/private.jsonl")
    git(root, "rm", "--cached", "data/.gitkeep")
    git(root, "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--message", "Leave data to DVC")
    dvc("add", "data", cwd=root)
    dvc("repro", "prepare", cwd=root)
    assert git(root, "add", *TRACKED) is not None
    assert git(root, "check-ignore", "splits.lock", "plugins.lock") is None
    assert git(root, "check-ignore", ".dvc/config.local", "mlflow.db").split() == [".dvc/config.local", "mlflow.db"]
