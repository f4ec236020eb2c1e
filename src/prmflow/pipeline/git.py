"""Running Git, which is optional for a workspace."""

import hashlib
import subprocess
from pathlib import Path


def git(root: Path, *arguments: str) -> str | None:
    """The command's output, or None if it failed or there is no Git."""
    try:
        result = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def blob_hash(path: Path) -> str:
    """The name that Git gives this content, whenever it is committed."""
    with path.open("rb") as file:
        header = f"blob {path.stat().st_size}\0".encode()
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
