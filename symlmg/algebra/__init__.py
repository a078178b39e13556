"""Sums of Gaussians times polynomials, and their exact expectations."""
