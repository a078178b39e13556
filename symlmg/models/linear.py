"""Linear dynamics with Gaussian noise."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, symbols_in
from symlmg.fields.covariances import propagated
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.any_size import MadeInAnySize, require_sized
from symlmg.inputs.durations import read_step
from symlmg.inputs.matrices import covariance_conditions, read_covariance, read_matrix, read_square
from symlmg.inputs.points import read_pairs
from symlmg.inputs.reading import read_array, read_rng, read_vector
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import MaybeNone, Numbers, Scalar, Seed, Symbolic, Values

from .criteria import at_step, varying
from .discretisation import nonzero_divisors, read_lengths, sampled
from .foreign import foreign_matrices
from .next_moments import Moments, covariances_for
from .noise import GaussianMixture, ScaledNoise
from .protocols import ForeignSystem
from .records import Model


@dataclass(frozen=True, eq=False, repr=False, init=False)
class LinearSystem(Model, MadeInAnySize):
    """``x+ = A x + B u + drift + w`` and ``y = C x + v``, in discrete time.

    Any matrix may have a leading axis for time. Entries may be SymPy expressions.

    Parameters
    ----------
    A : (n, n) array
    B : (n, m) array, or None for a system that is only observed
    noise : (n, n) covariance of ``w``, which may be singular; or a ``GaussianMixture``
    drift : (n,) array
    C : (p, n) array
    sensor_noise : (p, p) covariance of ``v``
    cross_noise : (n, p) covariance ``E[w v']`` of a reading's noise and the plant's in the step that follows it
    scaled_noise : a ``ScaledNoise`` or a list of them, for noise that grows with the state or the control

    >>> import symlmg as sl
    >>> sl.LinearSystem([[1, 0.1], [0, 1]], [0, 0.1]).step([0, 1], 2)
    array([0.1, 1.2])
    """

    A: Array
    B: Array | MaybeNone
    #: A covariance, or a ``GaussianMixture``.
    noise: Array | MaybeNone
    drift: Array | MaybeNone
    C: Array | MaybeNone
    sensor_noise: Array | MaybeNone
    cross_noise: Array | MaybeNone
    scaled_noise: tuple[ScaledNoise, ...] | None

    def __init__(
        self,
        A: Numbers,
        B: Numbers | None = None,
        *,
        noise: Numbers | GaussianMixture | None = None,
        drift: Numbers | None = None,
        C: Numbers | None = None,
        sensor_noise: Numbers | None = None,
        cross_noise: Numbers | None = None,
        scaled_noise: ScaledNoise | Sequence[ScaledNoise] | None = None,
    ) -> None:
        A = read_square(A, "A", varying=True)
        n = A.shape[-1]
        self._set(A=A, B=None if B is None else read_control_matrix(B, n, varying=True))
        if isinstance(noise, GaussianMixture):
            read_matrix(noise.means, "noise.means", None, n)
        elif noise is not None:
            noise = read_covariance(noise, "noise", n, varying=True)
        if drift is not None:
            drift = read_vector(drift, "drift", n, varying=True)
        if C is not None:
            C = read_array(C, "C")
            C = read_matrix(C.reshape(-1, 1) if n == 1 and C.ndim < 2 else C, "C", None, n, varying=True)
        if sensor_noise is not None:
            if C is None:
                raise InputError("sensor_noise is given without C; say what the sensors measure.")
            sensor_noise = read_covariance(sensor_noise, "sensor_noise", C.shape[-2], varying=True)
        if scaled_noise is not None:
            parts = scaled_noise if isinstance(scaled_noise, Sequence) else [scaled_noise]
            if not all(isinstance(part, ScaledNoise) for part in parts):
                raise InputError("scaled_noise must be ScaledNoise(state=..., control=...) or a list of them.")
            scaled_noise = tuple(part.sized(n, self.control_dim) for part in parts) or None
        self._set(noise=noise, drift=drift, C=C, sensor_noise=sensor_noise, scaled_noise=scaled_noise)
        self._set(cross_noise=None if cross_noise is None else self._read_cross_noise(cross_noise))

    def _read_cross_noise(self, cross_noise: Numbers) -> Array | None:
        """None if it is zero."""
        if self.C is None or not self.is_gaussian:
            raise InputError("cross_noise needs sensors and one Gaussian noise; give C, noise and sensor_noise.")
        cross = read_matrix(cross_noise, "cross_noise", self.dim, self.C.shape[-2], varying=True)
        if not (cross != 0).any():
            return None
        if self.noise is None or self.sensor_noise is None:
            raise InputError("cross_noise is the covariance of two noises; give both noise and sensor_noise.")
        self._set(cross_noise=cross)
        read_covariance(self.joint_noise, "[[sensor_noise, cross_noise'], [cross_noise, noise]]", varying=True)
        return cross

    @property
    def joint_noise(self) -> Array:
        """With ``cross_noise``, the covariance of ``[v, w]``, at each step for which all its parts are given."""
        parts = self.sensor_noise, self.cross_noise, self.noise
        stack = [min(lengths)] if (lengths := [len(part) for part in parts if part.ndim == 3]) else []
        V, S, W = (part[: stack[0]] if part.ndim == 3 else np.tile(part, (*stack, 1, 1)) for part in parts)
        return np.block([[V, S.mT], [S, W]])

    def require_independent_noises(self) -> None:
        """For solvers in which a reading says nothing of the noise that follows it."""
        if self.cross_noise is not None:
            raise InputError(
                "system has cross_noise, which only kalman_filter, kalman_smoother, information_filter, kalman_belief "
                "and steady_kalman honour; here, make the sensors' noise part of the state instead."
            )

    @property
    def dim(self) -> int:
        """The number of states."""
        return self.A.shape[-1]

    @property
    def control_dim(self) -> int:
        return 0 if self.B is None else self.B.shape[-1]

    @property
    def sensor_dim(self) -> int:
        return 0 if self.C is None else self.C.shape[-2]

    @cached_property
    def lengths(self) -> dict[str, int]:
        """The number of steps of each part of the dynamics that varies in time."""
        noises = varying(noise=(self.noise, 2), cross_noise=(self.cross_noise, 2))
        return varying(A=(self.A, 2), B=(self.B, 2), drift=(self.drift, 1)) | noises

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which the noises are distributions."""
        if isinstance(self.noise, GaussianMixture):
            return *self.noise.conditions, *covariance_conditions(self.sensor_noise)
        if self.cross_noise is not None:
            return covariance_conditions(self.joint_noise)
        return covariance_conditions(self.noise, self.sensor_noise)

    @property
    def is_gaussian(self) -> bool:
        """Whether the noise is one additive Gaussian."""
        return self.scaled_noise is None and not isinstance(self.noise, GaussianMixture)

    def matrices(self, field: Field) -> tuple[Array, Array, Array]:
        """``A``, ``B`` and the drift in a field, with zeros for what was left out."""
        n = self.dim
        B = field.zeros((n, 0)) if self.B is None else field.array(self.B)
        return field.array(self.A), B, field.zeros(n) if self.drift is None else field.array(self.drift)

    def noise_components(self, field: Field) -> list[tuple[Any, Array, Array]]:
        """The probability, mean and covariance of each Gaussian in the additive noise."""
        if isinstance(self.noise, GaussianMixture):
            weights = field.array(self.noise.weights)
            return list(zip(weights / weights.sum(), field.array(self.noise.means), field.array(self.noise.covs)))
        n = self.dim
        return [(field.one, field.zeros(n), field.zeros((n, n)) if self.noise is None else field.array(self.noise))]

    def noise_moments(self, field: Field) -> tuple[Array, Array]:
        """The mean and the covariance of the additive noise."""
        components = self.noise_components(field)
        if len(components) == 1:
            return components[0][1:]
        weights, means, covs = (np.array(part, dtype=field.dtype) for part in zip(*components))
        gaps = means - weights @ means
        return weights @ means, (gaps.T * weights) @ gaps + (covs.T @ weights)

    def scaled_forms(self, field: Field) -> list[Array]:
        """Each scaled noise's direction, as a matrix on ``[1, x, u]``."""
        parts = self.scaled_noise or ()
        return [np.column_stack([field.array(a) for a in (p.offset, p.state, p.control)]) for p in parts]

    @cached_property
    def _floats(self) -> tuple[Any, ...]:
        require_numbers("Stepping a system", self)
        return *self.matrices(FLOAT), self.noise_components(FLOAT), self.scaled_forms(FLOAT)

    def step(self, x: Numbers, u: Numbers | None, t: int | None = None, *, rng: Seed = None) -> Array:
        """The states ``(..., n)`` that follow states ``x`` (..., n) under controls ``u`` (..., m) at step ``t``.

        With ``rng`` noise is drawn; without, they are the means, which may be symbols.
        """
        t = read_step(t, min(self.lengths.values(), default=None))
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim, symbolic=rng is None)
        if rng is None and (self.free_symbols or object in (x.dtype, u.dtype)):
            field = choose_field(self, x, u)
            A, B, drift = self.matrices(field)
            moved = field.array(x) @ at_step(A, t).T + field.matmul(field.array(u), at_step(B, t).T)
            following = moved + at_step(drift, t, 1) + self.noise_moments(field)[0]
            return field.restore(following).reshape(*shape, self.dim)
        A, B, drift, components, scaled = self._floats
        with np.errstate(all="ignore"):
            following = x @ at_step(A, t).T + u @ at_step(B, t).T + at_step(drift, t, 1)
        if rng is None:
            return (following + sum(weight * mean for weight, mean, _ in components)).reshape(*shape, self.dim)
        rng = read_rng(rng)
        which = rng.choice(len(components), len(x), p=[c[0] for c in components]) if len(components) > 1 else 0
        for j, (_, mean, cov) in enumerate(components):
            following += np.reshape(which == j, (-1, 1)) * (mean + draw(at_step(cov, t), len(x), rng))
        for form in scaled:
            following += rng.standard_normal((len(x), 1)) * (form[:, 0] + np.hstack([x, u]) @ form[:, 1:].T)
        return following.reshape(*shape, self.dim)

    def moments(self, mean: Numbers, cov: Numbers, u: Numbers | None = None, t: int | None = None) -> Moments:
        """The next state's exact ``(mean, cov)``, from a state ``N(mean, cov)`` and the control ``u`` at step ``t``.

        ``mean`` (..., n) and ``u`` (..., m) may be batches, and ``cov`` (n, n) one for each.

        >>> import symlmg as sl
        >>> sl.LinearSystem(2, 1, noise=1).moments(1, 3, 0.5)
        Moments(mean=array([2.5]), cov=array([[13.]]), method='exact')
        """
        t = read_step(t, min(self.lengths.values(), default=None))
        mean, u, shape = read_pairs(mean, u, self.dim, self.control_dim, rounds=False)
        field = choose_field(self, mean, cov := covariances_for(cov, self.dim, shape), u)
        mean, cov, u = map(field.array, (mean, cov, u))
        (A, B, drift), (bias, noise) = self.matrices(field), self.noise_moments(field)
        following = mean @ at_step(A, t).T + field.matmul(u, at_step(B, t).T) + at_step(drift, t, 1) + bias
        spread = propagated(at_step(A, t), cov, at_step(noise, t))
        for form in self.scaled_forms(field):
            direction = form[:, 0] + np.hstack([mean, u]) @ form[:, 1:].T
            spread = spread + propagated(form[:, 1 : 1 + self.dim], cov, direction[:, :, None] * direction[:, None])
        return Moments.restored(following, spread, shape, field)

    def linearize(self, x: Numbers, u: Numbers | None = None) -> "LinearSystem":
        """The system itself, which is the same at every state ``x`` and control ``u``."""
        read_pairs(x, u, self.dim, self.control_dim, rounds=False)
        return self

    @classmethod
    def from_continuous(
        cls,
        A: Numbers,
        B: Numbers | None,
        dt: Numbers | timedelta,
        *,
        noise: Numbers | None = None,
        drift: Numbers | None = None,
        C: Numbers | None = None,
        sensor_noise: Numbers | None = None,
    ) -> "LinearSystem":
        """The exact samples, ``dt`` apart, of ``dx = (A x + B u + drift) dt + dw``, with ``u`` held over each step.

        Shapes are those of ``LinearSystem``. ``noise`` is the covariance of ``dw`` per unit time; ``sensor_noise`` is
        that of one reading of ``C x``. ``dt`` may hold one length for each step, zeros included, as from
        ``time_steps``. Durations count in seconds.

        >>> import symlmg as sl
        >>> sl.LinearSystem.from_continuous([[0, 1], [0, 0]], [0, 1], 0.5).B.ravel()
        array([0.125, 0.5  ])
        """
        rates = LinearSystem(A, B, noise=noise, drift=drift, C=C, sensor_noise=sensor_noise)
        require_sized(rates, "The system in continuous time")
        return rates._sampled(dt)

    def _sampled(self, dt: Any) -> "LinearSystem":
        """This holds the matrices of the differential equation."""
        if self.lengths or not self.is_gaussian:
            raise InputError("from_continuous takes constant matrices and Gaussian noise; sample each step separately.")
        dt = read_lengths(dt)
        return SampledSystem.of(self, dt) if symbols_in(self, dt) else replace(self, **self._samples(dt))

    def _samples(self, dt: Array) -> dict[str, Any]:
        field = choose_field(self, dt)
        parts = sampled(*self.matrices(field), self.noise_moments(field)[1], field.array(dt), field)
        return {name: None if getattr(self, name) is None else part for name, part in parts.items()}

    @classmethod
    def from_system(
        cls,
        system: ForeignSystem,
        dt: Scalar | None = None,
        *,
        noise: Numbers | None = None,
        drift: Numbers | None = None,
        sensor_noise: Numbers | None = None,
    ) -> "LinearSystem":
        """A python-control or SciPy ``system`` as a ``LinearSystem``. One in continuous time needs the step ``dt``.

        ``noise``, ``drift`` and ``sensor_noise`` are those of ``from_continuous``, or of ``LinearSystem`` if the system
        is discrete already. Outputs with a feedthrough are no sensors, and are left out.

        >>> import scipy.signal, symlmg as sl
        >>> sl.LinearSystem.from_system(scipy.signal.StateSpace(0, 1, 1, 0), dt=0.1).B
        array([[0.1]])
        """
        A, B, C, is_continuous = foreign_matrices(system, dt, needs_sensors=sensor_noise is not None)
        model = LinearSystem(A, B, noise=noise, drift=drift, C=C, sensor_noise=sensor_noise)
        return model._sampled(dt) if is_continuous else model


