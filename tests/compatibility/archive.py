"""A whole workspace as one small file, with no weights and no path or port of the machine that wrote it.

The archive has every file as the release wrote it, with three exceptions:

- A file of weights is left out. `weights.json` says where it was, and how `formula_weights` builds it again.
- `mlflow.db` is an SQL dump, so that the paths in it can be replaced.
- The workspace's folder and the policy's URL are placeholders.

It keeps each version's copy of the release's source, since that is the code which MLflow runs to load the version.
"""

import hashlib
import io
import json
import sqlite3
import tarfile
from contextlib import closing

from compatibility.weights import formula_weights

ROOT, POLICY_URL = b"/WORKSPACE_ROOT", b"http://POLICY_URL"
WEIGHTS, DUMP = "weights.json", "mlflow.sql"
LEFT_OUT = (".prmflow/prefect/", ".dvc/tmp/", ".git/hooks/", "mlflow.db")
"""Prefect's own database is large, and a workspace does without it."""


def pack(root, archive, recipes, policy_url, private_paths):
    """`recipes` are the arguments of `formula_weights` for every file of weights. `private_paths` get neutral names."""
    recipe_of = {_sha256(formula_weights(**recipe)): recipe for recipe in recipes}
    files, weights = {}, {}
    for file in sorted(filter(lambda path: path.is_file(), root.rglob("*"))):
        name, content = file.relative_to(root).as_posix(), file.read_bytes()
        if (digest := _sha256(content)) in recipe_of:
            weights.setdefault(digest, {"recipe": recipe_of[digest], "files": []})["files"].append(name)
        elif not name.startswith(LEFT_OUT) and "__pycache__" not in file.parts:
            assert b'"data_offsets"' not in content, f"{name} holds weights that no recipe gives"
            files[name] = content
    with closing(sqlite3.connect(root / "mlflow.db")) as database:
        files[DUMP] = "\n".join(database.iterdump()).encode()
    files[WEIGHTS] = json.dumps(weights, indent=2).encode()

    replacements = {str(root): ROOT, policy_url: POLICY_URL} | {str(path): b"/elsewhere" for path in private_paths}
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for name, content in files.items():
            for private, neutral in replacements.items():
                content = content.replace(private.encode(), neutral)
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def unpack(archive, root, policy_url):
    with tarfile.open(archive) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
    for name, content in files.items():
        files[name] = content.replace(ROOT, str(root).encode()).replace(POLICY_URL, policy_url.encode())
    for digest, weights in json.loads(files.pop(WEIGHTS)).items():
        content = formula_weights(**weights["recipe"])
        assert _sha256(content) == digest, "The formula, or the layout that safetensors writes, has changed."
        files |= dict.fromkeys(weights["files"], content)

    dump = files.pop(DUMP).decode()
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        if name.startswith(".dvc/cache/files/"):
            (root / name).chmod(0o444)  # As DVC leaves them.
    with closing(sqlite3.connect(root / "mlflow.db")) as database:
        database.executescript(dump)
    return root


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
