"""A card's constants of power, lent to the products and kernels that have no energy rows."""

from collections.abc import Collection
from typing import Final

from perfmodel.predictor.part import Part, PowerModel

EXTRAPOLATED: Final = "extrapolated from other products"  # A `power_basis`.
_LENDING_FAMILIES = ("library", "hopper")

Key = tuple[str, str, str]


def lender_key(family: str, keys: Collection[Key]) -> Key | None:
    """Of the parts that have power, the one whose physics counts bytes most like this family's.

    A library's tile is a guess, and its constants make up for that. So they suit other guesses.
    Equations that know their kernel's tile count true bytes, as those of CUTLASS do.
    """
    wanted = "library" if family in ("library", "packed") else "hopper"
    lending = [key for key in keys if key[1] in _LENDING_FAMILIES]
    return min(lending, key=lambda key: (key[2] != "16-bit", key[1] != wanted), default=None)


def power_for(part: Part, others: list[Part]) -> PowerModel | None:
    """Its own, or else another part's physics. That part's trees know only its own features."""
    if part.power:
        return part.power
    for other in others:  # An estimate may run on the physics of a part that timed the same kernel.
        if other.power and other.physics is part.physics:
            return PowerModel(other.power.physics, [])
    powers = {other.key: other.power for other in others if other.power}
    key = lender_key(part.family, powers)
    return PowerModel(powers[key].physics, []) if key else None
