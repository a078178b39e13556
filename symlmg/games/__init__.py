"""Linearly solvable Markov games: closed forms, their policies, and inverse control."""
