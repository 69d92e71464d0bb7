"""The one exception that perfmodel raises for bad input."""

import difflib
from collections.abc import Iterable


class PerfmodelError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause."""


def unknown(what: str, value: object, known: Iterable[str]) -> PerfmodelError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(known)
    text = str(value)[:80]
    nearest = difflib.get_close_matches(text.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return PerfmodelError(f"unknown {what} {text!r}.{hint} Known: {', '.join(names)}")
