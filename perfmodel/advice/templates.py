"""Whether a Triton template, with an epilogue fused into it, beats the vendor's default."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perfmodel.advice.goals import doubt_of
from perfmodel.advice.triton_times import triton_times
from perfmodel.backends.triton import INDUCTOR
from perfmodel.core.context import PROGRAM
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem
from perfmodel.physics.triton_loop import VECTOR_ELEMENTS
from perfmodel.predictor import prediction, routing
from perfmodel.predictor.fitted import Fitted
from perfmodel.predictor.part import ESTIMATE
from perfmodel.predictor.routing import Route
from perfmodel.predictor.scope import Scope

# These were set on 89 compiled layers on an H100, none of them the benchmark's.
_LAUNCH_US = 1.1  # What a further kernel adds to a graph.
_L2_BYTES_PER_CLOCK = 32  # For each SM, reads and writes together.
_LANES = 64  # Counted instructions that an SM's threads retire in a clock.
_LEAST_FUSED_US = 0.2  # Nothing hides an epilogue's first instructions and loads.
_FURTHER_DOUBT = 0.03  # No row has an epilogue, and the narrowest predicted wins were losses.


@dataclass(frozen=True)
class Epilogue:
    """Elementwise work on D that would otherwise be a kernel of its own."""

    instructions: float  # For each element.
    replaces_d: bool  # Whether D itself then needs no storing.


class Verdict(NamedTuple):
    kernels: list[Kernel]  # The templates that win, best first. With none, the default stays.
    template_us: float  # The best one's time, with the epilogue's arithmetic.
    default_us: float  # With the epilogue's own kernel.
    context: str


def judge(fitted: Fitted, problem: Problem, epilogue: Epilogue | None) -> Verdict | None:
    """None where the model cannot tell. Both sides are timed in one context."""
    contiguous = [getattr(problem, size) for size in problem.operation.contiguous_sizes]
    # A template knows its sizes, so on other rows it loads unlike the kernel that was measured.
    if any(size % VECTOR_ELEMENTS for size in contiguous):
        return None
    rivals = _rivals(fitted, problem)
    if rivals is None:
        return None
    triton, default = rivals
    context = triton.coverage.context
    templates = [kernel for kernel in triton.coverage.kernels if kernel.solution == INDUCTOR]
    kernels = [k for k in templates or triton.coverage.offered if _suits(k, problem)]
    times = triton_times(fitted, problem.operation, context)
    (row,) = prediction.predict_rows(fitted, [(problem, default)])
    if not (kernels and times and row):
        return None
    times_us, spills = times(problem, kernels)
    times_us, default_us = np.where(spills, np.inf, times_us), row["pred_runtime_us"]
    if epilogue:
        times_us += [_arithmetic_us(problem, kernel, epilogue, fitted.gpu) for kernel in kernels]
        default_us += _separate_us(problem, epilogue, fitted.gpu)
    order = np.argsort(times_us, kind="stable")
    unsure = doubt_of(fitted, problem, Route.of(kernels[order[0]], triton), False)
    doubt = math.hypot(unsure, doubt_of(fitted, problem, default, True)) + _FURTHER_DOUBT
    winners = [kernels[i] for i in order if math.log(default_us) - math.log(times_us[i]) > doubt]
    return Verdict(winners, float(times_us[order[0]]), default_us, context)


def _rivals(fitted: Fitted, problem: Problem) -> tuple[Scope, Route] | None:
    """Triton's scope and the default's route, in the first context that has rows of both."""
    operation, default = problem.operation, Kernel(fitted.gpu.library)
    if operation.precision != "16-bit":
        return None
    # A template adds its bias for next to nothing.
    plain, asked = (
        [scope for tier in fitted.remember(routing.scope_tiers, x, PROGRAM) for scope in tier]
        for x in (operation.plain, operation)
    )
    for triton in (scope for scope in plain if scope.part.backend == "triton"):
        for scope in asked:
            measured = scope.basis != ESTIMATE and default in scope.coverage.known
            if measured and scope.coverage.context == triton.coverage.context:
                return triton, Route.of(default, scope)
    return None


def _suits(kernel: Kernel, problem: Problem) -> bool:
    """A template loads the rows past an edge, which our kernel skips. So half must be inside."""
    fits = kernel.tile_m < max(2 * problem.m, 32) and kernel.tile_n < max(2 * problem.n, 64)
    return fits and not (kernel.schedule or kernel.split_k) and kernel.solution in ("", INDUCTOR)


def _arithmetic_us(problem: Problem, kernel: Kernel, epilogue: Epilogue, gpu: Gpu) -> float:
    """In a template nothing hides it, and it falls on the SMs that have tiles."""
    tiles = math.ceil(problem.m / kernel.tile_m) * math.ceil(problem.n / kernel.tile_n)
    elements = math.ceil(tiles * problem.batch / gpu.sm_count) * kernel.tile_m * kernel.tile_n
    return _LEAST_FUSED_US + elements * epilogue.instructions / (_LANES * gpu.clock_mhz)


def _separate_us(problem: Problem, epilogue: Epilogue, gpu: Gpu) -> float:
    """A launch, and the arithmetic beside D's way through memory at the peak rate."""
    elements = problem.m * problem.n * problem.batch
    d_bytes = elements * problem.operation.out_bytes
    in_l2 = d_bytes < gpu.l2_mb * 2**20 / 2
    l2_rate = _L2_BYTES_PER_CLOCK * gpu.sm_count * gpu.clock_mhz
    passes = 2 if epilogue.replaces_d else 1
    memory_us = passes * d_bytes / (l2_rate if in_l2 else gpu.dram_gbps * 1e3)
    arithmetic_us = elements * epilogue.instructions / (_LANES * gpu.sm_count * gpu.clock_mhz)
    return _LAUNCH_US + math.hypot(memory_us, arithmetic_us)
