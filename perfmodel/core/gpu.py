"""A GPU's description, and the data files that hold the known ones."""

import math
import re
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from perfmodel import resources
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.problem import DTYPE_BYTES

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Gpu:
    """Peaks are dense, with fp32 accumulation. Capacities are in powers of two (1 MB = 2^20 B)."""

    name: str
    title: str
    vendor: str  # nvidia or amd
    arch: str  # sm_90, gfx942, ...
    sm_count: int
    clock_mhz: float
    memory_gb: float
    dram_gbps: float
    l2_mb: float
    smem_per_sm_kb: float
    smem_per_block_kb: float
    power_limit_w: float
    peak_tflops: dict[str, float]
    tensor_clock_mhz: float = 0.0  # The clock behind `peak_tflops`, if not `clock_mhz`.
    last_level_cache_mb: float = 0.0  # A cache behind L2, if there is one.
    device_names: list[str] = field(default_factory=list)  # As drivers and tools print it.
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def library(self) -> str:
        """The backend that a row with no backend and no tile means."""
        return "cublas" if self.vendor == "nvidia" else "rocblas"

    def peak_flops(self, dtype: str) -> float:
        """The datasheet's FLOP/s."""
        if dtype not in self.peak_tflops:
            raise PerfmodelError(
                f"{self.name} has no {dtype} mode. It has: {', '.join(self.peak_tflops)}"
            )
        return self.peak_tflops[dtype] * 1e12

    @classmethod
    def from_dict(cls, values: dict[str, Any], source: str) -> "Gpu":
        """A checked description. `source` names the file in messages."""
        known = {f.name: f for f in fields(cls)}
        for key in values.keys() - known.keys():
            raise PerfmodelError(f"{source}: {unknown('key', key, known)}")
        for key, spec in known.items():
            required = spec.default is MISSING and spec.default_factory is MISSING
            if key not in values:
                if required:
                    raise PerfmodelError(f"{source}: {key} is missing")
            elif spec.type in (int, float):
                if required or values[key] != 0:
                    _check_positive(source, key, values[key])
            elif not isinstance(values[key], getattr(spec.type, "__origin__", str)):
                raise PerfmodelError(f"{source}: {key} has the wrong type: {values[key]!r}")
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", values["name"]):
            raise PerfmodelError(f"{source}: name takes lower-case letters, digits and hyphens")
        if values["vendor"] not in ("nvidia", "amd"):
            raise PerfmodelError(f"{source}: vendor must be nvidia or amd")
        if not re.fullmatch(r"sm_\d+|gfx[0-9a-f]+", values["arch"]):
            raise PerfmodelError(f"{source}: arch must look like sm_90 or gfx942")
        for dtype, peak in values["peak_tflops"].items():
            if dtype not in DTYPE_BYTES:
                raise PerfmodelError(f"{source}: {unknown('dtype', dtype, DTYPE_BYTES)}")
            _check_positive(source, f"peak_tflops.{dtype}", peak)
        return cls(**values)


def _check_positive(source: str, key: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise PerfmodelError(f"{source}: {key} must be a number above 0, not {value!r}")


def read_toml(path: Path, version: int) -> dict[str, Any]:
    """A small TOML file of one of our formats, without its `version` key."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PerfmodelError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PerfmodelError(f"{path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise PerfmodelError(f"{path}: not valid UTF-8 TOML: {error}") from error
    if (found := values.pop("version", version)) != version:
        raise PerfmodelError(
            f"{path}: format version {found!r}, but this perfmodel reads version {version}"
        )
    return values


def read_gpu(path: Path) -> Gpu:
    return Gpu.from_dict(read_toml(path, FORMAT_VERSION), str(path))


@cache
def known_gpus() -> dict[str, Gpu]:
    gpus = (read_gpu(path) for path in sorted(resources.GPUS.glob("*.toml")))
    return {gpu.name: gpu for gpu in gpus}


def gpu_name(text: str) -> str:
    """Our name for a card as a driver or a person names it. An unlisted card gets a slug."""
    wanted = _squeeze(text)
    for gpu in known_gpus().values():
        if wanted in map(_squeeze, (gpu.name, gpu.title, *gpu.device_names)):
            return gpu.name
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def _squeeze(text: str) -> str:
    return re.sub(r"[^a-z0-9]|nvidia|geforce|tesla|amd|instinct", "", text.lower())


def find_gpu(name: "str | Path | Gpu") -> Gpu:
    """A listed GPU by name, or the user's own description by the path of its `.toml` file."""
    if isinstance(name, Gpu):
        return name
    if str(name).lower().endswith(".toml"):
        return read_gpu(Path(name))
    gpu = known_gpus().get(gpu_name(str(name)))
    if gpu is None:
        raise PerfmodelError(
            f"{unknown('GPU', name, known_gpus())}. For another card, give the path of its "
            "description, a .toml file"
        )
    return gpu
