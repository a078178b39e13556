"""Values, policies, paths and regions on Matplotlib axes, which each function returns. Needs the ``plot`` extra."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import numpy as np

from symlmg.libraries import Duck

from .algebra.gausspoly import GaussPoly
from .errors import InputError
from .fields import Array
from .inputs.matrices import read_covariance, read_matrix
from .inputs.reading import read_choice, read_count, read_float, read_floats, read_vector
from .inputs.types import Numbers, StateFunction
from .models.finite import FiniteSystem
from .models.protocols import HasPolicy, Policy
from .models.rollouts import Rollouts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: One ``(low, high)`` for each coordinate that is drawn.
Ranges = Numbers | None


@runtime_checkable
class HasValue(Protocol, metaclass=Duck):
    @property
    def value(self) -> object: ...


class HasStates(Protocol):
    @property
    def states(self) -> Array: ...


class HasCovariances(HasStates, Protocol):
    @property
    def covariances(self) -> Array: ...


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('Plots need Matplotlib; run pip install "symlmg[plot]".', name=error.name) from error
    return pyplot.gca()


def _styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Matplotlib's short names, such as ``lw``, replace the defaults as its long ones do."""
    from matplotlib import cbook, lines

    return defaults | cbook.normalize_kwargs(style, lines.Line2D)


def _read_on(on: Any, dim: int) -> list[int]:
    """The one or two coordinates to draw; by default, the first."""
    chosen = list(range(min(2, dim))) if on is None else read_vector(on, "on").tolist()
    if len(chosen) > 2 or len(set(chosen)) < len(chosen) or not all(i in range(-dim, dim) for i in chosen):
        raise InputError(f"on is {on!r}; give one or two different coordinates from 0 to {dim - 1}.")
    return [int(i) % dim for i in chosen]


def _draw(
    function: Callable[[Array], Array],
    owner: Any,
    bounds: Ranges,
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
        bounds = [mesh.axes[i][[0, -1]] for i in _read_on(on, len(mesh.axes))]
    ends = read_floats(read_matrix(bounds, "bounds", None, 2), "bounds")
    base = np.zeros(dim or len(ends)) if at is None else read_floats(read_vector(at, "at", dim), "at")
    on = _read_on(on, len(base))[: len(ends) if on is None else None]
    if len(on) != len(ends):
        raise InputError("bounds and on must name the same one or two coordinates.")
    lines = [np.linspace(low, high, count * (3 if len(ends) == 1 else 1)) for low, high in ends]
    points = np.tile(base, (*map(len, lines), 1))
    points[..., on] = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1)
    values, ax = read_floats(function(points), "The function drawn", allow="nan inf"), _axes(ax)
    if values.shape not in (points.shape[:-1], (*points.shape[:-1], 1)):
        raise InputError(f"The function gave shape {values.shape} for points {points.shape}; give one number for each.")
    values = values.reshape(points.shape[:-1])
    if len(lines) == 1:
        ax.plot(lines[0], values, **style)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=label)
    else:
        image = ax.contourf(*lines, values.T, **({"levels": 24} | style))
        ax.figure.colorbar(image, ax=ax, label=label)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=f"$x_{{{on[1]}}}$")
    return ax


def _at_step(functions: Any, t: int) -> Any:
    if not isinstance(functions, Sequence | np.ndarray) or not np.iterable(functions):
        raise InputError(f"function is {functions!r}; give a solution, or a function of the state.")
    return functions[read_count(t, "t", least=-len(functions), most=len(functions) - 1)]


def value(
    function: HasValue | StateFunction | Sequence[StateFunction] | Numbers,
    bounds: Ranges = None,
    *,
    t: int = 0,
    on: Numbers | None = None,
    at: Numbers | None = None,
    ax: "Axes | None" = None,
    **style: object,
) -> "Axes":
    """Draw a solution's value at step ``t``, or any ``function`` of the state: a curve, or contours in two coordinates.

    ``bounds`` has one ``(low, high)`` for each coordinate in ``on``; the other coordinates are those of ``at`` (n,).
    ``style`` goes to Matplotlib. The result is ``ax``, by default the current axes.

    >>> import symlmg as sl
    >>> from matplotlib.figure import Figure
    >>> sl.plot.value(sl.gaussian(0, cov=1), [(-3, 3)], ax=Figure().subplots()).get_xlabel()
    '$x_{0}$'
    """
    label = "value" if isinstance(function, HasValue) else ""
    drawn: Any = function.value if isinstance(function, HasValue) else function
    if not callable(drawn) and not (isinstance(drawn, np.ndarray) and drawn.ndim == 1):
        drawn = _at_step(drawn, t)
    if not callable(drawn):
        if not (bounds is None and on is None and at is None):
            raise InputError("bounds, on and at have no meaning for numbered states; leave them out.")
        ax = _axes(ax)
        ax.plot(read_floats(drawn, "function", allow="nan inf").ravel(), **_styled(style, marker="o"))
        ax.set(xlabel="state", ylabel=label)
        return ax
    return _draw(drawn, drawn, bounds, on, at, ax, 160, label, style)


