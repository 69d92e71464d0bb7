"""Triton matmul kernels: our own, or anybody's whose rows were imported."""

from dataclasses import replace
from itertools import product

from perfmodel.backends.base import Backend, allow_only, check_shared_memory, stage_bytes
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import DEFAULT_GROUP_M, Kernel

_COLUMNS = ("tile_m", "tile_n", "tile_k", "stages", "warps", "group_m")
_POOL_SMEM_BYTES = 227 * 1024
_TILES = [(m, n) for m in (16, 32, 64, 128, 256) for n in (32, 64, 128, 256) if m + n < 512]
# The group size matters where the operands outgrow L2, which is the work of large tiles.
_GROUPED = [(128, 256, 64, 3, 8), (128, 128, 64, 3, 4), (64, 128, 64, 4, 4), (64, 64, 64, 4, 4)]


def shared_memory_bytes(kernel: Kernel, dtype: str, gpu: Gpu) -> int:
    """What Triton 3.6 allots to a pipelined matmul loop."""
    # Hopper's wgmma reads its operands in place. Other kernels keep one stage in registers.
    wgmma = gpu.arch == "sm_90" and kernel.tile_m >= 64 and kernel.warps >= 4
    in_place = wgmma and dtype in ("bf16", "fp16")
    return max(kernel.stages - (not in_place), 1) * stage_bytes(kernel, dtype)


class Triton(Backend):
    name = "triton"
    vendor = None

    def pool(self) -> list[Kernel]:
        """The grid that people's autotune lists are drawn from, and other groups for a few."""
        settings = [
            (m, n, k, stages, warps, DEFAULT_GROUP_M)
            for (m, n), k, stages in product(_TILES, (32, 64, 128), (2, 3, 4, 5))
            for warps in ((2, 4, 8) if m * n <= 2048 else (4, 8))
            if (stages - (m < 64)) * (m + n) * k * 2 <= _POOL_SMEM_BYTES
        ]
        settings += [(*chosen, group) for chosen in _GROUPED for group in (1, 4, 16, 32)]
        return [
            Kernel(self.name, m, n, k, stages=stages, warps=warps, group_m=group)
            for m, n, k, stages, warps, group in settings
        ]

    def complete(self, kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
        allow_only(kernel, *_COLUMNS, "split_k", "solution")
        # triton.Config's own defaults.
        stages, warps = kernel.stages or 3, kernel.warps or 4
        return replace(
            kernel, stages=stages, warps=warps, split_k=kernel.split_k * (kernel.split_k > 1)
        )

    def identity(self, kernel: Kernel) -> Kernel:
        return replace(kernel, group_m=kernel.group_m or DEFAULT_GROUP_M)

    def check(self, kernel: Kernel, dtype: str, gpu: Gpu) -> None:
        for name in ("tile_m", "tile_n", "tile_k", "warps"):
            if getattr(kernel, name).bit_count() != 1:
                raise PerfmodelError(f"{name} must be a power of two")
        # Some targets keep one stage in registers, so this refuses only what fits on none.
        check_shared_memory(kernel, dtype, gpu, max(kernel.stages - 1, 1))

    def recipe(self, kernel: Kernel, dtype: str, layout: str, gpu: Gpu) -> None:
        if gpu.vendor != "nvidia" or dtype not in ("bf16", "fp16"):
            raise PerfmodelError("the Triton collector runs bf16 and fp16, on NVIDIA GPUs")
        allow_only(kernel, *_COLUMNS)
        if min(kernel.tile_m, kernel.tile_n, kernel.tile_k) < 16:
            raise PerfmodelError("the collector's blocks are 16 or larger")
