"""Spoils what a getter has answered, as a failing driver does while it reports success."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import pynvml

from gpuhooks.hardware.simulator.faults import Fault

_NOT_UTF_8 = b"\xf8\x95\xa0"


def tell(fault: Fault, function: str, args: Sequence[Any]) -> None:
    """Handles and the lengths of lists are spared: no caller could survive those."""
    if (
        not ("Get" in function or "Wait" in function)
        or "Handle" in function
        or "Sample" in function
    ):
        return
    arrays = [arg for arg in args if isinstance(arg, ctypes.Array)]
    outputs = [arg._obj for arg in args if hasattr(arg, "_obj")]
    is_list = function.startswith("nvmlDeviceGetSupported") or "Process" in function
    for output in arrays if is_list else arrays + outputs:
        _spoil(fault, output)


def _spoil(fault: Fault, output: Any) -> None:
    is_wild = fault.effect == "wild"
    if isinstance(output, pynvml.c_nvmlGpmMetricsGet_t):
        for metric in output.metrics[: output.numMetrics]:
            metric.value = fault.value if is_wild else math.nan
    elif isinstance(output, pynvml.c_nvmlFieldValue_t):
        if is_wild:
            output.value.ullVal = fault.value
    elif isinstance(output, ctypes.Structure):
        for name, kind, *_ in output._fields_:
            if fault.member not in (None, name):
                continue
            if is_wild and kind in (ctypes.c_uint, ctypes.c_ulonglong):
                setattr(output, name, fault.value)
            elif not is_wild and hasattr(kind, "raw"):  # which only an array of characters has
                setattr(output, name, _NOT_UTF_8)
    elif not isinstance(output, ctypes.Array):
        if is_wild:
            output.value = fault.value
    elif output._type_ is ctypes.c_char:
        output.value = f"../\x1b[2J{fault.value}\n".encode() if is_wild else _NOT_UTF_8
    else:
        for at, item in enumerate(output):
            if not isinstance(item, int):
                _spoil(fault, item)
            elif is_wild:
                output[at] = fault.value
