"""CUTLASS. We build Hopper's warp-specialised kernels and Ampere's multistage ones."""

import math
from dataclasses import replace

from perfmodel.backends.base import Backend, Recipe, allow_only, check_shared_memory, stage_bytes
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import DTYPE_BYTES

HOPPER_SCHEDULES = ("pingpong", "cooperative", "stream_k")
SCHEDULES = (*HOPPER_SCHEDULES, "multistage", "warp_specialized")

_TILES = {
    "pingpong": [
        (64, 16, 128),
        (64, 32, 128),
        (64, 64, 64),
        (64, 64, 128),
        (64, 128, 64),
        (64, 128, 128),
        (64, 256, 64),
        (128, 128, 64),
    ],
    "cooperative": [
        (128, 32, 128),
        (128, 64, 128),
        (128, 128, 64),
        (128, 192, 64),
        (128, 256, 64),
        (256, 128, 64),
    ],
    "stream_k": [(128, 64, 128), (128, 128, 64)],
}
_TILE_COLUMNS = ("tile_m", "tile_n", "tile_k")
_HOPPER_COLUMNS = (
    *(*_TILE_COLUMNS, "cluster_m", "cluster_n", "schedule", "stages"),
    *("split_k", "swap_ab", "pdl", "raster", "swizzle"),
)
_CLUSTERS = [(1, 1), (2, 1), (1, 2), (1, 4)]
_HOPPER_SMEM_BYTES = 227 * 1024
_MAX_CLUSTER = 8
# fp32 accumulators that one warp group can hold: 128 threads, 232 registers each, some reserved.
_MAX_ACCUMULATORS = 128 * 208


def automatic_stages(kernel: Kernel, dtype: str) -> int:
    """The stages that fit beside the epilogue's buffers, as CUTLASS's builder counts them."""
    rows = 64 if kernel.schedule == "pingpong" else 128
    stored = 4 if kernel.split_k else DTYPE_BYTES[dtype][1]
    piece = rows * math.gcd(kernel.tile_n, 32)
    epilogue = min(2 * piece, kernel.tile_m * kernel.tile_n) * stored + 1024
    return (_HOPPER_SMEM_BYTES - epilogue) // (stage_bytes(kernel, dtype) + 16)


