"""Results go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from perfmodel.cli.options import Format

if TYPE_CHECKING:
    import pandas as pd

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return _CONTROL.sub("?", text)


def note(*lines: str) -> None:
    sys.stdout.flush()
    for line in lines:
        print(printable(line), file=sys.stderr)


def show(
    frame: "pd.DataFrame",
    form: Format,
    readable: "Callable[[pd.DataFrame], pd.DataFrame] | None" = None,
) -> None:
    """CSV and JSON carry every column. The table is for people, and `readable` chooses for it."""
    from perfmodel.io.tables import to_csv
    from perfmodel.io.text import to_text

    if form == Format.csv:
        sys.stdout.write(to_csv(frame))
    elif form == Format.json:
        print(frame.to_json(orient="records", date_format="iso", double_precision=15))
    else:
        print(printable(to_text(readable(frame) if readable else frame)))
