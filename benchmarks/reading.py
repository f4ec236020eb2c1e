"""The prepare stage's time and memory at multiples of GSM8K's size. `ratio` is 1 where time grows linearly.

Each copy of a problem gets other numbers, and some of its longer words are swapped for others of GSM8K's. So the
copies are distinct problems, and a few of them are near-duplicates.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from public import public_file

from prmflow.config.document import read_document, write_document
from prmflow.core.files import Record, read_json
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace

SWAPPED_SHARE = 0.5


def write_copies(rows: list[Record], times: int, file: Path) -> None:
    rng, words = random.Random(0), sorted({word for row in rows for word in re.findall(r"[a-z]{4,}", row["question"])})

    def changed(match: re.Match[str]) -> str:
        if match[0].isdigit():
            return str(rng.randrange(1000))
        return rng.choice(words) if rng.random() < SWAPPED_SHARE else match[0]

    with file.open("w", encoding="utf-8") as out:
        for row in rows * times:
            out.write(json.dumps(row | {"question": re.sub(r"\d+|[a-z]{4,}", changed, row["question"])}) + "\n")


def measure(rows: list[Record], times: int) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        create_workspace(Path(folder), "demo", [])
        workspace = Workspace(Path(folder))
        document = read_document(workspace.params_file)
        document["prepare"]["limit"] = {}
        write_document(workspace.params_file, document)
        write_copies(rows, times, workspace.root / "data/problems.jsonl")
        started = time.perf_counter()
        stage = subprocess.Popen([sys.executable, "-m", "prmflow.stages.prepare"], cwd=folder)
        _, status, usage = os.wait4(stage.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise SystemExit("The stage failed.")
        counts = read_json(workspace.metrics("prepare"))
    if sum(counts["problems"].values()) + sum(counts["left_out"].values()) != times * len(rows):
        raise SystemExit(f"Rows were lost: {counts}")
    figures = {"rows": times * len(rows), "near_duplicates": counts["left_out"]["near_duplicates"]}
    return figures | {"seconds": seconds, "peak_mib": usage.ru_maxrss / 1024}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--times", type=int, nargs=2, default=[10, 100])
    arguments = parser.parse_args()
    files = arguments.files or [public_file(f"gsm8k/{split}.jsonl") for split in ("train", "test")]
    rows = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    small, large = (measure(rows, times) for times in arguments.times)
    ratio = (large["seconds"] / large["rows"]) / (small["seconds"] / small["rows"])
    print(json.dumps({"small": small, "large": large, "ratio": ratio}))
