"""Pure, vectorised functions from problem, kernel and GPU to time, traffic and power."""

from perfmodel.physics import hopper, library, tile, tiled

FAMILIES = {
    "hopper": hopper.FAMILY,
    "library": library.FAMILY,
    "tile": tile.FAMILY,
    "tiled": tiled.FAMILY,
}
