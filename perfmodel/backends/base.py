"""What every backend answers: which kernels exist, which are legal, and how to build them."""

from dataclasses import dataclass

from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import KERNEL_COLUMNS, KERNEL_FLAG_COLUMNS, Kernel
from perfmodel.core.problem import DTYPE_BYTES


@dataclass(frozen=True)
class Recipe:
    """How nvcc builds a kernel. Macros are integers, so no user text reaches the compiler."""

    source: str  # A file in collectors/kernels.
    arch: str
    macros: tuple[tuple[str, int], ...] = ()
    needs_cutlass: bool = False


class Backend:
    name: str
    vendor: str | None  # None if it runs on any.
    default_dtype = "bf16"

    def pool(self) -> list[Kernel]:
        """The kernels that a sweep measures unless its plan lists others."""
        return [Kernel(self.name)]

    def complete(self, kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
        """The kernel with its defaults filled in."""
        return kernel

    def identity(self, kernel: Kernel) -> Kernel:
        """The kernel without what the compiler decides, to recognise a job that is done."""
        return kernel

    def check(self, kernel: Kernel, dtype: str, gpu: Gpu) -> None:
        """Raises PerfmodelError with the reason if a completed kernel cannot run on this GPU."""

    def alignment(self, kernel: Kernel, dtype: str) -> int:
        """The multiple, in elements, that every operand's contiguous size must be."""
        return 1

    def minds_alignment(self, kernel: Kernel, dtype: str) -> bool:
        """Whether measurements on 16-byte aligned rows say nothing about other sizes.

        A named solution may not run on them at all, and a library may switch to far slower kernels.
        """
        return bool(kernel.solution)

    def family(self, kernel: Kernel) -> str:
        """The name of the physics that describes the kernel."""
        return "tile" if kernel.tile_m else "library"

    def recipe(self, kernel: Kernel, dtype: str, layout: str, gpu: Gpu) -> Recipe | None:
        """None if there is nothing to build. Raises PerfmodelError if we cannot collect it."""
        return None


def allow_only(kernel: Kernel, *columns: str) -> None:
    """Refuses a setting that the backend would otherwise ignore. A count of 1 is the default."""
    for name in KERNEL_COLUMNS:
        defaults = (0,) if name in KERNEL_FLAG_COLUMNS else (0, 1, "")
        if name != "backend" and name not in columns and getattr(kernel, name) not in defaults:
            raise PerfmodelError(f"{kernel.backend} has no {name} setting")


def stage_bytes(kernel: Kernel, dtype: str) -> int:
    """Shared memory for one pipeline stage: a slice of A and one of B."""
    return (kernel.tile_m + kernel.tile_n) * kernel.tile_k * DTYPE_BYTES[dtype][0]


def check_shared_memory(kernel: Kernel, dtype: str, gpu: Gpu, stages: int) -> None:
    needed_kb = stages * stage_bytes(kernel, dtype) / 1024
    if needed_kb > gpu.smem_per_block_kb:
        raise PerfmodelError(
            f"{stages} stages need {needed_kb:,.0f} kB of shared memory, "
            f"and a block has {gpu.smem_per_block_kb:.0f} kB"
        )
