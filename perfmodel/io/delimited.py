"""Delimited text as people and spreadsheets save it."""

import csv
import io
import warnings
from pathlib import Path

import pandas as pd

from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.kernel import KERNEL_NUMBER_COLUMNS
from perfmodel.io import files

_SEPARATORS = (",", ";", "\t", "|", " ")
_MAX_TITLE_LINES = 100
_WHOLE_COLUMNS = {*schema.SIZE_COLUMNS, *KERNEL_NUMBER_COLUMNS, "count"}
_THREE_DECIMALS = r"[1-9]\d{0,2}[.,]\d{3}"
_COMMA_DECIMAL = r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"


def read_delimited(path: Path) -> pd.DataFrame:
    """The table under the header, indexed by line number."""
    with files.open_text(path) as source:
        text = source.read()
    if not text.strip():
        raise PerfmodelError(f"{path}: the file is empty")
    if text.count("\n") > files.MAX_ROWS:
        raise PerfmodelError(f"{path}: more than the limit of {files.MAX_ROWS:,} rows")
    if "\0" in text:
        raise PerfmodelError(f"{path}: not UTF-8 text. Save it as UTF-8")
    lines = text.split("\n", _MAX_TITLE_LINES)
    skipped, separator, header = _find_header(lines[:_MAX_TITLE_LINES])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                io.StringIO("\n" * skipped + "\n".join(lines[skipped:])),
                sep=r"\s+" if separator == " " else separator,
                skiprows=skipped + 1,
                names=range(len(header)),
                index_col=False,
                dtype=str,
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except pd.errors.ParserWarning:
        raise PerfmodelError(f"{path}: its rows have more cells than its header") from None
    except ValueError as error:
        raise PerfmodelError(f"{path}: {str(error).rpartition('error: ')[2].strip()}") from error
    frame.index = pd.RangeIndex(skipped + 2, skipped + 2 + len(frame))
    frame = _tidy(frame, header)
    frame.attrs["source"] = str(path)
    decimal_commas = _has_decimal_commas(frame, separator)
    for position in range(frame.shape[1]):
        frame.isetitem(position, _typed(frame, position, decimal_commas))
    return frame


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most columns of ours, then the most columns."""
    best = (-1, False, 0, 0), (0, ",", [""])
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            reader = csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
            ours = len({schema.our_name(cell) for cell in cells} - {None})
            # A title such as "Sizes m n k" must not beat a header that has real separators.
            real = separator != " "
            if not real and 2 * ours <= len(cells):
                ours = 0
            score = (ours, real, len(cells) if real else 0, -number)
            if any(cells) and score > best[0]:
                best = score, (number, separator, cells)
    return best[1]


def _tidy(frame: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Drops empty rows, comments, repeated headers, and a nameless index or margin column."""
    frame = frame.apply(lambda column: column.str.strip()).replace("", None)
    comment = frame[0].str.startswith("#", na=False) & frame.iloc[:, 1:].isna().all(axis=1)
    repeated = (frame.fillna("") == header).all(axis=1)
    frame = frame[frame.notna().any(axis=1) & ~comment & ~repeated]
    nameless = [not name or name.startswith("Unnamed: ") for name in header]
    kept = [
        i
        for i in range(len(header))
        if not nameless[i] or (frame[i].notna().any() and not all(nameless[: i + 1]))
    ]
    return frame[kept].set_axis([header[i] or f"column_{i + 1}" for i in kept], axis=1)


def _has_decimal_commas(frame: pd.DataFrame, separator: str) -> bool | None:
    """None if nothing in the file says what the comma in 1,234 is."""
    if separator == ";":
        return True
    for _, column in frame.items():
        commas = column[column.str.contains(",", regex=False, na=False)]
        if (commas.str.fullmatch(_COMMA_DECIMAL) & ~commas.str.fullmatch(_GROUPED)).any():
            return True
    return False if separator == "," else None


def _typed(frame: pd.DataFrame, position: int, decimal_commas: bool | None) -> pd.Series:
    """A column as numbers or truth values if all of it is, and otherwise as text."""
    column, header = frame.iloc[:, position], frame.columns[position]
    values = pd.Series(column.dropna().unique(), dtype=str)
    name = schema.our_name(header) or schema.plain_name(header)
    measured = name in schema.MEASURED_COLUMNS
    if name in _WHOLE_COLUMNS or measured:
        doubtful = values[values.str.fullmatch(_THREE_DECIMALS)]
        has_comma = doubtful.str.contains(",")
        if decimal_commas is False:
            doubtful = doubtful[:0]
        elif measured:
            mixed = bool(decimal_commas and values.str.contains(",").any())
            doubtful = doubtful[(has_comma & (decimal_commas is None)) | (~has_comma & mixed)]
        for value in doubtful:
            place = schema.where(frame, (column == value).argmax(), header)
            raise PerfmodelError(
                f"{place}: {value} could have decimals or a thousands separator. "
                "Write numbers without thousands separators, and with a decimal point"
            )
    if decimal_commas:
        plain = values.mask(values.str.fullmatch(_COMMA_DECIMAL), values.str.replace(",", "."))
    else:
        plain = values.mask(values.str.fullmatch(_GROUPED), values.str.replace(",", ""))
    numbers = pd.to_numeric(plain, errors="coerce")
    # Leading zeros and very long runs of digits mark identifiers.
    identifiers = values.str.fullmatch(r"0\d+|\d{16,}").any()
    if (numbers.notna() | (values.str.lower() == "nan")).all() and not identifiers:
        typed = column.map(dict(zip(values, numbers, strict=True)))
        return typed.astype("Int64" if numbers.dtype.kind == "i" and typed.hasnans else typed.dtype)
    if len(values) and values.isin(["True", "False"]).all():
        return column.map({"True": True, "False": False}).astype("boolean")
    if name in _WHOLE_COLUMNS or measured:  # So that the message names the cell that is at fault.
        return column.map(dict(zip(values, plain, strict=True)))
    return column
