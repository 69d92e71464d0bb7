"""Launches a library built from kernels/cutlass_sm90.cu."""

import ctypes
import json
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache

import torch

from collectors.launcher import Launcher
from collectors.operands import Operands
from collectors.protocol import Failed
from perfmodel.sweep.job import Job

_WORKSPACE_BYTES = 64 << 20  # Stream-K keeps fp32 partial sums for at most two waves of tiles.


@cache
def _load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.describe.restype = library.launch.restype = c_char_p
    library.launch.argtypes = [*[c_void_p] * 3, *[c_int] * 4, c_void_p, c_size_t, c_int, c_void_p]
    return library


@cache
def _workspace() -> torch.Tensor:
    return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def launcher(job: Job, library: str) -> Launcher:
    kernel, p = _load(library), job.problem
    compiled = json.loads(kernel.describe())
    for name in ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n"):
        if compiled[name] != getattr(job.kernel, name):
            raise Failed("build_failed", f"the cached library has {name} {compiled[name]}")
    sm_count = torch.cuda.get_device_properties(None).multi_processor_count
    stream = torch.cuda.current_stream().cuda_stream
    rest = (p.m, p.n, p.k, p.batch, _workspace().data_ptr(), _WORKSPACE_BYTES, sm_count, stream)

    def launch(x: Operands) -> None:
        if reason := kernel.launch(x.a.data_ptr(), x.b.data_ptr(), x.d.data_ptr(), *rest):
            raise Failed("illegal", f"CUTLASS: {reason.decode()}")

    return Launcher(launch, compiled)
