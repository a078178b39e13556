"""Regulators over a horizon that is a symbol."""
