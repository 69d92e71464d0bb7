"""Predict the runtime, energy and best tile of GPU matrix multiplications."""

__version__ = "0.1.0"