class Cutlass(Backend):
    name = "cutlass"
    vendor = "nvidia"

    def pool(self) -> list[Kernel]:
        return [
            Kernel(self.name, *tile, *cluster, schedule)
            for schedule, tiles in _TILES.items()
            for tile in tiles
            for cluster in _CLUSTERS
        ]

    def complete(self, kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
        if not (kernel.tile_m and kernel.tile_n):
            raise PerfmodelError("a CUTLASS kernel needs tile_m and tile_n")
        schedule = kernel.schedule or "multistage"
        if not kernel.schedule and gpu.arch == "sm_90" and dtype not in ("fp32", "fp64"):
            schedule = "cooperative" if kernel.tile_m % 128 == 0 else "pingpong"
        if schedule not in SCHEDULES:
            raise unknown("schedule", schedule, SCHEDULES)
        kernel = replace(
            kernel,
            schedule=schedule,
            tile_k=kernel.tile_k or 128 // DTYPE_BYTES[dtype][0],
            cluster_m=kernel.cluster_m or 1,
            cluster_n=kernel.cluster_n or 1,
            split_k=kernel.split_k if kernel.split_k > 1 else 0,
            swizzle=kernel.swizzle if kernel.swizzle > 1 else 0,
        )
        if schedule in HOPPER_SCHEDULES and not kernel.stages:
            kernel = replace(kernel, stages=automatic_stages(kernel, dtype))
        return kernel

    def identity(self, kernel: Kernel) -> Kernel:
        return replace(kernel, stages=0) if kernel.schedule in HOPPER_SCHEDULES else kernel

    def check(self, kernel: Kernel, dtype: str, gpu: Gpu) -> None:
        if kernel.schedule in HOPPER_SCHEDULES:
            _check_hopper(kernel, dtype, gpu)
        elif kernel.swap_ab or kernel.pdl:
            raise PerfmodelError(f"swap_ab and pdl are for {', '.join(HOPPER_SCHEDULES)} kernels")
        check_shared_memory(kernel, dtype, gpu, kernel.stages or 2)

    def alignment(self, kernel: Kernel, dtype: str) -> int:
        # TMA moves rows that start on 16-byte boundaries.
        return 16 // DTYPE_BYTES[dtype][0] if kernel.schedule in HOPPER_SCHEDULES else 1

    def minds_alignment(self, kernel: Kernel, dtype: str) -> bool:
        return bool(kernel.solution) or (kernel.schedule == "multistage" and dtype != "fp32")

    def family(self, kernel: Kernel) -> str:
        return "hopper" if kernel.schedule in HOPPER_SCHEDULES else "tile"

    def recipe(self, kernel: Kernel, dtype: str, layout: str, gpu: Gpu) -> Recipe:
        macros: dict[str, int] = {
            "FP16": dtype == "fp16",
            "A_ROW_MAJOR": layout[0] == "t",
            "B_ROW_MAJOR": layout[1] == "t",
            "TILE_M": kernel.tile_m,
            "TILE_N": kernel.tile_n,
            "TILE_K": kernel.tile_k,
        }
        if kernel.schedule == "multistage":
            source, arch = "cutlass_sm80.cu", gpu.arch.removeprefix("sm_")
            macros |= _multistage_macros(kernel, dtype, gpu)
        else:
            stream_k = kernel.schedule == "stream_k"
            source, arch = "cutlass_sm90_stream_k.cu" if stream_k else "cutlass_sm90.cu", "90a"
            macros |= _hopper_macros(kernel, dtype, layout)
        numbers = tuple((f"PM_{name}", int(value)) for name, value in macros.items())
        return Recipe(source, arch, numbers, needs_cutlass=True)


def _hopper_macros(kernel: Kernel, dtype: str, layout: str) -> dict[str, int]:
    if kernel.schedule not in HOPPER_SCHEDULES or dtype not in ("bf16", "fp16", "fp8"):
        raise PerfmodelError(
            f"the collector builds {', '.join(HOPPER_SCHEDULES)} kernels in bf16, fp16 and fp8"
        )
    if dtype == "fp8" and layout != "tn":
        raise PerfmodelError("Hopper multiplies fp8 only in layout tn")
    if dtype == "fp8" and 128 % kernel.tile_k:
        # It moves the matrix unit's short sums into fp32 after every 128 elements.
        raise PerfmodelError("an fp8 kernel's tile_k must divide 128")
    allow_only(kernel, *_HOPPER_COLUMNS)
    if kernel.stages != automatic_stages(kernel, dtype):
        raise PerfmodelError("the collector lets CUTLASS choose the stages: leave them empty")
    return {
        "FP8": dtype == "fp8",
        "PINGPONG": kernel.schedule == "pingpong",
        "STREAM_K": kernel.schedule == "stream_k",
        "SPLIT_K": kernel.split_k > 1,
        "SWAP_AB": kernel.swap_ab,
        "CLUSTER_M": kernel.cluster_m,
        "CLUSTER_N": kernel.cluster_n,
    }


def _multistage_macros(kernel: Kernel, dtype: str, gpu: Gpu) -> dict[str, int]:
    if dtype not in ("bf16", "fp16", "fp32") or int(gpu.arch.removeprefix("sm_")) < 80:
        raise PerfmodelError(
            "the collector builds multistage kernels in bf16, fp16 and fp32, for Ampere and later"
        )
    allow_only(kernel, *_TILE_COLUMNS, "schedule", "stages", "warps")
    if kernel.stages < 3 or kernel.warps not in (2, 4, 8):
        raise PerfmodelError("a multistage kernel needs 3 or more stages, and 2, 4 or 8 warps")
    down, across = warp_grid(kernel)
    return {"FP32": dtype == "fp32", "STAGES": kernel.stages, "WARPS_M": down, "WARPS_N": across}


def warp_grid(kernel: Kernel) -> tuple[int, int]:
    """A multistage kernel's warps along m and n. The longer side of the tile gets more."""
    fewer = 1 if kernel.warps <= 2 else 2
    down = kernel.warps // fewer if kernel.tile_m > kernel.tile_n else fewer
    return down, kernel.warps // down


def _check_hopper(kernel: Kernel, dtype: str, gpu: Gpu) -> None:
    if gpu.arch != "sm_90":
        raise PerfmodelError(f"{kernel.schedule} kernels need a Hopper GPU")
    # One wgmma covers 64 rows. Pingpong gives a tile to one warp group, the others to two.
    groups = 1 if kernel.schedule == "pingpong" else 2
    if kernel.tile_m % (64 * groups) or kernel.tile_m > 256:
        raise PerfmodelError(f"tile_m must be a multiple of {64 * groups}, up to 256")
    if kernel.tile_n % 8 or kernel.tile_n > 256:
        raise PerfmodelError("tile_n must be a multiple of 8, up to 256")
    if kernel.tile_k % (depth := 32 // DTYPE_BYTES[dtype][0]):
        raise PerfmodelError(f"tile_k must be a multiple of {depth}")
    if kernel.tile_m * kernel.tile_n > groups * _MAX_ACCUMULATORS:
        raise PerfmodelError("the tile's accumulators do not fit in registers")
    size = kernel.cluster_m * kernel.cluster_n
    if size > _MAX_CLUSTER or size & (size - 1):
        raise PerfmodelError(f"a cluster must have 1, 2, 4 or {_MAX_CLUSTER} blocks")
    if kernel.split_k and kernel.schedule == "stream_k":
        raise PerfmodelError("the stream_k schedule splits k by itself: leave split_k empty")
    if kernel.pdl and kernel.schedule == "stream_k":
        raise PerfmodelError("CUTLASS 4.2 cannot build a stream_k kernel with pdl")
    if kernel.swizzle not in (0, 2, 4, 8):
        raise PerfmodelError("swizzle must be 1, 2, 4 or 8")
    if kernel.stages == 1:
        raise PerfmodelError("the pipeline needs room for at least 2 stages")
