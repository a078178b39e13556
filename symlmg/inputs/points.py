"""States and controls, one or a batch."""

from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.symbols import require_numbers

from .reading import read_array


def read_points(points: Any, dim: int, name: str = "points") -> tuple[Array, tuple[int, ...]]:
    """Points as rows, and the shape of their batch. Arrays of plain numbers are not copied or converted."""
    if type(points) is not np.ndarray or points.dtype.kind not in "fiu":
        points = read_array(points, name, allow="nan inf", copy=False)
    if points.ndim and points.shape[-1] == dim:
        return points.reshape(-1, dim), points.shape[:-1]
    if dim == 1:
        return points.reshape(-1, 1), points.shape
    if points.shape in ((dim, 1), (0,)):
        return points.reshape(-1, dim), () if points.size else (0,)
    hint = " Transpose it." if points.ndim == 2 and len(points) == dim else ""
    raise InputError(f"{name} has shape {points.shape}; its last axis must have the {dim} coordinates.{hint}")


def read_pairs(
    x: Any, u: Any, n: int, m: int, *, symbolic: bool = False, rounds: bool = True
) -> tuple[Array, Array, tuple[int, ...]]:
    """States and controls as matching rows, and the shape of their batch.

    They are floats, unless ``symbolic`` admits symbols, or nothing ``rounds`` them.
    """
    x, shape = read_points(x, n, "x")
    if not m and u is not None and read_array(u, "u").any():
        raise InputError("u is given, but the system has no controls; give it some, or pass None for u.")
    if m and u is None:
        raise InputError(f"u is None, but the system has {m} controls; give zeros for no control.")
    u, other = read_points(u, m, "u") if m else (np.zeros((1, 0), int), ())
    if shape != other:
        try:
            both = np.broadcast_shapes(shape, other)
        except ValueError:
            raise InputError(f"x is a batch of shape {shape} and u one of {other}; make them match.") from None
        count = int(np.prod(both))
        x = np.broadcast_to(x.reshape(*shape, n), (*both, n)).reshape(count, n)
        u, shape = np.broadcast_to(u.reshape(*other, m), (*both, m)).reshape(count, m), both
    if not rounds:
        return read_array(x, "x"), read_array(u, "u"), shape
    if object in (x.dtype, u.dtype):
        if symbolic and symbols_in(x, u):
            return x, u, shape
        require_numbers("Taking a step", x, u)
    return FLOAT.array(x), FLOAT.array(u), shape
