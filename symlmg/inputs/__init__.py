"""Readers of users' arguments."""
