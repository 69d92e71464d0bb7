"""Each backend's legal configurations."""

from dataclasses import replace

from perfmodel.backends.base import Backend
from perfmodel.backends.cublas import Cublas
from perfmodel.backends.cutlass import Cutlass
from perfmodel.backends.rocm import Rocm
from perfmodel.backends.tiled import Tiled
from perfmodel.backends.triton import Triton
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem, contiguous_sizes

BACKENDS: dict[str, Backend] = {
    b.name: b for b in (Cutlass(), Cublas(), Tiled(), Triton(), Rocm("rocblas"), Rocm("hipblaslt"))
}


def get(name: str) -> Backend:
    backend = BACKENDS.get(str(name).strip().lower())
    if backend is None:
        raise unknown("backend", name, BACKENDS)
    return backend


def resolve(kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
    """The kernel with its backend and defaults filled in, or an error that names it."""
    if not kernel.backend:
        untiled = not (kernel.tile_m or kernel.tile_n or kernel.tile_k or kernel.schedule)
        name = gpu.library if untiled or gpu.vendor != "nvidia" else "cutlass"
        kernel = replace(kernel, backend=name)
    backend = get(kernel.backend)
    try:
        if backend.vendor not in (None, gpu.vendor):
            raise PerfmodelError(f"{backend.name} does not run on this vendor's GPUs")
        gpu.peak_flops(dtype)
        kernel = backend.complete(kernel, dtype, gpu)
        backend.check(kernel, dtype, gpu)
    except PerfmodelError as error:
        raise PerfmodelError(f"{kernel} cannot run {dtype} on {gpu.name}: {error}") from None
    return kernel


def check_problem(kernel: Kernel, problem: Problem, gpu: Gpu) -> None:
    """Raises PerfmodelError, naming the resolved kernel, if it cannot run this problem."""
    multiple = get(kernel.backend).alignment(kernel, problem.dtype)
    for size in contiguous_sizes(problem.layout):
        if getattr(problem, size) % multiple:
            raise PerfmodelError(
                f"{kernel} cannot run {problem}: {size} must be a multiple of {multiple}"
            )
    check_memory(problem, gpu)


def check_memory(problem: Problem, gpu: Gpu) -> None:
    if problem.operand_bytes > gpu.memory_gb * 2**30:
        raise PerfmodelError(
            f"{problem} cannot run on {gpu.name}: its operands take "
            f"{problem.operand_bytes / 2**30:,.0f} GB of the card's {gpu.memory_gb:g} GB of memory"
        )
