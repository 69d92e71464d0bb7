"""What a backend's module gives the timing code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from collectors.operands import Operands


@dataclass(frozen=True)
class Launcher:
    launch: Callable[[Operands], object]  # Queues one product on the current stream.
    columns: dict[str, Any] = field(default_factory=dict)  # What the kernel says of itself.
