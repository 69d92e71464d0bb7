"""Traffic to DRAM."""

from perfmodel.core.gpu import Gpu
from perfmodel.physics.gemms import Array, Problems, smaller


def miss_share(working_bytes: Array, gpu: Gpu, usable: float) -> Array:
    """Of the data that is read again, the share that the last cache has lost by then."""
    ratio = working_bytes / (max(gpu.l2_mb, gpu.last_level_cache_mb) * 2**20 * usable)
    cube = ratio * ratio * ratio
    return cube / (1 + cube)


def dram_bytes(p: Problems, wave_m: Array, wave_n: Array, gpu: Gpu, usable: float) -> Array:
    """Each operand once, and again for each band of waves unless the cache still holds it.

    A wave of tiles covers `wave_m` rows and `wave_n` columns of the output.
    """
    a_again = p.a_bytes * (p.n / smaller(wave_n, p.n) - 1)
    b_again = p.b_bytes * (p.m / smaller(wave_m, p.m) - 1)
    missed = miss_share(smaller(p.a_bytes, p.b_bytes) / p.batch, gpu, usable)
    return p.a_bytes + p.b_bytes + p.d_bytes + missed * (a_again + b_again)
