"""Outputs appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perfmodel.core.errors import PerfmodelError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise PerfmodelError(f"cannot write {path}: {error.strerror or error}") from error
