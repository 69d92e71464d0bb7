"""Whole workloads: reading their GEMMs, and reporting what they cost."""
