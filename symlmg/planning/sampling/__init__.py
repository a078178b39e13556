"""Planners that draw samples."""
