"""Every use of DeepSpeed's private attributes, each with the reason that no public one will do.

tests/training/test_deepspeed_internals.py checks them against the installed DeepSpeed.
"""

from pathlib import Path
from typing import Any

from torch import Tensor


def checkpoint_files(engine: Any, folder: Path, tag: str) -> list[Path]:
    """The files of a checkpoint that this rank writes. Listing the folder would not show that one is missing."""
    files = []
    if engine.save_non_zero_checkpoint:
        files.append(Path(engine._get_ckpt_name(str(folder), tag)))
    if engine.save_zero_checkpoint:
        files.append(Path(engine._get_zero_ckpt_name(str(folder), tag)))
    return files


def consolidated_state_dict(engine: Any) -> dict[str, Tensor]:
    """Gathers ZeRO-3's shards on rank 0. The public `save_16bit_model` would write a second copy of them to disk."""
    weights: dict[str, Tensor] = engine._zero3_consolidated_16bit_state_dict()
    return weights


def skip_compiling_extensions() -> None:
    """On a CPU DeepSpeed compiles a shared-memory extension, which takes most of a minute. No setting stops it."""
    import deepspeed  # It takes seconds to import, and a frozen backbone has no use for it.

    deepspeed.ops.__compatible_ops__ = {}