class SampledSystem(LinearSystem):
    """The samples of a continuous ``model`` that holds symbols.

    Its formulas are derived only if they are asked for. Values for the symbols go into the model, which is then sampled
    anew, so they need no closed form and never meet a formula's 0 / 0.
    """

    model: LinearSystem
    dt: Array

    def __new__(cls, *parts: Any, **more: Any) -> Any:
        """``dataclasses.replace`` comes here, and its copy is no longer the samples of the model."""
        return LinearSystem(*parts, **more)

    @classmethod
    def of(cls, model: LinearSystem, dt: Array) -> "SampledSystem":
        system = object.__new__(cls)
        system._set(model=model, dt=dt, C=model.C, sensor_noise=model.sensor_noise, cross_noise=None, scaled_noise=None)
        system._set(free_symbols=symbols_in(model, dt), kind=Kind.SYMBOLIC)
        changed = [name for name in ("A", "B", "drift", "noise") if getattr(model, name) is not None]
        system._set(lengths=dict.fromkeys(changed, len(dt)) if dt.ndim else {})
        return system

    def __reduce__(self) -> tuple[Any, ...]:
        return SampledSystem.of, (self.model, self.dt)

    def __getattr__(self, name: str) -> Any:
        if name not in ("A", "B", "drift", "noise"):
            raise AttributeError(f"A system has no {name}.")
        parts = self.model._samples(self.dt)
        self._set(**{key: None if part is None else read_array(part, key) for key, part in parts.items()})
        return vars(self)[name]

    def _shown(self) -> list[tuple[str, Any]]:
        with contextlib.suppress(InputError):
            if not self.lengths:
                return super()._shown()
        return [("model", self.model), ("dt", self.dt)]

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def control_dim(self) -> int:
        return self.model.control_dim

    @property
    def is_gaussian(self) -> bool:
        return True

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which the formulas are defined, and the noises are distributions."""
        return *nonzero_divisors(self.A, self.B, self.drift, self.noise), *super().conditions

    def subs(self, values: Values) -> LinearSystem:  # type: ignore[override]
        """A copy with ``values`` for its symbols."""
        model, dt = substitute((self.model, self.dt), read_values(values, self.free_symbols))
        return model._sampled(dt)


def read_control_matrix(B: Any, n: int, *, varying: bool) -> Array:
    B = read_array(B, "B")
    if B.shape[-2:][:1] != (n,) and (B.ndim > 1 or n > 1):
        raise InputError(f"B has shape {B.shape} but A is {n} x {n}; B needs one row per state.")
    return read_matrix(B, "B", n, varying=varying)


def draw(cov: Array, count: int, rng: np.random.Generator) -> Array:
    """Rows from ``N(0, cov)``."""
    root = square_root(cov)
    return rng.standard_normal((count, root.shape[1])) @ root.T


def read_linear(system: Any) -> LinearSystem:
    """A ``LinearSystem``, or a discrete python-control or SciPy system as one."""
    return system if isinstance(system, LinearSystem) else LinearSystem.from_system(system)
