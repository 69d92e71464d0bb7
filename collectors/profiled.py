"""One launch for Nsight Compute to profile. The worker itself runs under `ncu`."""

import torch

from collectors.launcher import Launcher
from collectors.operands import Workload
from perfmodel.sweep.job import Row


def launch_once(launcher: Launcher, workload: Workload, label: str) -> Row:
    """`label` becomes the NVTX range by which ncu's output is matched to this row."""
    operands = workload.poisoned()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(label):
        launcher.launch(operands)
        torch.cuda.synchronize()
    workload.require_correct(workload.error())
    return {"status": "ok", **launcher.columns}
