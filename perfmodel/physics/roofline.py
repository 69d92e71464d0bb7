"""The plain roofline, and the floor that no prediction may go under."""

import numpy as np

from perfmodel.core.gpu import Gpu
from perfmodel.physics.gemms import Array, Problems


def roofline_us(p: Problems, gpu: Gpu) -> Array:
    """The longer of the time at the peak rate and the time to move each operand once."""
    least_bytes = p.a_bytes + p.b_bytes + p.d_bytes
    return np.maximum(p.flop / p.peak_flop_per_us, least_bytes / (gpu.dram_gbps * 1e3))
