"""What profiled launches have set: the constants of the physics, and its interval."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from perfmodel import resources
from perfmodel.core.checking import Checked, Positive, checked
from perfmodel.physics.quantities import Constants


@dataclass(frozen=True)
class Calibration(Checked):
    version: Literal[1]
    spread: Positive  # The factor that holds the runtimes of kernels of a new kind.
    constants: dict[str, Positive]
    cards: dict[str, dict[str, Positive]]  # The measured ones, with the constants of each alone.

    def constants_of(self, card: str) -> Constants:
        """A card that was not measured is given those of the one with the cheapest launch."""
        cheapest = min(self.cards.values(), key=lambda own: own["launch_us"])
        return self.constants | self.cards.get(card, cheapest)


@cache
def load(path: Path = resources.KERNEL_CONSTANTS) -> Calibration:
    return checked(Calibration, tomllib.loads(path.read_text()), str(path))
