"""Tables for people to read."""

import math
from html import escape
from typing import Any

import pandas as pd


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, with no exponent. NaN is empty."""
    if not math.isfinite(value):
        return ""
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def percent(value: float | None) -> str:
    return "" if value is None or pd.isna(value) else f"{value:.1%}"


def cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return number(value) if isinstance(value, float) else " ".join(str(value).split())


def to_text(frame: pd.DataFrame) -> str:
    """Aligned columns that are never cut or wrapped: numbers to the right, words to the left."""
    columns = []
    for name, column in frame.items():
        cells = [cell(value) for value in column.tolist()]
        width = max(len(text) for text in [str(name), *cells])
        align = str.rjust if _is_numeric(cells) else str.ljust
        columns.append([align(text, width) for text in [str(name), "-" * width, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def to_html(frame: pd.DataFrame) -> str:
    """Every cell is escaped."""

    def row(tag: str, texts: list[str]) -> str:
        cells = (
            f'<{tag} style="text-align:{side}">{escape(text)}</{tag}>'
            for text, side in zip(texts, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    columns = [[cell(value) for value in column.tolist()] for _, column in frame.items()]
    sides = ["right" if _is_numeric(cells) else "left" for cells in columns]
    body = "".join(row("td", list(texts)) for texts in zip(*columns, strict=True))
    return f"<table><thead>{row('th', list(map(str, frame)))}</thead><tbody>{body}</tbody></table>"


def _is_numeric(cells: list[str]) -> bool:
    return all(text.lstrip("-+")[:1].isdigit() for text in cells if text)
