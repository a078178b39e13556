"""Descent on a trajectory: iLQR and DDP."""
