"""Stands in for AMD SMI, with one board. It draws 100 W, and 500 W during a tool's timed loop."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

NAME, UNITS = os.environ.get("STAND_IN_CARD", "AMD Instinct MI300X,304").split(",")
AmdSmiClkType = SimpleNamespace(GFX=0)
AmdSmiTemperatureType = SimpleNamespace(HOTSPOT=1)
AmdSmiTemperatureMetric = SimpleNamespace(CURRENT=0)
_counter = SimpleNamespace(joules=1e6, at=time.monotonic())


class AmdSmiException(Exception):
    pass


def amdsmi_init():
    pass


def amdsmi_get_processor_handles():
    return ["board"]


def amdsmi_get_gpu_asic_info(handle):
    return {"market_name": NAME, "num_compute_units": int(UNITS)}


def amdsmi_get_power_cap_info(handle):
    return {"power_cap": 750_000_000}


def amdsmi_get_clock_info(handle, kind):
    return {"clk": 2100}


def amdsmi_get_energy_count(handle):
    busy = Path(shutil.which("rocblas-bench")).with_name("busy").exists()
    now = time.monotonic()
    _counter.joules += (now - _counter.at) * (500 if busy else 100)
    _counter.at = now
    time.sleep(0.001)
    return {"energy_accumulator": int(_counter.joules / 15.3e-6), "counter_resolution": 15.3}
