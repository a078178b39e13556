"""Affine feedback laws with the least expected cost."""
