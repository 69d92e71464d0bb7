"""From advice to code: a kernel as source text, or as a library's override file."""

from perfmodel.advice import override_file, profiler_command
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem
from perfmodel.kernels import cpp

Pick = tuple[Problem, Kernel]
# For each form of output, the backends whose kernels it can express.
FORMS = {
    "cutlass": ("cutlass",),
    "cublaslt": ("cublaslt",),
    "profiler": ("cutlass",),
    "triton": ("triton",),
    "override": ("hipblaslt", "rocblas"),
}


def backends_for(form: str) -> tuple[str, ...]:
    if form not in FORMS:
        raise unknown("form to emit", form, FORMS)
    return FORMS[form]


def can_write(form: str, kernel: Kernel) -> bool:
    """False for a kernel that no build of the profiler has."""
    return form != "profiler" or profiler_command.can_build(kernel)


def suits(form: str, kernel: Kernel) -> bool:
    """A `triton.Config` cannot say that it is for a persistent kernel, so others go first."""
    return can_write(form, kernel) and not (form == "triton" and kernel.schedule)


def emit(form: str, picks: list[Pick], gpu: Gpu, library_version: str | None = None) -> str:
    """Names from imported files are checked, so that none of them becomes code."""
    picks = list(dict(picks).items())
    for _, kernel in picks:
        if kernel.backend not in backends_for(form) or not can_write(form, kernel):
            raise PerfmodelError(f"{kernel} cannot be written as {form}")
    if form == "override":
        return override_file.text(picks, library_version)
    if form == "cutlass":
        return cpp.cutlass_source(picks, gpu)
    if form == "cublaslt":
        return cpp.cublaslt_source(picks)
    write = {"profiler": profiler_command.command, "triton": _triton_config}[form]
    return "".join(write(problem, kernel) for problem, kernel in picks)


def caveats(form: str, picks: list[Pick], library_version: str | None = None) -> list[str]:
    """What the target would ignore or misread in `emit`'s text, and what to do about it."""
    picks = list(dict(picks).items())
    if form == "override":
        return override_file.caveats(picks, library_version)
    if form == "profiler":
        return profiler_command.caveats(picks)
    if form == "triton" and any(kernel.schedule for _, kernel in picks):
        return ["A pick is a persistent kernel with TMA. Its Config holds only for such a kernel."]
    return []


def _triton_config(p: Problem, k: Kernel) -> str:
    blocks = f'"BLOCK_M": {k.tile_m}, "BLOCK_N": {k.tile_n}, "BLOCK_K": {k.tile_k}'
    blocks += f', "SPLIT_K": {k.split_k}' if k.split_k else ""
    blocks += f', "GROUP_M": {k.group_m}' if k.group_m else ""
    return f"triton.Config({{{blocks}}}, num_warps={k.warps}, num_stages={k.stages})  # {p}\n"
