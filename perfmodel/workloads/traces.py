"""PyTorch profiler traces. They reach gigabytes, so events are read one at a time."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from perfmodel.core.errors import PerfmodelError
from perfmodel.io import files
from perfmodel.workloads.calls import Call

# The operators that launch a GEMM themselves, and the position of A among their inputs.
# aten::linear and aten::matmul call one of these, and would count twice.
_OPERATORS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::_int_mm": 0}
_OPERATORS |= {"aten::addmm": 1, "aten::baddbmm": 1, "aten::_addmm_activation": 1}
_OPERATORS |= {"aten::addmm_": 1, "aten::baddbmm_": 1}
_TYPES = {"c10::BFloat16": "bf16", "c10::Half": "fp16", "float": "fp32", "double": "fp64"}
_TYPES |= {"signed char": "int8"}


def read_trace(path: Path, is_list: bool, notes: list[str]) -> Iterator[Call]:
    operators = []
    launches: dict[Any, list[tuple[float, int]]] = defaultdict(list)
    kernels: dict[int, tuple[float, bool]] = {}
    try:
        with files.open_bytes(path, files.MAX_STREAM_BYTES) as source:
            for event in ijson.items(
                source, "item" if is_list else "traceEvents.item", use_float=True
            ):
                kind, name = str(event.get("cat")).lower(), event.get("name")
                details, thread = event.get("args", {}), (event.get("pid"), event.get("tid"))
                if name in _OPERATORS:
                    start = event.get("ts", 0)
                    operators.append(
                        (_call(name, details, notes), thread, start, start + event.get("dur", 0))
                    )
                elif kind in ("cuda_runtime", "cuda_driver") and "Launch" in name:
                    launches[thread].append((event["ts"], details.get("correlation", -1)))
                elif kind == "kernel":
                    kernels[details.get("correlation")] = float(event["dur"]), "tf32" in name
    except PerfmodelError as error:
        raise PerfmodelError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except (ijson.JSONError, LookupError, TypeError, AttributeError, ValueError) as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise PerfmodelError(f"{path}: not a whole PyTorch profiler trace ({cause})") from error

    notes.append("Only GEMM operators count: not attention kernels, nor fused or compiled ones.")
    for times in launches.values():
        times.sort()
    for call, thread, start, end in operators:
        times = launches[thread]
        inside = times[bisect_left(times, (start,)) : bisect_right(times, (end, float("inf")))]
        ran = [kernels[correlation] for _, correlation in inside if correlation in kernels]
        # Whether fp32 ran as tf32 shows only in the kernel's name.
        dtype = "tf32" if call.dtype == "fp32" and any(tf32 for _, tf32 in ran) else call.dtype
        yield call._replace(dtype=dtype, traced_us=sum(time_us for time_us, _ in ran) or None)


def _call(name: str, details: dict[str, Any], notes: list[str]) -> Call:
    if "Input Dims" not in details:
        raise PerfmodelError("the trace has no shapes. Profile with record_shapes=True")
    at = _OPERATORS[name]
    (*batch, m, k), (*_, n) = details["Input Dims"][at : at + 2]
    stated = details["Input type"][at]
    layout = "tt" if batch else "tn"
    if "Input Strides" in details:
        a, b = details["Input Strides"][at : at + 2]
        # A matrix with a side of 1 is both row-major and column-major; F.linear's reading wins.
        layout = ("n" if a[-2] == 1 != a[-1] and m > 1 else "t") + ("n" if b[-2] == 1 else "t")
    elif (note := "The trace has no strides: layouts are taken as tn, batched as tt.") not in notes:
        notes.append(note)
    dtype = "fp8" if "Float8" in stated else _TYPES.get(stated, stated)
    return Call(m, n, k, batch[0] if batch else 1, dtype, layout, name=name)
