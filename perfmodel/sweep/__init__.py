"""Planning, supervising and recording measurements. The GPU work is in `collectors/`."""
