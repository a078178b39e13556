"""Standalone NumPy, JAX and C, printed from the same traces as the compiled path."""
