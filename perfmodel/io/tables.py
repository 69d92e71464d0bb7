"""Tables of shapes, kernels or measurements, as CSV or Parquet."""

import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from perfmodel.core.errors import PerfmodelError
from perfmodel.io import files
from perfmodel.io.atomic import replacing
from perfmodel.io.delimited import read_delimited

FORMAT_VERSION = 1
_VERSION_KEY = b"perfmodel.table_version"
# Text that a spreadsheet would run as a formula. A plain signed number is not.
_FORMULA = re.compile(r"(?![-+]\d+(?:\.\d*)?$)(?:\s*[-+=@]|[\t\r])")


def read_table(path: str | Path) -> pd.DataFrame:
    """The file's rows, indexed by their place in it. `schema.normalize` checks the values."""
    path = Path(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise PerfmodelError(f"{path}: save the sheet as CSV first")
    frame = _read_parquet(path) if path.suffix.lower() == ".parquet" else read_delimited(path)
    if frame.empty:
        found = ", ".join(map(str, frame.columns[:20]))
        raise PerfmodelError(f"{path}: no rows under the header ({found:.200})")
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    files.check_size(path, files.MAX_TABLE_BYTES)
    try:
        with pq.ParquetFile(path) as source:
            facts = source.metadata
            version = (facts.metadata or {}).get(_VERSION_KEY, b"1").decode()
            if version != str(FORMAT_VERSION):
                raise PerfmodelError(
                    f"{path}: table format {version}, but this perfmodel reads format "
                    f"{FORMAT_VERSION}. Upgrade perfmodel"
                )
            if facts.num_rows > files.MAX_ROWS:
                raise PerfmodelError(f"{path}: more than the limit of {files.MAX_ROWS:,} rows")
            groups = map(facts.row_group, range(facts.num_row_groups))
            if sum(group.total_byte_size for group in groups) > files.MAX_TABLE_BYTES:
                raise files.too_large(path, files.MAX_TABLE_BYTES)
            frame = source.read().to_pandas()
    except (OSError, pa.ArrowException) as error:
        raise PerfmodelError(f"{path}: not a readable Parquet file: {error}") from error
    if any(frame.index.names):
        frame = frame.reset_index()
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    frame.attrs = {"source": str(path)}
    return frame


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise PerfmodelError(f"{path}: a table's name must end in .parquet or .csv")


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Writes the file whole or not at all."""
    path = Path(path)
    check_table_path(path)
    with replacing(path) as scratch:
        if path.suffix.lower() == ".csv":
            scratch.write_text(to_csv(frame), encoding="utf-8")
            return
        frame = frame.copy(deep=False)
        frame.attrs = {}
        for name, column in frame.items():  # Merged files can mix numbers and text in a column.
            if pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer"):
                frame[name] = column.astype("string")
        table = pa.Table.from_pandas(frame, preserve_index=False)
        metadata = {**table.schema.metadata, _VERSION_KEY: str(FORMAT_VERSION).encode()}
        pq.write_table(table.replace_schema_metadata(metadata), scratch, compression="zstd")


def to_csv(frame: pd.DataFrame) -> str:
    """CSV in which an apostrophe keeps a spreadsheet from running text as a formula."""

    def as_text(value: object) -> object:
        return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value

    frame = frame.rename(columns=as_text)
    for position, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            frame.isetitem(position, column.astype(object).map(as_text))
    return frame.to_csv(index=False, lineterminator="\n")
