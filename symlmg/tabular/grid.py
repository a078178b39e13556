"""Continuous systems as finite ones: each next state is shared out among the corners of its cell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.reading import read_floats
from symlmg.inputs.types import Numbers
from symlmg.models.finite import Tabular
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import Dynamics, System
from symlmg.progress import progress

from .factored import check_entries, mixture, multiplied, product_of
from .interpolation import Mesh
from .spacing import log_volumes
from .tilting import soft_expectation

#: Entries made at a time.
CHUNK = 1_000_000
#: A state is followed this many deviations of the noise past an edge, on at most this many nodes.
MARGIN, MARGIN_NODES = 3.5, 10


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Grid(Tabular):
    """A continuous system on a rectangular grid.

    Parameters
    ----------
    system : a ``LinearSystem``, a ``NonlinearSystem``, or a function ``f(x, u)`` of arrays (count, n) and (count, m)
    axes : for each state, ``(low, high, count)`` or an array of nodes, in the order that tables will have
    controls : (actions, m) or (actions,) controls to choose among. By default they span the passive policy. A Gaussian
        passive policy weights each by the volume that it stands for, so they may be uneven, in any order, or repeated
    periodic : the axes that wrap around; the others clamp next states to their ends
    noise : the covariance of additive noise, for a plain function

    Examples
    --------
    >>> import symlmg as sl
    >>> grid = sl.Grid(lambda x, u: x + u, [(0, 1, 11)], controls=[-0.1, 0.1])
    >>> grid.shape, grid.points.shape, grid.actions
    ((11,), (11, 1), 2)
    """

    system: Any
    axes: Mesh
    controls: Any
    periodic: Any
    noise: Array | None

    def __init__(
        self,
        system: Dynamics,
        axes: Sequence[Numbers] | Mesh,
        controls: Numbers | None = None,
        *,
        periodic: Numbers | set[int] = (),
        noise: Numbers | None = None,
    ) -> None:
        mesh = axes if isinstance(axes, Mesh) else Mesh.read(axes, periodic)
        n = len(mesh.axes)
        if (
            not (callable(system) or isinstance(system, System))
            or getattr(system, "dim", n) != n
            or isinstance(system, Tabular)
        ):
            raise InputError(f"system must be a continuous system or a function f(x, u), with the grid's {n} states.")
        if getattr(system, "lengths", None):
            raise InputError("system varies in time; a Grid needs constant dynamics.")
        require_numbers("A Grid", system)
        cov = None if noise is None else read_covariance(noise, "noise", n)
        self._set(system=system, axes=mesh, controls=None, periodic=periodic, noise=cov)
        if controls is not None:
            rows = read_floats(controls, "controls")
            rows = rows.reshape(-1, 1) if rows.ndim < 2 else rows
            if rows.shape[1:] != (getattr(system, "control_dim", rows.shape[1]),) or not rows.size:
                raise InputError(f"controls has shape {rows.shape}; give one row for each action.")
            self._set(controls=rows)
            check_entries(self.size * self.actions * 2**n // 4)

    def _shown(self) -> list[tuple[str, Any]]:
        return [("shape", self.shape), ("actions", None if self.controls is None else self.actions)]

    @cached_property
    def kind(self) -> Kind:
        return Kind.FLOAT

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return frozenset()

    @property
    def mesh(self) -> Mesh:
        return self.axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mesh.shape

    @property
    def points(self) -> Array:
        """The nodes, one in each row."""
        return self.mesh.points

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def actions(self) -> int:
        if self.controls is None:
            raise InputError("The Grid has no controls; give Grid(system, axes, controls).")
        return len(self.controls)

    @cached_property
    def log_volumes(self) -> Array:
        return log_volumes(self.controls)

    def outcomes(self, x: Array) -> tuple[Array, Array]:
        """Next states (states, actions, outcomes, n) before additive noise, and each outcome's probability."""
        shape = (len(x), self.actions, 1, x.shape[1])
        x, u = np.repeat(x, self.actions, axis=0), np.tile(self.controls, (len(x), 1))
        following = self.system.step(x, u) if isinstance(self.system, System) else self.system(x, u)
        following = read_floats(following, "What system returned", allow="nan inf")
        if following.shape != x.shape and not (x.shape[1] == 1 and following.shape == (len(x),)):
            raise InputError(f"system returned shape {following.shape} for states of shape {x.shape}; return the same.")
        if np.isnan(following).any():
            at = np.isnan(following.reshape(x.shape)).any(axis=1).argmax()
            raise InputError(f"system returned NaN for the state {x[at]} and the control {u[at]}; correct it.")
        following, chances = following.reshape(shape), np.ones(1)
        for form in self.system.scaled_forms(FLOAT) if isinstance(self.system, LinearSystem) else ():
            nodes, weights = _normal_nodes(5)
            direction = (form[:, 0] + np.hstack([x, u]) @ form[:, 1:].T).reshape(shape)
            following = np.concatenate([following + node * direction for node in nodes], axis=2)
            chances = np.outer(weights, chances).ravel()
        return following, chances

    def pieces(self, count: int) -> Iterator[slice]:
        size = 1 + CHUNK // (self.actions * 2 ** len(self.shape))
        return progress((slice(at, at + size) for at in range(0, count, size)), "grid", -(-count // size))

    def _noise_components(self) -> list[tuple[float, Array, Array]]:
        """The chance, shift and covariance of each Gaussian. The system's own step has added their common mean."""
        n = len(self.shape)
        extra = np.zeros((n, n)) if self.noise is None else FLOAT.array(self.noise)
        if isinstance(self.system, LinearSystem):
            center = self.system.noise_moments(FLOAT)[0]
            return [(p, mean - center, cov + extra) for p, mean, cov in self.system.noise_components(FLOAT) if p]
        own = getattr(self.system, "noise", None)
        return [(1.0, np.zeros(n), extra if own is None else extra + FLOAT.array(own))]

    @cached_property
    def _padded(self) -> Mesh:
        """Where a state lies before additive noise. Clamping it to an edge by then would let too much noise back in."""
        reaches = [abs(shift) + MARGIN * np.sqrt(np.diagonal(cov)) for _, shift, cov in self._noise_components()]
        return self.mesh.padded(np.max(reaches, axis=0), MARGIN_NODES)

    def _gaussian_factors(self, shift: Array, cov: Array) -> list[Any]:
        cell = np.array([np.diff(nodes).min() for nodes, _ in self.mesh.rising])
        factors = [self._padded.shifts(shift[None], np.ones(1))] if shift.any() else []
        for direction in square_root(cov).T:
            nodes, weights = _normal_nodes(int(min(3 + 8 * abs(direction / cell).max(), 81)))
            factors.append(self._padded.shifts(nodes[:, None] * direction, weights))
        return factors

    @cached_property
    def blur(self) -> tuple[Any, ...]:
        """Additive noise, as the factors of a matrix from the padded mesh to the nodes."""
        chances, shifts, covs = zip(*self._noise_components())
        chains = list(map(self._gaussian_factors, shifts, covs))
        factors = chains[0] if len(chains) == 1 else mixture(chances, chains, len(self._padded.points))
        if self._padded.shape != self.shape:
            factors[-1] = factors[-1] @ self.mesh.matrix(self._padded.points[:, None], np.ones(1))
        return tuple(factors)

    def blurred(self, value: Array, tilt: float = 0.0) -> Array:
        """The value before additive noise, in the sense of ``soft_expectation``."""
        return soft_expectation(product_of(self.blur), value, tilt) if self.blur else value

    def chain(self, policy: Array, field: Field = FLOAT) -> Any:
        return multiplied(self.operator(policy))

    def operator(self, policy: Array, field: Field = FLOAT) -> Any:
        rows = []
        for piece in self.pieces(self.size):
            following, chances = self.outcomes(self.points[piece])
            shares = (policy[piece, :, None] * chances).reshape(len(following), -1)
            rows.append(self._padded.matrix(following.reshape(*shares.shape, -1), shares))
            check_entries(sum(part.nnz for part in rows))
        return product_of([sparse.vstack(rows, format="csr"), *self.blur])

    @cached_property
    def moves(self) -> Any:
        """The transitions before additive noise, with a row for each state and then each action."""
        check_entries(self.size * self.actions * 2 ** len(self.shape))
        return sparse.vstack([self.moves_from(self.points[piece]) for piece in self.pieces(self.size)], format="csr")

    def moves_from(self, x: Array) -> Any:
        """The same from any states."""
        following, chances = self.outcomes(x)
        return self._padded.matrix(following.reshape(-1, *following.shape[2:]), chances)

    def action_values(self, value: Array, field: Field = FLOAT) -> Array:
        return (self.moves @ self.blurred(value)).reshape(self.size, self.actions)

    def chosen(self, actions: Array, states: Array | None = None) -> Any:
        states = np.arange(self.size) if states is None else states
        return product_of([self.moves[states * self.actions + actions], *self.blur])


def _normal_nodes(count: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes when there are few; otherwise even ones, which leave no cell between them unvisited."""
    if count < 12:
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    else:
        nodes = np.linspace(-5, 5, count)
        weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()
