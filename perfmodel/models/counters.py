"""Predicted hardware counters, and the rates that follow from them."""

from dataclasses import dataclass

import numpy as np

from perfmodel.core.gpu import Gpu
from perfmodel.models.coverage import Coverage
from perfmodel.models.trees import Trees
from perfmodel.physics import counters
from perfmodel.physics.gemms import Array, Estimate, Kernels, Problems

METRICS = (
    *("dram_bytes", "l2_bytes", "l2_hit_rate", "dram_gbps", "l2_gbps", "gflops"),
    *("dram_flop_per_byte", "l2_flop_per_byte"),
)


@dataclass(frozen=True)
class CounterModel:
    constants: dict[str, float]
    trees: list[Trees]  # One ensemble for each counter.
    coverage: list[Coverage]

    def predict(
        self, p: Problems, k: Kernels, e: Estimate, gpu: Gpu, trust: Array
    ) -> counters.Counters:
        counted, features = counters.count(p, k, gpu, self.constants)
        dram, l2, hit_rate = (
            value * np.exp(trust * trees.evaluate(e.features | features, np.shape(value)))
            for value, trees in zip(counted, self.trees, strict=True)
        )
        inputs = p.a_bytes + p.b_bytes
        return counters.Counters(
            np.maximum(dram, inputs), np.maximum(l2, inputs + p.d_bytes), np.minimum(hit_rate, 1)
        )


def with_rates(counted: counters.Counters, flop: Array, runtime_us: Array) -> dict[str, Array]:
    """All of `METRICS`."""
    dram, l2, _ = counted
    rates = (amount / runtime_us / 1e3 for amount in (dram, l2, flop))
    return dict(zip(METRICS, (*counted, *rates, flop / dram, flop / l2), strict=True))
