"""Routines as C, NumPy and JAX text."""
