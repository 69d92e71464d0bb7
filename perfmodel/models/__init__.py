"""Fitted models: physics, corrected by trees, with calibrated intervals."""
