"""Inverse control: costs from recorded behaviour."""
