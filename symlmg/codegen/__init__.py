"""Turning traces into code: text for NumPy, JAX and C, and compiled kernels with their cache."""