def policy(
    policy: HasPolicy | Policy,
    bounds: Ranges = None,
    *,
    t: int = 0,
    control: int = 0,
    statistic: Literal["mode", "mean"] = "mode",
    on: Numbers | None = None,
    at: Numbers | None = None,
    ax: "Axes | None" = None,
    **style: object,
) -> "Axes":
    """Draw one ``control`` of a ``policy`` at step ``t``. ``statistic`` is its "mode" or its "mean".

    ``bounds``, ``on``, ``at``, ``ax``, ``style`` and the result are those of ``value``.

    >>> import symlmg as sl
    >>> from matplotlib.figure import Figure
    >>> sl.plot.policy(sl.GaussianPolicy(0, K=2), [(-3, 3)], ax=Figure().subplots()).get_ylabel()
    '$u_{0}$'
    """
    law = policy.policy if isinstance(policy, HasPolicy) else policy
    method = getattr(law, read_choice(statistic, "statistic", ("mode", "mean")), law)
    if not callable(method):
        raise InputError(f"policy is a {type(policy).__name__}; give a solution, its policy, or a function (x, t).")
    if isinstance(system := getattr(law, "system", None), FiniteSystem):
        read_count(control, "control", most=0)
        actions = method(np.arange(system.size), t)
        ax = value(actions, bounds, on=on, at=at, ax=ax, **_styled(style, linestyle=""))
        ax.set(ylabel="action")
        return ax

    def chosen(points: Array) -> Array:
        controls = np.asarray(method(points, t))
        controls = controls[..., None] if controls.ndim < points.ndim else controls
        return controls[..., read_count(control, "control", least=-controls.shape[-1], most=controls.shape[-1] - 1)]

    return _draw(chosen, law, bounds, on, at, ax, 60, f"$u_{{{control}}}$", style)


def trajectories(
    states: HasStates | Numbers, *, on: Numbers | None = None, ax: "Axes | None" = None, **style: object
) -> "Axes":
    """Draw ``states`` (steps, ..., n) as paths in the two coordinates ``on``, or one coordinate against time.

    A plan or a simulation stands for its states. ``ax``, ``style`` and the result are those of ``value``.

    >>> import symlmg as sl
    >>> from matplotlib.figure import Figure
    >>> sl.plot.trajectories([3, 2, 1], ax=Figure().subplots()).get_xlabel()
    'step'
    """
    numbered = isinstance(states, Rollouts) and states.states.ndim == 1 + len(states.batch)
    states = read_floats(getattr(states, "states", states), "states", allow="nan inf")
    if not states.ndim or not states.size:
        raise InputError(f"states has shape {states.shape}; give one row for each step.")
    states = states.reshape(len(states), -1, 1 if numbered or states.ndim == 1 else states.shape[-1])
    on, ax = _read_on(on, states.shape[-1]), _axes(ax)
    options = _styled(style, color="C3", linewidth=1.2)
    label = options.pop("label", None)
    if len(on) == 1:
        lines = ax.plot(states[..., on[0]], **options)
        ax.set(xlabel="step", ylabel=f"$x_{{{on[0]}}}$")
    else:
        lines = ax.plot(states[..., on[0]], states[..., on[1]], **options)
        ax.plot(states[0, :, on[0]], states[0, :, on[1]], "o", color=options["color"], markersize=4)
        ax.set(xlabel=f"$x_{{{on[0]}}}$", ylabel=f"$x_{{{on[1]}}}$")
    lines[0].set_label(label)
    return ax


def _read_plane(on: Any, dim: int) -> list[int]:
    if len(plane := _read_on(on, dim)) != 2:
        raise InputError(f"on is {on!r}, of {dim} coordinates; give the two that span the picture.")
    return plane


