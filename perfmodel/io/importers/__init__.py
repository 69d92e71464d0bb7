"""Other tools' results as our measurement table. The format is told from the content."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu, find_gpu, known_gpus
from perfmodel.io import files, journal
from perfmodel.io.importers import cutlass_profiler, generic, ncu, published, rocm_bench, tunableop
from perfmodel.io.importers.base import MICROSECONDS, Source
from perfmodel.io.tables import read_table

_TEXT_FORMATS = {
    "cutlass_profiler": cutlass_profiler,
    "rocblas-bench or hipblaslt-bench": rocm_bench,
    "TunableOp": tunableop,
    "Nsight Compute": ncu,
}


@dataclass(frozen=True)
class Imported:
    table: pd.DataFrame
    formats: dict[str, str]  # By file.
    skipped: Counter[str]  # By reason.


def import_files(
    paths: Sequence[str | Path],
    gpu: str | None = None,
    *,
    dtype: str | None = None,
    time_unit: str | None = None,
    shapes: str | Path | None = None,
) -> Imported:
    """Reads and joins the files. `gpu` names the card, or picks it from a file with several."""
    if time_unit is not None and time_unit not in MICROSECONDS:
        raise unknown("time unit", time_unit, MICROSECONDS)
    card = find_gpu(gpu) if gpu is not None else None
    tables, formats, skipped = [], {}, Counter[str]()
    for path in map(Path, paths):
        source = Source(path, dtype, time_unit, Path(shapes) if shapes else None, skipped)
        formats[str(path)], frame = _read(source)
        if len(frame):
            tables.append(_finish(frame, source, card))
    if not tables:
        reasons = "".join(f"; {count} left out: {why}" for why, count in skipped.items())
        raise PerfmodelError(f"no GEMM results in {', '.join(map(str, paths))}{reasons}")
    table = pd.concat(tables, ignore_index=True)
    if "row_id" in table:  # The same sweep's rows may arrive twice, as a journal and as a table.
        table = table[table["row_id"].isna() | ~table["row_id"].duplicated()]
    return Imported(table.reset_index(drop=True), formats, skipped)


def _read(source: Source) -> tuple[str, pd.DataFrame]:
    path = source.path
    if path.suffix == ".journal":
        return "perfmodel journal", source.table(dict(enumerate(journal.read_journal(path), 2)))
    if path.suffix.lower() not in (".parquet", ".xlsx"):
        head = files.head(path)
        for name, importer in _TEXT_FORMATS.items():
            if importer.recognises(head):
                return name, importer.read(source)
    frame = read_table(path)
    columns = set(map(schema.plain_name, frame.columns))
    if columns >= published.NEUSIGHT_COLUMNS:
        return "NeuSight", published.read_neusight(frame, source)
    if columns >= published.AICONFIGURATOR_COLUMNS:
        return "aiconfigurator", published.read_aiconfigurator(frame, source)
    return "table", generic.read(frame, source)


def _finish(frame: pd.DataFrame, source: Source, card: Gpu | None) -> pd.DataFrame:
    if "runtime_ms" in frame and "runtime_us" not in frame:
        frame["runtime_us"] = schema.numbers(frame, "runtime_ms") * 1e3
        frame = frame.drop(columns="runtime_ms")
    frame = _one_gpu(schema.normalize(frame, dtype=source.dtype or "bf16"), source, card)
    card = card or known_gpus().get(frame["gpu"].iloc[0])
    for name in ("backend", "status", "reason"):
        frame[name] = frame[name].astype(object) if name in frame else None
    if card is not None:
        untiled = frame["tile_m"].isna() if "tile_m" in frame else True
        frame.loc[frame["backend"].isna() & untiled, "backend"] = card.library
    frame["status"] = frame["status"].fillna("ok")
    if "runtime_us" in frame:
        runtime = frame["runtime_us"]
        untimed = (frame["status"] == "ok") & ~runtime.between(0, float("inf"), "neither")
        untimed &= frame.get("mode", pd.Series("", index=frame.index)) != "counters"
        frame.loc[untimed, "reason"] = "the time reads " + runtime[untimed].astype(str)
        frame.loc[untimed, "status"] = "failed"
    first = ["gpu", "backend", *schema.PROBLEM_COLUMNS]
    return frame[first + [name for name in frame if name not in first]].dropna(axis=1, how="all")


def _one_gpu(frame: pd.DataFrame, source: Source, card: Gpu | None) -> pd.DataFrame:
    stated = sorted(frame["gpu"].dropna().unique()) if "gpu" in frame else []
    if card is None:
        if len(stated) != 1:
            has = f"has rows of {', '.join(stated)}" if stated else "does not name its GPU"
            raise PerfmodelError(f"{source.path} {has}. Give one with --gpu")
        return frame.assign(gpu=stated[0])
    # `a100` also accepts a file of one other A100, such as a100-pcie-40gb.
    same = [card.name] if card.name in stated else []
    same = same or [name for name in stated if card.name in name.split("-")]
    if stated and len(same) != 1:
        raise PerfmodelError(f"{source.path} has rows of {', '.join(stated)}, not of {card.name}")
    if stated:
        others = frame["gpu"].notna() & (frame["gpu"] != same[0])
        source.skipped.update(["measured on another GPU"] * int(others.sum()))
        frame = frame[~others]
    return frame.assign(gpu=card.name)
