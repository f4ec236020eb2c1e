"""Where the benchmarks find public data sets when they are given no file."""

import os
from pathlib import Path

BESIDE_THE_CHECKOUT = Path(__file__).parents[2] / "shared/data"


def public_file(name: str) -> Path:
    if not (file := Path(os.environ.get("PRMFLOW_TEST_DATA", BESIDE_THE_CHECKOUT), name)).is_file():
        raise SystemExit(f"{file} is missing. Set PRMFLOW_TEST_DATA to the folder that holds {name}.")
    return file
