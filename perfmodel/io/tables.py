"""Tables of shapes, kernels or measurements, as CSV or Parquet."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from perfmodel.core.errors import PerfmodelError
from perfmodel.io.atomic import replacing

FORMAT_VERSION = 1
_VERSION_KEY = b"perfmodel.table_version"


def read_table(path: str | Path) -> pd.DataFrame:
    """The file's rows, indexed by their place in it. `schema.normalize` checks the values."""
    path = Path(path)
    try:
        frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    except (OSError, ValueError) as error:
        raise PerfmodelError(f"{path}: {error}") from error
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    frame.attrs["source"] = str(path)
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
            frame.to_csv(scratch, index=False)
            return
        frame = frame.copy(deep=False)
        frame.attrs = {}
        table = pa.Table.from_pandas(frame, preserve_index=False)
        metadata = {**table.schema.metadata, _VERSION_KEY: str(FORMAT_VERSION).encode()}
        pq.write_table(table.replace_schema_metadata(metadata), scratch, compression="zstd")
