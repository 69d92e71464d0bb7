"""Today's equations for each family of kernel, traced."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from perfmodel.physics import blockwise, fused, fused_moe, library, packed, power, textbook
from perfmodel.physics import pytorch_calls as calls
from perfmodel.physics.equations import Equations, named, under
from perfmodel.physics.hopper import constants as hopper
from perfmodel.physics.hopper import counters, estimates, waves
from perfmodel.physics.quantities import (
    COUNTS,
    Constant,
    Constants,
    Estimate,
    Kernels,
    Machine,
    Problems,
)
from perfmodel.physics.tracing import Array, Tracer

Estimator = Callable[[Problems, Kernels, Machine, Constants], Estimate]
FAMILIES: dict[str, tuple[Estimator, dict[str, Constant]]] = {
    "hopper": (estimates.cutlass, hopper.CONSTANTS),
    "nvjet": (estimates.cublaslt, hopper.CONSTANTS),
    "fused": (fused.estimate, fused_moe.CONSTANTS),
    "library": (library.estimate, library.CONSTANTS),
    "packed": (packed.estimate, packed.CONSTANTS),
    "row_scaled": (calls.row_scaled, calls.CONSTANTS),
    "block_scaled": (calls.block_scaled, calls.CONSTANTS),
    "integer": (calls.integer, calls.CONSTANTS),
    "grouped": (calls.grouped, calls.CONSTANTS),
    "sparse": (calls.sparse, calls.CONSTANTS),
    "tile": (blockwise.estimate, blockwise.CONSTANTS),
    "tiled": (textbook.estimate, textbook.CONSTANTS),
}


def stand_ins(tracer: Tracer, prefix: str, kind: Any) -> Any:
    """A `Problems`, `Kernels` or `Machine` whose every field is an input."""
    return kind._make(tracer.input(f"{prefix}.{name}") for name in kind._fields)


def flattened(e: Estimate) -> dict[str, Array]:
    counts = {name: getattr(e, name) for name in COUNTS}
    return counts | named("term", e.terms_us) | named("feature", e.features)


def as_estimate(outputs: Mapping[str, Array]) -> Estimate:
    counts = [outputs[name] for name in COUNTS]
    return Estimate._make([*counts, under("term", outputs), under("feature", outputs)])


def _inputs(constants: Mapping[str, Constant]) -> tuple[Problems, Kernels, Machine, Constants]:
    tracer = Tracer()
    return (
        stand_ins(tracer, "p", Problems),
        stand_ins(tracer, "k", Kernels),
        stand_ins(tracer, "gpu", Machine),
        {name: tracer.input(f"c.{name}") for name in constants},
    )


@cache
def runtime_equations(family: str) -> Equations:
    estimate, constants = FAMILIES[family]
    return Equations.of(flattened(estimate(*_inputs(constants))), constants)


@cache
def framework_equations() -> Equations:
    """Of the kernel for experts that vLLM and SGLang run. Their guesses are the fitted values."""
    constants = fused.with_fitted_guesses(fused_moe.CONSTANTS)
    return Equations.of(flattened(fused.with_network(*_inputs(constants))), constants)


@cache
def screen_equations() -> Equations:
    return Equations.of({"time_us": waves.rough_us(*_inputs(waves.CONSTANTS))}, waves.CONSTANTS)


@cache
def power_equations() -> Equations:
    """They also take `runtime_us`, and the runtime equations' outputs as `e.*`."""
    p, _, gpu, c = _inputs(power.CONSTANTS)
    tracer = p.m.tracer
    e = as_estimate({name: tracer.input(f"e.{name}") for name in (*COUNTS, "term.dram")})
    load = power.load(p, e, tracer.input("runtime_us"), gpu, c)
    return Equations.of(load._asdict(), power.CONSTANTS)


@cache
def counter_equations() -> Equations:
    counted, features = counters.count(*_inputs(counters.CONSTANTS))
    return Equations.of(counted._asdict() | named("feature", features), counters.CONSTANTS)
