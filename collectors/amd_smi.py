"""One AMD board's sensors, through the `amdsmi` package that ships with ROCm."""

import os
from typing import Any

from perfmodel.core.errors import PerfmodelError

_UNSUPPORTED = ("N/A", 0xFFFF, 0xFFFFFFFF, None)
_BUSY_PERCENT = 5


class AmdSensor:
    """Keys were renamed between releases, so this tests for keys and never for versions."""

    def __init__(self, smi: Any, hip_index: int) -> None:
        self._smi = smi
        try:
            smi.amdsmi_init()
            self._handles = smi.amdsmi_get_processor_handles()
        except smi.AmdSmiException as error:
            raise PerfmodelError(f"no AMD GPU found: AMD SMI says {error}") from error
        self.count = len(_visible(len(self._handles)))
        self._handle = self._find(hip_index)
        asic = self._read("amdsmi_get_gpu_asic_info")
        self.name = str(asic.get("market_name", ""))
        self.compute_units = _value(asic, "num_compute_units")
        self.board = self._read("amdsmi_get_gpu_device_uuid") or None
        self.driver_version = self._read("amdsmi_get_gpu_driver_info").get("driver_version")
        limit = _value(self._read("amdsmi_get_power_cap_info"), "power_cap")
        limit = limit or _value(self._read("amdsmi_get_power_info"), "power_limit")
        # Documented as watts, but microwatts on recent releases.
        self.power_limit_w: float | None = limit / 1e6 if limit and limit > 1e5 else limit or None

    def energy_j(self) -> float | None:
        values = self._read("amdsmi_get_energy_count")
        count = _value(values, "energy_accumulator", "power")
        microjoules = _value(values, "counter_resolution")
        return count * microjoules * 1e-6 if count and microjoules else None

    def power_w(self) -> float | None:
        values = self._read("amdsmi_get_power_info")
        return _value(values, "socket_power", "current_socket_power", "average_socket_power")

    def conditions(self) -> dict[str, Any]:
        smi = self._smi
        clock = self._read("amdsmi_get_clock_info", smi.AmdSmiClkType.GFX)
        hotspot = smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
        return {
            "sm_mhz": _value(clock, "clk", "cur_clk"),
            "temperature_c": self._read("amdsmi_get_temp_metric", *hotspot) or None,
        }

    def busy(self, offset: int = 0) -> bool:
        """Whether this GPU, or the one `offset` places after it, is at work."""
        position = self._handles.index(self._handle) + offset
        if position >= len(self._handles):
            return False
        activity = self._read("amdsmi_get_gpu_activity", handle=self._handles[position])
        return (_value(activity, "gfx_activity") or 0) > _BUSY_PERCENT

    def _find(self, hip_index: int) -> Any:
        visible = _visible(len(self._handles))
        if hip_index >= len(visible):
            raise PerfmodelError(f"no device {hip_index}: AMD SMI sees {len(visible)}")
        if len(self._handles) == 1:
            return self._handles[0]
        for handle in self._handles:
            order = self._read("amdsmi_get_gpu_enumeration_info", handle=handle)
            if order.get("hip_id") == visible[hip_index]:
                return handle
        raise PerfmodelError(
            "AMD SMI cannot tell which of several boards HIP will use. That needs ROCm 6.4 or later"
        )

    def _read(self, function: str, *arguments: Any, handle: Any = None) -> Any:
        """An empty answer where the board or the release has no such reading."""
        try:
            target = self._handle if handle is None else handle
            return getattr(self._smi, function)(target, *arguments)
        except (self._smi.AmdSmiException, AttributeError):
            return {}


def _value(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) not in _UNSUPPORTED), None)


def _visible(count: int) -> list[int]:
    """The boards that HIP shows, in its order. AMD SMI ignores the variables that choose them."""
    boards = list(range(count))
    hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for choice in (os.environ.get("ROCR_VISIBLE_DEVICES"), hip):
        if choice is not None:
            try:
                boards = [boards[int(index)] for index in choice.split(",") if index]
            except (ValueError, IndexError):
                raise PerfmodelError(f"cannot match the visible devices {choice!r}") from None
    return boards
