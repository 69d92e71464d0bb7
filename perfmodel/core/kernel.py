"""A kernel configuration: one way to run a problem."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class Kernel:
    """0 and "" stand for "the default" or "does not apply", which tables show as empty."""

    backend: str
    tile_m: int = 0
    tile_n: int = 0
    tile_k: int = 0
    cluster_m: int = 0
    cluster_n: int = 0
    schedule: str = ""
    stages: int = 0
    warps: int = 0
    split_k: int = 0
    solution: str = ""

    def to_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) or None for name in KERNEL_COLUMNS}

    @property
    def is_library_default(self) -> bool:
        """Whether the library picks the kernel by itself, as it does for `torch.matmul`."""
        return not (self.tile_m or self.tile_n or self.tile_k or self.solution)

    def __str__(self) -> str:
        if self == Kernel(self.backend):
            return f"{self.backend or 'library'} default"
        words = [self.backend, self.schedule]
        if self.tile_m:
            words.append("x".join(str(t) for t in (self.tile_m, self.tile_n, self.tile_k) if t))
        if self.cluster_m:
            words.append(f"cluster {self.cluster_m}x{self.cluster_n}")
        if self.warps:
            words.append(f"{self.warps} warps, {self.stages or 'default'} stages")
        if self.split_k > 1:
            words.append(f"split-k {self.split_k}")
        if self.solution:
            words.append(f"solution {self.solution}")
        return " ".join(filter(None, words))


KERNEL_COLUMNS = tuple(field.name for field in fields(Kernel))
KERNEL_TEXT_COLUMNS = ("backend", "schedule", "solution")
KERNEL_NUMBER_COLUMNS = tuple(c for c in KERNEL_COLUMNS if c not in KERNEL_TEXT_COLUMNS)
