"""What the timed benchmarks share: the device, the clock, the check on results, and the line that they end with."""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from prmflow.core.errors import exit_on_error
from prmflow.core.files import Record
from prmflow.core.processes import clean_up_on_sigterm, quiet_tools
from prmflow.core.progress import note
from prmflow.evaluation.intervals import mean_estimate
from prmflow.hardware.devices import has_bf16, keep_freed_memory

CHECKOUT = Path(__file__).parents[1]

quiet_tools()


@dataclass
class Timing:
    seconds: float = 0.0


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def run(parser: argparse.ArgumentParser, benchmark: Callable[[argparse.Namespace], Record]) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU. Install a CUDA build of it, or leave out --device.")
    keep_freed_memory()  # It holds for a whole process, so the baselines gain from it too.
    clean_up_on_sigterm()
    with exit_on_error(), redirect_stdout(sys.stderr):  # Peers print their logs.
        figures = benchmark(arguments)
    print(json.dumps({"hardware": _hardware(), "precision": "bf16" if has_bf16() else "fp32", **figures}))


def precision() -> torch.dtype:
    return torch.bfloat16 if has_bf16() else torch.float32


def tolerance(dtype: torch.dtype | None = None) -> float:
    """By how much two ways of computing one score may differ."""
    return 0.05 if (dtype or precision()) == torch.bfloat16 else 0.001


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed(title: str) -> Iterator[Timing]:
    note(f"Timing {title}")
    timing, started = Timing(), now()
    yield timing
    timing.seconds = now() - started


def require(holds: bool, failure: str) -> None:
    if not holds:
        raise SystemExit(f"{failure}, so the times mean nothing.")


def require_as_good(ours: Sequence[float], theirs: Sequence[float], what: str) -> None:
    """For sampled results, which differ by chance. Each value is one problem's, from 0 to 1."""
    difference = mean_estimate([own - other for own, other in zip(ours, theirs, strict=True)], lowest=-1.0)
    require(difference.high >= 0, f"prmflow is measurably worse at {what} ({difference})")


def require_peer(module: str) -> None:
    if find_spec(module) is None:
        raise SystemExit(f"The baseline needs {module}. `make benchmark-NAME` installs it.")


def _hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"
