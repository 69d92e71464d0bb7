"""Launches a kernel built from kernels/cutlass_sm90.cu or kernels/cutlass_sm80.cu."""

import ctypes
import json
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch

from collectors.launcher import Launcher
from collectors.operands import Operands
from collectors.protocol import Failed
from perfmodel.sweep.build import symbol_suffix
from perfmodel.sweep.job import Job

_WORKSPACE_BYTES = 64 << 20  # Stream-K keeps fp32 partial sums for at most two waves of tiles.


class _Call(ctypes.Structure):
    """kernels/call.h"""

    _fields_ = (
        *((name, c_void_p) for name in ("a", "b", "c", "d", "workspace")),
        *(("workspace_bytes", c_size_t), ("stream", c_void_p)),
        *((name, c_int) for name in ("m", "n", "k", "batch")),
        *(("alpha", c_float), ("beta", c_float)),
        *((name, c_int) for name in ("sm_count", "split_k", "raster", "swizzle", "pdl")),
    )


@cache
def _load(path: str) -> tuple[dict[str, Any], Any]:
    """What the kernel says of itself, and its launch function."""
    library = ctypes.CDLL(path)
    describe, launch = (library[f"{name}_{symbol_suffix(path)}"] for name in ("describe", "launch"))
    describe.restype = launch.restype = c_char_p
    launch.argtypes = [POINTER(_Call)]
    return json.loads(describe()), launch


@cache
def _usual_workspace() -> torch.Tensor:
    return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def launcher(job: Job, library: str) -> Launcher:
    (compiled, run), p, kernel = _load(library), job.problem, job.kernel
    for name in ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n"):
        if compiled[name] != getattr(kernel, name):
            raise Failed("build_failed", f"the cached library has {name} {compiled[name]}")
    workspace, slice_bytes = _usual_workspace(), 4 * p.m * p.n * p.batch * kernel.split_k
    if slice_bytes > len(workspace):
        workspace = workspace.new_empty(slice_bytes)
    call = _Call(
        **{"m": p.m, "n": p.n, "k": p.k, "batch": p.batch, "alpha": job.alpha, "beta": job.beta},
        **{"split_k": kernel.split_k, "swizzle": kernel.swizzle or 1, "pdl": kernel.pdl},
        raster=("", "m", "n").index(kernel.raster),
        sm_count=torch.cuda.get_device_properties(None).multi_processor_count,
        stream=torch.cuda.current_stream().cuda_stream,
        workspace_bytes=len(workspace),
    )

    def launch(x: Operands) -> None:
        call.a, call.b, call.c, call.d = (t.data_ptr() for t in (x.a, x.b, x.c, x.d))
        call.workspace = workspace.data_ptr()
        if reason := run(call):
            raise Failed("illegal", f"CUTLASS: {reason.decode()}")

    return Launcher(launch, compiled)
