"""Algebraic Riccati and Lyapunov equations."""
