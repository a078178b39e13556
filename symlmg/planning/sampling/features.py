"""Features of the state, with their expected next values: on a finite system, and on samples of a continuous one."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.hermite_rule import hermite_rule
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.matrices import read_covariance, read_matrix
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_floats, read_indices
from symlmg.inputs.returned import read_batch
from symlmg.inputs.types import Symbolic
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import System
from symlmg.tabular.mdp import pair_costs, read_action_costs

#: Gauss-Hermite nodes on each axis, for noise of rank one to six.
NODES = {1: 64, 2: 16, 3: 7, 4: 4, 5: 3, 6: 3}
#: Quasi-random nodes for noise of a higher rank.
SCATTERED_NODES = 1024


def _matrix(features: Any, x: Array) -> Array:
    """(states, features), from one function or a list of them."""
    if callable(features):
        columns = read_floats(features(x), "What features returned")
        if columns.ndim > 2 or columns.shape[:1] != (len(x),) or not columns.size:
            raise InputError(f"features returned shape {columns.shape} for {len(x)} states; return a row for each.")
        return columns.reshape(len(x), -1)
    if not isinstance(features, list | tuple) or not features or not all(map(callable, features)):
        raise InputError("features must be a function of the states, a list of functions, or on a table a matrix.")
    return read_floats(
        np.hstack([read_batch(f(x), "A feature", len(x), 1) for f in features]), "What features returned"
    )


class TableFeatures:
    def __init__(self, system: Any, cost: Any, features: Any, terminal: Array) -> None:
        if callable(features) or (isinstance(features, list | tuple) and all(map(callable, features))):
            self.table = _matrix(features, getattr(system, "points", np.arange(system.size)))
        else:
            self.table = read_matrix(read_floats(features, "features"), "features", system.size)
        self.system, self.costs = system, FLOAT.array(read_action_costs(system, cost, terminal))
        self.controls = getattr(system, "controls", np.arange(system.actions))
        self.expected = np.stack([system.action_values(column) for column in self.table.T], axis=-1)

    def read(self, x: Any, name: str) -> tuple[Array, tuple[int, ...]]:
        indices = read_indices(x, name, self.system.size)
        return indices.ravel(), indices.shape

    def features(self, x: Array) -> Array:
        return self.table[x]

    def stage(self, x: Array) -> tuple[Array, Array]:
        """Each action's cost, and its expected features."""
        return self.costs[..., x, :], self.expected[x]


class SampledFeatures:
    def __init__(self, system: Any, cost: Any, features: Any, states: Any, controls: Any) -> None:
        if states is None or controls is None or not callable(cost):
            raise InputError(
                "A continuous system needs states= to fit at, controls= to choose among, and a function cost(x, u)."
            )
        if not (callable(system) or isinstance(system, System)) or getattr(system, "lengths", None):
            raise InputError("system must be a system or a function f(x, u), and must not vary in time.")
        if isinstance(system, Symbolic):
            require_numbers("fitted_value_iteration", system)
        controls = np.atleast_1d(read_floats(controls, "controls"))
        states = read_floats(states, "states")
        m = getattr(system, "control_dim", None) or (controls.shape[-1] if controls.ndim > 1 else 1)
        if not controls.size or controls.ndim > 2 or controls.size != len(controls) * m:
            raise InputError(f"controls has shape {controls.shape}; give one row of {m} for each action.")
        self.system, self.cost, self.basis = system, cost, features
        self.controls = controls.reshape(len(controls), -1)
        self.dim = getattr(system, "dim", np.shape(states)[-1] if np.ndim(states) > 1 else 1)
        #: The features averaged over the noise, where that takes no quadrature.
        self.smoothed = None
        if getattr(system, "noise", None) is None and getattr(system, "scaled_noise", None) is None:
            self.smoothed = features
        elif isinstance(system, LinearSystem) and system.is_gaussian and _are_closed_forms(features):
            self.smoothed = [f.propagate(cov=system.noise) for f in features]

    def read(self, x: Any, name: str) -> tuple[Array, tuple[int, ...]]:
        rows, shape = read_points(x, self.dim, name)
        return read_floats(rows, name), shape

    def features(self, x: Array) -> Array:
        return _matrix(self.basis, x)

    def stage(self, x: Array) -> tuple[Array, Array]:
        """Each control's cost, and its expected features."""
        states = np.repeat(x, len(self.controls), axis=0)
        controls = np.tile(self.controls, (len(x), 1))
        step = getattr(self.system, "step", self.system)
        means = read_batch(step(states, controls), "system", *states.shape)
        if self.smoothed is not None:
            expected = _matrix(self.smoothed, means)
        else:
            outcomes = _noise_outcomes(self.system, states, controls)
            expected = np.asarray(sum(chance * self.features(means + noise) for chance, noise in outcomes))
        return pair_costs(self.cost, x, self.controls), expected.reshape(len(x), len(self.controls), -1)


def _noise_outcomes(system: Any, x: Array, u: Array) -> Iterator[tuple[float, Array]]:
    """Quadrature weights, and the next states' distances from their means. Every control meets the same nodes."""
    if isinstance(system, LinearSystem):
        components, center = system.noise_components(FLOAT), system.noise_moments(FLOAT)[0]
        scaled = [form[:, 0] + np.hstack([x, u]) @ form[:, 1:].T for form in system.scaled_forms(FLOAT)]
    else:
        cov = FLOAT.array(read_covariance(system.noise, "system.noise", x.shape[1]))
        components = [(1.0, np.zeros(len(cov)), cov)]
        center = np.zeros(len(cov))
        scaled = []
    for chance, mean, cov in components:
        directions = [*square_root(cov).T, *scaled]
        for node, weight in zip(*_normal_rule(len(directions))):
            yield chance * weight, mean - center + sum(z * direction for z, direction in zip(node, directions))


@cache
def _normal_rule(rank: int) -> tuple[Array, Array]:
    """Nodes and weights for ``N(0, I)``. They are exact for polynomials up to degree five; above rank six, three."""
    if rank > max(NODES):
        from scipy.stats import qmc

        half = qmc.MultivariateNormalQMC(np.zeros(rank), seed=0).random(
            max(SCATTERED_NODES // 2, 2 ** rank.bit_length())
        )
        whitened = np.linalg.qr(half)[0] * np.sqrt(len(half))
        return np.vstack([whitened, -whitened]), np.full(2 * len(half), 0.5 / len(half))
    return hermite_rule(NODES.get(rank, 1), rank)


def _are_closed_forms(features: Any) -> bool:
    return isinstance(features, list | tuple) and all(isinstance(f, GaussPoly) for f in features)