def regions(
    regions: GaussPoly | Sequence[GaussPoly],
    bounds: Ranges = None,
    *,
    on: Numbers | None = None,
    at: Numbers | None = None,
    ax: "Axes | None" = None,
    **style: object,
) -> "Axes":
    """Fill in ``regions``, such as ``box`` and ``polygon`` make. An uncertain one is drawn at its mean place.

    By default the ``bounds`` take in their corners and all that is drawn so far. ``on``, ``at``, ``ax``, ``style`` and
    the result are those of ``value``.

    >>> import symlmg as sl
    >>> from matplotlib.figure import Figure
    >>> len(sl.plot.regions([sl.box([0, 0], [1, 2]), sl.halfspace([1, 0], 3)], ax=Figure().subplots()).patches)
    2
    """
    listed, ax = regions if isinstance(regions, Sequence) else [regions], _axes(ax)
    from matplotlib.patches import Polygon

    from .planning.risk.pieces import convex_pieces, outline

    if not all(isinstance(region, GaussPoly) and not region.free_symbols for region in listed):
        raise InputError("regions must be a region or a list of them, in numbers; give symbols values with subs.")
    sections = []
    for region in listed:
        plane = _read_plane(on, region.dim)
        base = np.zeros(region.dim) if at is None else read_floats(read_vector(at, "at", region.dim), "at").copy()
        base[plane] = 0
        for gaps, _ in convex_pieces(region, "regions"):
            sections.append(np.column_stack([gaps[:, 0] + gaps[:, 1:] @ base, gaps[:, 1:][:, plane]]))
        ax.set(xlabel=f"$x_{{{plane[0]}}}$", ylabel=f"$x_{{{plane[1]}}}$")
    if bounds is None:
        far = 1e4 * max((abs(section[:, 0]).max() for section in sections), default=0) or 1.0
        corners = [np.zeros((0, 2)), *(outline(section, np.array([[-far, far]] * 2)) for section in sections)]
        feet = [
            -face[0] * face[1:] / (face[1:] @ face[1:])
            for own in sections
            if len(own) < 3
            for face in own
            if face[1:].any()
        ]
        points = np.vstack([*corners, *feet, ax.dataLim.get_points()])
        if not len(points := points[(abs(points) < far / 2).all(axis=1)]):
            points = np.array([[-far, -far], [far, far]]) / 1e4
        margin = 0.1 * np.ptp(points, axis=0).max() or 1.0
        bounds = np.column_stack([points.min(axis=0) - margin, points.max(axis=0) + margin])
    window = read_floats(read_matrix(bounds, "bounds", 2, 2), "bounds")
    options: dict[str, Any] = {"color": "0.35", "linewidth": 0.5} | style
    for shape in (outline(section, window) for section in sections):
        if len(shape):
            ax.add_patch(Polygon(shape, **options))
            options.pop("label", None)
    ax.autoscale_view()
    return ax


def ellipses(
    states: HasCovariances | Numbers,
    covariances: Numbers | None = None,
    *,
    deviations: float = 2,
    every: int = 1,
    on: Numbers | None = None,
    ax: "Axes | None" = None,
    **style: object,
) -> "Axes":
    """Draw ``covariances`` (steps, n, n) about ``states`` (steps, n), at so many ``deviations``, ``every`` few steps.

    A plan stands for both. ``on``, ``ax``, ``style`` and the result are those of ``value``.

    >>> import symlmg as sl
    >>> from matplotlib.figure import Figure
    >>> len(sl.plot.ellipses([[0, 0], [3, 0]], [[1, 0], [0, 2]], ax=Figure().subplots()).lines)
    2
    """
    if (covariances := getattr(states, "covariances", None) if covariances is None else covariances) is None:
        raise InputError("covariances is missing; give one for each state, or give a plan as states.")
    means = np.atleast_2d(read_floats(getattr(states, "states", states), "states"))
    covs = read_floats(read_covariance(covariances, "covariances", means.shape[-1], varying=True), "covariances")
    if means.ndim > 2 or covs.shape[:-2] not in ((), means.shape[:1]):
        raise InputError(f"covariances has shape {covs.shape} and states {means.shape}; give one for each row.")
    plane, ax, angles = _read_plane(on, means.shape[1]), _axes(ax), np.linspace(0, 2 * np.pi, 65)
    variances, axes = np.linalg.eigh(covs[..., plane, :][..., plane])
    circle = read_float(deviations, "deviations", above=0) * np.array([np.cos(angles), np.sin(angles)])
    rings = means[:, plane, None] + axes * np.sqrt(variances.clip(0))[..., None, :] @ circle
    options = _styled(style, color="C0", linewidth=0.8)
    label = options.pop("label", None)
    ax.plot(*rings[:: read_count(every, "every", least=1)].transpose(1, 2, 0), **options)[0].set_label(label)
    ax.set(xlabel=f"$x_{{{plane[0]}}}$", ylabel=f"$x_{{{plane[1]}}}$")
    return ax
