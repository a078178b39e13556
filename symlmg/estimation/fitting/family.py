"""A system and a prior that hold symbols, as a function from coordinates to jets of float matrices."""

from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.estimation.diffuse import read_prior_cov
from symlmg.estimation.readings import read_means
from symlmg.estimation.stationary import first_move, is_stationary, wandering
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.covariances import propagated
from symlmg.models.discretisation import flow_and_noise
from symlmg.models.linear import LinearSystem, SampledSystem

from .coordinates import Entries

#: A jet by the name of its part. Those of the system have an axis for time after the jet's own.
Parts = dict[str, Array]

AXES = {"A": 2, "B": 2, "drift": 1, "noise": 2, "C": 2, "sensor_noise": 2, "cross_noise": 2}
#: The square of this step is far below rounding, so the imaginary part of a smooth function is its exact derivative.
IMAGINARY = 2.0**-200
#: A correlation matrix may have a negative eigenvalue of this size, by rounding.
SLACK = 1e-12


def _complex(jet: Array) -> Array:
    return jet[0] + jet[1:] * (1j * IMAGINARY)


def _jet(values: Array) -> Array:
    return np.concatenate([values[:1].real, values.imag / IMAGINARY])


class Family:
    def __init__(self, system: LinearSystem, mean: Any, cov: Any, series: int | None) -> None:
        # A sampled system is sampled again in floats, which needs no formulas and never divides zero by zero.
        model, self.dt = system, None
        if isinstance(system, SampledSystem) and not symbols_in(system.dt):
            model, self.dt = system.model, FLOAT.array(system.dt).reshape(-1)
        self.n, self.p, self.m = n, p, m = model.dim, model.C.shape[-2], model.control_dim
        self.given = {name: array for name in AXES if (array := getattr(model, name)) is not None}
        self.stationary_mean, self.stationary_cov = is_stationary(mean, "mean"), is_stationary(cov, "cov")
        cov, self.is_open = read_prior_cov(0 if self.stationary_cov else cov, n)
        parts = {"B": np.zeros((1, n, m)), "drift": np.zeros((1, n))}
        parts |= {"noise": np.zeros((1, n, n)), "sensor_noise": np.zeros((1, p, p))}
        parts |= {name: array if array.ndim > AXES[name] else array[None] for name, array in self.given.items()}
        parts |= {"mean": np.zeros((1, n)) if self.stationary_mean else read_means(mean, n, series), "cov": cov[None]}
        self.entries = Entries(parts)
        self.parameters = self.entries.parameters
        self.symbolic = frozenset().union(*(parameter.parts for parameter in self.parameters))
        self.signs = np.array([parameter.sign for parameter in self.parameters])
        self.is_correlated = "cross_noise" in parts
        self._full = {name for name in self.symbolic if parts[name].ndim == 3 and np.triu(parts[name] != 0, 1).any()}
        if self.stationary_mean or self.stationary_cov:
            self._find_settled_states(parts["A"])
        #: The diffuse likelihood is infinite at values that hide a state from the first readings.
        self.may_have_poles = bool(self.is_open.any()) and not self.symbolic.isdisjoint({"A", "C"})

    def _find_settled_states(self, A: Array) -> None:
        self._first = first_move(A) if self.dt is None else int((self.dt > 0).argmax())
        step = self._first if self.dt is None else 0
        is_fixed = ~self.entries.holds_symbols("A")[step]
        A = FLOAT.array(np.where(is_fixed, A[step], 0))
        if self.dt is not None:
            A = flow_and_noise(A, 0 * A, self.dt[self._first], FLOAT)[0]
        is_open = wandering(A, is_fixed)
        self._settled = np.flatnonzero(~is_open)
        if self.stationary_cov:
            self.is_open = is_open

    def covariances(self, typed: Parts) -> list[Array]:
        """The stacks that hold symbols, and must be covariances."""
        names = [name for name in ("noise", "sensor_noise", "cov") if name in self.symbolic]
        return [typed[name] for name in names] + ([self.joint_noise(typed)] if self.is_correlated else [])

    def is_sound(self, typed: Parts) -> bool:
        is_diagonal = not self.is_correlated and self._full.isdisjoint({"noise", "sensor_noise", "cov"})
        for jet in self.covariances(typed):
            variances = jet[0].diagonal(0, 1, 2)
            if not variances.min() >= 0:
                return False
            if not is_diagonal:
                units = np.sqrt(variances) + 1e-150
                correlations = jet[0] / units[:, None] / units[:, :, None]
                if not (abs(correlations).max() < 2 and np.linalg.eigvalsh(correlations).min() > -SLACK):
                    return False
        return True

    def completed(self, typed: Parts) -> Parts | None:
        """The parts in discrete time, with their prior. None if they overflow, or are not stationary as asked."""
        try:
            parts = typed if self.dt is None else typed | self._sampled(typed, self.dt)
        except IllPosedError:
            return None
        if not (self.stationary_mean or self.stationary_cov) or not len(self._settled):
            return parts
        A, W, drift = (parts[name][:, min(self._first, parts[name].shape[1] - 1)] for name in ("A", "noise", "drift"))
        block = slice(None), self._settled[:, None], self._settled
        if (limits := _limits(_complex(A[block]), _complex(drift[:, self._settled]), _complex(W[block]))) is None:
            return None
        mean, cov = parts["mean"].copy(), parts["cov"].copy()
        if self.stationary_mean:
            mean[:, 0, self._settled] = _jet(limits[0])
        if self.stationary_cov:
            cov[:, 0][block] = _jet(limits[1])
        return parts | {"mean": mean, "cov": cov}

    def _sampled(self, typed: Parts, dt: Array) -> Parts:
        n, intensity = self.n, typed["noise"][:, 0]
        generator = np.zeros((len(intensity), n + self.m + 1, n + self.m + 1))
        generator[:, :n] = np.concatenate([typed["A"], typed["B"], typed["drift"][..., None]], axis=-1)[:, 0]
        lengths, places = np.unique(dt, return_inverse=True)
        sampled = flow_and_noise(_complex(generator), _complex(intensity), lengths[:, None, None, None], FLOAT)
        flow, noise = (_jet(part.swapaxes(0, 1))[:, places, :n] for part in sampled)
        return {"A": flow[..., :n], "B": flow[..., n:-1], "drift": flow[..., -1], "noise": noise}

    def joint_noise(self, parts: Parts) -> Array:
        V, W, p = parts["sensor_noise"], parts["noise"], self.p
        blocks = [(V, slice(p), slice(p)), (W, slice(p, None), slice(p, None))]
        if self.is_correlated:
            S = parts["cross_noise"]
            blocks += [(S, slice(p, None), slice(p)), (S.mT, slice(p), slice(p, None))]
        return _joined(blocks, p + self.n, p + self.n)

    def joint_map(self, parts: Parts) -> Array:
        n, p, states = self.n, self.p, slice(self.p, None)
        blocks = [(parts["C"], slice(p), slice(n)), (parts["A"], states, slice(n))]
        blocks += [(parts["drift"][..., None], states, slice(n, n + 1)), (parts["B"], states, slice(n + 1, None))]
        return _joined(blocks, p + n, n + 1 + self.m)

    def system(self, parts: Parts) -> LinearSystem:
        """With its parts constant, or varying in time, as they were given."""
        sampled = () if self.dt is None or len(self.dt) == 1 else ("A", "B", "drift", "noise")
        varies = {name: array.ndim > AXES[name] or name in sampled for name, array in self.given.items()}
        arrays: dict[str, Any] = {name: parts[name][0] if varies[name] else parts[name][0, 0] for name in varies}
        return LinearSystem(**arrays)


def _joined(blocks: list[tuple[Array, slice, slice]], rows: int, columns: int) -> Array:
    """A stack that is one step short, as dynamics may be, repeats its last step, which is never used."""
    steps = max(jet.shape[1] for jet, _, _ in blocks)
    joint = np.zeros((len(blocks[0][0]), steps, rows, columns), blocks[0][0].dtype)
    for jet, down, across in blocks:
        is_short = 1 < jet.shape[1] < steps
        joint[..., down, across] = np.concatenate([jet, jet[:, -1:]], axis=1) if is_short else jet
    return joint


def _limits(A: Array, mean: Array, cov: Array) -> tuple[Array, Array] | None:
    """The mean and covariance after ever more steps, from those after one. Doubling holds for complex steps too."""
    mean, units = mean[..., None], abs(A.real[0]) + np.eye(A.shape[-1])
    for _ in range(15):
        for _ in range(3):
            mean, cov, A = mean + A @ mean, cov + A @ cov @ A.mT, A @ A
        units = np.maximum(units, sizes := abs(A.real[0]))
        if (sizes <= 1e-20 * units).all() and np.isfinite(units).all():
            return (mean + A @ mean)[..., 0], propagated(A, cov, cov)
    return None
