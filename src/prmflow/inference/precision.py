"""The precision that a model runs in for inference."""

import platform
from typing import Any, Literal, get_args

import torch
from torch import nn

from prmflow.core.errors import InputError
from prmflow.inference.hardware import device, has_amx, has_bf16
from prmflow.inference.prepacking import prepack
from prmflow.inference.quantization import quantize

Precision = Literal["auto", "bf16", "fp32", "int8"]


def resolved(precision: str, on: torch.device | None = None) -> str:
    """Validates `precision`, and replaces `auto` with the fastest on this machine."""
    if precision not in get_args(Precision):
        raise InputError(f"There is no precision {precision!r}. Choose one of: {', '.join(get_args(Precision))}.")
    on = on or device()
    has_int8 = on.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if precision == "int8" and not has_int8:
        raise InputError("The precision int8 is for x86 processors, with no GPU. Choose auto.")
    if precision != "auto":
        return precision
    # With AMX, bf16 is fast already, and more exact.
    if has_int8 and not has_amx():
        return "int8"
    return "bf16" if has_bf16(on) else "fp32"


def loading_dtype(precision: str) -> Any:
    """For int8 the weights load as stored and are quantised layer by layer, which avoids a full fp32 copy."""
    return {"bf16": torch.bfloat16, "fp32": torch.float32, "int8": "auto"}[precision]


def speed_up(body: nn.Module, precision: str) -> None:
    """Quantises or prepacks the linear layers in place. Afterwards the model can be neither trained nor saved."""
    if precision == "int8":
        quantize(body)
    else:
        prepack(body)
