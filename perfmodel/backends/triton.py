"""Triton matmul kernels: our own, or anybody's whose rows were imported."""

from dataclasses import replace

from perfmodel.backends.base import Backend, allow_only, check_shared_memory, stage_bytes
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel

_TILES = [(16, 64), (16, 128), (32, 64), (32, 128), (64, 32), (64, 64), (64, 128), (64, 256)]
_TILES += [(128, 32), (128, 64), (128, 128), (128, 256), (256, 64), (256, 128)]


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
        return [
            Kernel(self.name, m, n, k, stages=stages, warps=8 if m * n > 128 * 128 else 4)
            for m, n in _TILES
            for k, stages in ((32, 4), (64, 3), (64, 4), (128, 3))
        ]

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
        if gpu.vendor != "nvidia" or dtype not in ("bf16", "fp16"):
            raise PerfmodelError("the Triton collector runs bf16 and fp16, on NVIDIA GPUs")
        allow_only(kernel, "tile_m", "tile_n", "tile_k", "stages", "warps")
        if min(kernel.tile_m, kernel.tile_n, kernel.tile_k) < 16:
            raise PerfmodelError("the collector's blocks are 16 or larger")
