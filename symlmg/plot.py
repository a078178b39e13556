"""Values, policies and trajectories on Matplotlib axes. Each function returns the axes. Needs the ``plot`` extra."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .errors import InputError
from .fields import FLOAT, Array
from .fields.matrices import read_matrix
from .fields.reading import read_vector
from .models.finite import FiniteSystem

Bounds = Sequence[Sequence[float]] | None


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def _draw(
    function: Callable[[Array], Array],
    owner: Any,
    bounds: Bounds,
    on: Any,
    at: Any,
    ax: Any,
    count: int,
    label: str,
    style: dict[str, Any],
) -> Any:
    """``owner`` gives the number of states, and the default bounds if it is on a grid."""
    mesh = getattr(owner, "mesh", None) or getattr(getattr(owner, "system", None), "mesh", None)
    dim = len(mesh.axes) if mesh else getattr(owner, "dim", None)
    if bounds is None:
        if mesh is None:
            raise InputError("bounds is missing; give (low, high) for each of the one or two coordinates to draw.")
        bounds = [mesh.axes[i][[0, -1]] for i in (on or range(min(2, len(mesh.axes))))]
    ends = FLOAT.array(read_matrix(bounds, "bounds", None, 2))
    on = list(on or range(len(ends)))
    if len(ends) > 2 or len(on) != len(ends):
        raise InputError("bounds and on must name the same one or two coordinates.")
    base = np.zeros(dim or len(ends)) if at is None else FLOAT.array(read_vector(at, "at", dim))
    lines = [np.linspace(low, high, count * (3 if len(ends) == 1 else 1)) for low, high in ends]
    points = np.tile(base, (*map(len, lines), 1))
    points[..., on] = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1)
    values, ax = function(points), _axes(ax)
    if len(lines) == 1:
        ax.plot(lines[0], values, **style)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=label)
    else:
        image = ax.contourf(*lines, values.T, **({"levels": 24} | style))
        ax.figure.colorbar(image, ax=ax, label=label)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=f"$x_{{{on[1]}}}$")
    return ax


def value(
    function: Any, bounds: Bounds = None, *, t: int = 0, on: Any = None, at: Any = None, ax: Any = None, **style: Any
) -> Any:
    """A solution's value at step ``t``, or any function of the state: a curve in one coordinate, contours in two.

    ``bounds`` has one ``(low, high)`` for each coordinate in ``on``; the other coordinates are those of ``at``.
    """
    label = "value" if hasattr(function, "value") else ""
    function = getattr(function, "value", function)
    if not callable(function) and not (isinstance(function, np.ndarray) and function.ndim == 1):
        function = function[t]
    if not callable(function):
        ax = _axes(ax)
        ax.plot(FLOAT.array(function).ravel(), **({"marker": "o"} | style))
        ax.set(xlabel="state", ylabel=label)
        return ax
    return _draw(function, function, bounds, on, at, ax, 160, label, style)


def policy(
    policy: Any,
    bounds: Bounds = None,
    *,
    t: int = 0,
    control: int = 0,
    statistic: str = "mode",
    on: Any = None,
    at: Any = None,
    ax: Any = None,
    **style: Any,
) -> Any:
    """One ``control`` of a policy's "mode" or "mean", drawn as ``value`` draws."""
    if statistic not in ("mode", "mean"):
        raise InputError(f"statistic is {statistic!r}; give 'mode' or 'mean'.")
    policy = getattr(policy, "policy", policy)
    method = getattr(policy, statistic, policy)
    if isinstance(system := getattr(policy, "system", None), FiniteSystem):
        style.setdefault("linestyle", "")
        ax = value(method(np.arange(system.size), t), ax=ax, **style)
        ax.set(ylabel="action")
        return ax
    label = f"$u_{{{control}}}$"
    return _draw(lambda points: method(points, t)[..., control], policy, bounds, on, at, ax, 60, label, style)


def trajectories(states: Any, *, on: Any = None, ax: Any = None, **style: Any) -> Any:
    """Paths in the two coordinates ``on``, with a dot at each start; or one coordinate against time."""
    states = FLOAT.array(getattr(states, "states", states))
    states = states.reshape(len(states), -1, states.shape[-1] if states.ndim > 1 else 1)
    on, ax = list(on or range(min(2, states.shape[-1]))), _axes(ax)
    style = {"color": "C3", "linewidth": 1.2} | style
    label = style.pop("label", None)
    if len(on) == 1:
        lines = ax.plot(states[..., on[0]], **style)
        ax.set(xlabel="step", ylabel=f"$x_{{{on[0]}}}$")
    else:
        lines = ax.plot(states[..., on[0]], states[..., on[1]], **style)
        ax.plot(states[0, :, on[0]], states[0, :, on[1]], "o", color=style["color"], markersize=4)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=f"$x_{{{on[1]}}}$")
    lines[0].set_label(label)
    return ax
