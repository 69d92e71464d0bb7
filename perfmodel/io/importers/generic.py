"""Any table with our columns or their obvious spellings."""

import re

import pandas as pd

from perfmodel.core import schema
from perfmodel.core.blas import from_blas
from perfmodel.core.errors import PerfmodelError
from perfmodel.io.importers.base import MICROSECONDS, Source

_UNITS = {
    **{unit: unit for unit in MICROSECONDS},
    **{"nsec": "ns", "usec": "us", "msec": "ms", "sec": "s"},
    **{"nanoseconds": "ns", "microseconds": "us", "milliseconds": "ms", "seconds": "s"},
}
_TIME = re.compile(
    r"(?:(?:avg|mean|median|gpu|kernel)_)?(?:runtime|run_time|latency|time|duration|elapsed)"
    rf"(?:_({'|'.join(_UNITS)}))?|({'|'.join(name for name in _UNITS if name != 's')})"
)
_SPELLINGS = {
    "batch": ("b", "batch_size", "batches"),
    "dtype": ("type",),
    "gpu": ("device", "gpu_name"),
    "tile_m": ("block_m", "block_size_m", "cta_m"),
    "tile_n": ("block_n", "block_size_n", "cta_n"),
    "tile_k": ("block_k", "block_size_k", "cta_k"),
    "group_m": ("group_size_m",),
    "stages": ("num_stages",),
    "warps": ("num_warps",),
    "power_w": ("power_watts", "watts", "avg_power_w"),
    "energy_j": ("energy_joules", "joules"),
}
_SCALED = {"power_mw": ("power_w", 1e-3), "energy_mj": ("energy_j", 1e-3)}
_SUCCESS = ("success", "passed", "pass")


def read(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    frame = schema.rename_columns(frame)
    headers = {schema.plain_name(header): header for header in frame.columns}
    for name, spellings in _SPELLINGS.items():
        found = [headers[spelling] for spelling in spellings if spelling in headers]
        if name not in frame and found:
            frame[name] = frame[found[0]]
    for spelling, (name, factor) in _SCALED.items():
        if spelling in headers and name not in frame:
            frame[name] = schema.numbers(frame, headers[spelling]) * factor
    for bare, name in ("power", "power_w"), ("energy", "energy_j"):
        if bare in headers and name not in frame:
            raise PerfmodelError(
                f"{source.path}: column {headers[bare]} states no unit. Name it {name} "
                f"or {bare}_m{name[-1]}"
            )
    if "runtime_us" not in frame and "dram_bytes" not in frame:
        header, unit = _time_column(headers, source)
        frame["runtime_us"] = schema.numbers(frame, header) * MICROSECONDS[unit]
        frame = frame.drop(columns=header)
    if "status" in frame:
        passed = frame["status"].astype(str).str.lower().isin(_SUCCESS)
        frame["status"] = frame["status"].mask(passed, "ok")
    frame = _from_blas_terms(frame, headers)
    if "dtype" not in frame or frame["dtype"].isna().all():
        return frame.assign(dtype=source.require_dtype())
    is_complex = frame["dtype"].astype(str).str.lower().str.contains(r"complex|^c\d+$|_c$")
    source.skipped.update(["complex types are unsupported"] * int(is_complex.sum()))
    return frame[~is_complex]


def _time_column(headers: dict[str, str], source: Source) -> tuple[str, str]:
    matches = {h: match for name, h in headers.items() if (match := _TIME.fullmatch(name))}
    stated = {h: _UNITS[m[1] or m[2]] for h, m in matches.items() if m[1] or m[2]}
    candidates = list(stated or matches)
    if len(candidates) != 1:
        found = f"several: {', '.join(candidates)}" if candidates else "none"
        raise PerfmodelError(
            f"{source.path}: needs one time column, such as runtime_us or latency_ms, "
            f"and has {found}"
        )
    unit = stated.get(candidates[0], source.time_unit)
    if unit is None:
        raise PerfmodelError(
            f"{source.path}: column {candidates[0]} states no unit. "
            f"Give it with --time-unit {'|'.join(MICROSECONDS)}"
        )
    return candidates[0], unit


def _from_blas_terms(frame: pd.DataFrame, headers: dict[str, str]) -> pd.DataFrame:
    """Transpose flags in place of a layout mark a table of column-major BLAS calls."""
    flags = [headers.get(f"trans{x}") or headers.get(f"trans_{x}") for x in "ab"]
    if "layout" in frame or None in flags:
        return frame
    layouts = []
    for position, pair in enumerate(frame[flags].astype(str).itertuples(index=False)):
        try:
            layouts.append(from_blas(pair[0], pair[1], 0, 0, 0)["layout"])
        except PerfmodelError as error:
            raise PerfmodelError(f"{schema.where(frame, position)}: {error}") from None
    swaps = {"m": "n", "n": "m", "tile_m": "tile_n", "tile_n": "tile_m"}
    return frame.drop(columns=flags).rename(columns=swaps).assign(layout=layouts)
