"""Regulators and games with linear dynamics and quadratic costs."""
