"""The preset that suits a user's kind of data and this machine."""

import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from prmflow.config.document import Document
from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.data.columns import find_columns
from prmflow.data.formats import DEFAULTS, FIRST_ROWS, PROBLEMS, detect
from prmflow.data.rows import Row
from prmflow.data.sources import read_file
from prmflow.domains.code.reading import find_task_columns
from prmflow.inference.gpus import GB, Gpus, host_memory, present_gpus

BACKBONES = {
    "HuggingFaceTB/SmolLM3-3B": 12 * GB,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 10 * GB,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0,
}
"""The backbones to freeze, from the largest, each with the memory to ask for. Runs with the first have taken 9 GiB."""
LATEX = re.compile(r"\\[a-zA-Z]+|\^")


def choose_preset(files: Sequence[Path], reading: Prepare = DEFAULTS) -> str:
    heads = [_head(file, reading) for file in files]
    kinds = {kind for kind, _ in heads}
    if not kinds:
        return "demo"
    if "code" in kinds:
        return "code"
    if "problems" not in kinds:
        return "logs" if "logs" in kinds else "verifier"
    rows = [row for kind, rows in heads if kind == "problems" for row in rows]
    return _for_problems(_usable_gpus(), is_hard=2 * sum(map(_has_latex, rows)) > len(rows))


def suit_to_machine(document: Document) -> None:
    """Does without what the preset counts on and this machine lacks."""
    train, runtime = document["train"], document.get("runtime", {})
    if train.get("backbone") in BACKBONES.keys() - (fitting := backbones_that_fit()):
        train["backbone"] = fitting[0]
    if runtime.get("engine") == "vllm" and not (
        shutil.which("vllm") or Path(sys.executable).with_name("vllm").exists()
    ):
        note("vLLM is not installed, so the slower embedded engine will sample. See docs/guides/gpus.md.")
        runtime["engine"] = "embedded"


def backbones_that_fit() -> list[str]:
    memory = _memory_for_a_backbone()
    return [name for name, needed in BACKBONES.items() if needed <= memory]


def _for_problems(gpus: Gpus, is_hard: bool) -> str:
    """Labels need a policy that is often wrong, so the larger one is only for hard problems."""
    if is_hard and gpus.count >= 4 and gpus.memory >= 75 * GB:
        return "math"
    can_offload = gpus.memory >= 22 * GB and (gpus.host_memory or 0) >= 48 * GB
    return "gsm8k" if gpus.memory >= 40 * GB or can_offload else "cpu"


def _head(file: Path, reading: Prepare) -> tuple[str, list[Row]]:
    """The kind of the file, and its first rows."""
    with suppress(InputError):  # Reading the file for the workspace reports that.
        rows = list(islice(read_file(file, reading), FIRST_ROWS))
        if (kind := detect(rows, reading)[0]) is not PROBLEMS:
            return kind.holds, rows
        return "code" if rows and _is_code_task(rows[0]) else "problems", rows
    return "problems", []


def _is_code_task(row: Row) -> bool:
    with suppress(InputError):
        find_columns(row, DEFAULTS)
        return False
    with suppress(InputError):
        return bool(find_task_columns(row, DEFAULTS))
    return False


def _has_latex(row: Row) -> bool:
    """A box alone does not count, since word problems have one too."""
    return any(found != "\\boxed" for found in LATEX.findall(str(row.fields).replace("\\n", " ")))


def _usable_gpus() -> Gpus:
    try:
        return present_gpus()
    except InputError as error:
        note(f"warning: {error}")
        return Gpus()


def _memory_for_a_backbone() -> int:
    with suppress(InputError):
        if (gpus := present_gpus()).count:
            return min(gpus.memory, host_memory())
    return host_memory()
