"""Triton matmul kernels. There is no collector for them: their rows come from imported tables."""

from dataclasses import replace

from perfmodel.backends.base import Backend, allow_only, check_shared_memory, stage_bytes
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel


def _buffers(kernel: Kernel, dtype: str, gpu: Gpu) -> int:
    """Hopper's wgmma reads its operands in place. Other kernels keep one stage in registers."""
    wgmma = gpu.arch == "sm_90" and kernel.tile_m >= 64 and kernel.warps >= 4
    return max(kernel.stages - (not (wgmma and dtype in ("bf16", "fp16"))), 1)


def shared_memory_bytes(kernel: Kernel, dtype: str, gpu: Gpu) -> int:
    """What Triton 3.6 allots to a pipelined matmul loop."""
    return _buffers(kernel, dtype, gpu) * stage_bytes(kernel, dtype)


class Triton(Backend):
    name = "triton"
    vendor = None

    def complete(self, kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
        allow_only(kernel, "tile_m", "tile_n", "tile_k", "stages", "warps", "split_k", "solution")
        # triton.Config's own defaults.
        stages, warps = kernel.stages or 3, kernel.warps or 4
        return replace(
            kernel, stages=stages, warps=warps, split_k=kernel.split_k * (kernel.split_k > 1)
        )

    def check(self, kernel: Kernel, dtype: str, gpu: Gpu) -> None:
        for name in ("tile_m", "tile_n", "tile_k", "warps"):
            if getattr(kernel, name).bit_count() != 1:
                raise PerfmodelError(f"{name} must be a power of two")
        # Some targets keep one stage in registers, so this refuses only what fits on none.
        check_shared_memory(kernel, dtype, gpu, max(kernel.stages - 1, 1))

    def recipe(self, kernel: Kernel, dtype: str, layout: str, gpu: Gpu) -> None:
        raise PerfmodelError("there is no Triton collector. Time your kernel, and import the table")
