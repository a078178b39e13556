"""Feedback plans for any dynamics, under constraints and a bound on the chance of touching a region."""
