"""What every backend answers: which kernels exist, which are legal, and how to build them."""

from dataclasses import dataclass

from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel


@dataclass(frozen=True)
class Recipe:
    """How nvcc builds a kernel. Macros are integers, so no user text reaches the compiler."""

    source: str  # A file in collectors/kernels.
    arch: str
    macros: tuple[tuple[str, int], ...] = ()
    needs_cutlass: bool = False


class Backend:
    name: str
    vendor: str

    def pool(self) -> list[Kernel]:
        """The kernels that a sweep measures unless its plan lists others."""
        return [Kernel(self.name)]

    def complete(self, kernel: Kernel, dtype: str) -> Kernel:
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

    def family(self, kernel: Kernel) -> str:
        """The name of the physics that describes the kernel."""
        return "tile" if kernel.tile_m else "library"

    def recipe(self, kernel: Kernel, dtype: str, layout: str, gpu: Gpu) -> Recipe | None:
        """None if there is nothing to build. Raises PerfmodelError if we cannot collect it."""
        return None


def allow_only(kernel: Kernel, *columns: str) -> None:
    """Refuses a setting that the backend would otherwise ignore. 1 is always the default."""
    for name in KERNEL_COLUMNS:
        if name != "backend" and name not in columns and getattr(kernel, name) not in (0, 1, ""):
            raise PerfmodelError(f"{kernel.backend} has no {name} setting")
