"""Choosing among kernels, and saying why."""
