"""Running Git, which is optional for a workspace."""

import subprocess
from pathlib import Path


def git(root: Path, *arguments: str) -> str | None:
    """The command's output, or None if it failed or there is no Git."""
    try:
        result = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None
