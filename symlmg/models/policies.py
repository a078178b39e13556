"""Affine feedback, with Gaussian exploration and limits."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from symlmg.algebra.chances.truncated import hinge_moments
from symlmg.algebra.recipes import remaining_conditions
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, kind_of, symbols_in
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.any_size import MadeInAnySize
from symlmg.inputs.durations import read_step
from symlmg.inputs.limits import read_limits
from symlmg.inputs.matrices import covariance_conditions, read_covariance, read_matrix
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_array, read_rng, read_vector
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import Limits, MaybeNone, Numbers, Seed, Symbolic, Values

from .costs import Costs
from .criteria import at_step, varying
from .linear import draw
from .records import Model


@dataclass(frozen=True, eq=False, repr=False, init=False)
class GaussianPolicy(Model, MadeInAnySize):
    """Controls ``u ~ N(-K x - k, cov)``, clipped to ``limits`` if there are any.

    Each of ``cov`` (m, m), ``K`` (m, n) and ``k`` (m,) may have a leading axis for time. ``cov`` may be singular;
    solvers return their deterministic feedback as a policy with ``cov = 0``. ``limits`` is ``(lower, upper)``. Solvers
    also set ``costs`` and ``assumed``.

    >>> import symlmg as sl
    >>> sl.GaussianPolicy(0.1, K=[[1, 2]], limits=(-4, 4))([[1, 1], [1, 3]])
    array([[-3.],
           [-4.]])
    """

    cov: Array
    K: Array | MaybeNone
    k: Array | MaybeNone
    limits: Array | MaybeNone
    #: What the solver that made this policy was minimising, for ``simulate`` to report.
    costs: Costs | None = dataclasses.field(repr=False)
    #: The inequalities under which that solver's formulas hold.
    assumed: tuple[Symbolic, ...] = dataclasses.field(repr=False)

    def __init__(
        self,
        cov: Numbers,
        *,
        K: Numbers | None = None,
        k: Numbers | None = None,
        limits: Limits | None = None,
        costs: Costs | None = None,
        assumed: tuple[Symbolic, ...] = (),
    ) -> None:
        rows = None if K is None else read_array(K, "K").shape[-2:-1]
        cov = read_covariance(cov, "cov", rows[0] if rows else None, varying=True)
        m = cov.shape[-1]
        self._set(
            cov=cov,
            K=None if K is None else read_matrix(K, "K", m, varying=True),
            k=None if k is None else read_vector(k, "k", m, varying=True),
            limits=None if limits is None else read_limits(limits, m),
            costs=costs,
            assumed=assumed,
        )
        if len(set(self.lengths.values())) > 1:
            raise InputError(f"The numbers of time steps differ: {self.lengths}. Make them equal.")
        super().__post_init__()

    @classmethod
    def computed(
        cls, cov: Array, K: Array, k: Array, limits: Array | None = None, costs: Costs | None = None
    ) -> "GaussianPolicy":
        """A solver's own arrays as a policy, neither checked nor copied."""
        policy = object.__new__(cls)
        policy.__setstate__({"cov": cov, "K": K, "k": k, "limits": limits, "costs": costs, "assumed": ()})
        return policy

    def assuming(self, conditions: Iterable[Symbolic]) -> "GaussianPolicy":
        """A copy that states those of the conditions which concern its own symbols."""
        own = tuple(condition for condition in conditions if symbols_in(condition) <= self.free_symbols)
        return dataclasses.replace(self, assumed=own)

    def subs(self, values: Values) -> "GaussianPolicy":
        """A copy with ``values`` for its symbols, which must meet its ``conditions``."""
        matched = read_values(values, self.free_symbols)
        assumed = remaining_conditions(self.assumed, matched)
        return Model.subs(dataclasses.replace(self, assumed=()), matched).assuming(assumed) if matched else self

    @property
    def control_dim(self) -> int:
        return self.cov.shape[-1]

    @cached_property
    def lengths(self) -> dict[str, int]:
        return varying(cov=(self.cov, 2), K=(self.K, 2), k=(self.k, 1))

    @property
    def steps(self) -> int | None:
        """The number of time steps, or None for a stationary policy."""
        return min(self.lengths.values(), default=None)

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        return tuple(dict.fromkeys([*covariance_conditions(self.cov), *self.assumed]))

    def matrices(self, field: Field, dim: int) -> tuple[Array, Array, Array]:
        """``cov``, ``K`` and ``k`` in a field, with zeros for what was left out."""
        m = self.control_dim
        K = field.zeros((m, dim)) if self.K is None else field.array(self.K)
        return field.array(self.cov), K, field.zeros(m) if self.k is None else field.array(self.k)

    def at(self, t: int, field: Field, dim: int) -> tuple[Array, Array, Array]:
        """Those matrices at one step."""
        cov, K, k = self.matrices(field, dim)
        return at_step(cov, t), at_step(K, t), at_step(k, t, 1)

    def _center(self, x: Numbers, t: int | None) -> Array:
        t = read_step(t, self.steps)
        x = read_array(x, "x", allow="nan inf", copy=False)
        x, shape = read_points(x, (x.shape or (1,))[-1] if self.K is None else self.K.shape[-1], "x")
        plain = kind_of(x) in (Kind.INTEGER, Kind.FLOAT) and self.kind != Kind.SYMBOLIC
        field = FLOAT if plain else choose_field(self, x)
        u = field.zeros((len(x), self.control_dim))
        if self.K is not None:
            u -= field.array(x) @ field.array(at_step(self.K, t)).T
        if self.k is not None:
            u -= field.array(at_step(self.k, t, 1))
        return field.restore(u).reshape(*shape, self.control_dim)

    def _clipped(self, u: Array, limits: Limits | None) -> Array:
        if limits is None and self.limits is None:
            return u
        require_numbers("Clipping to limits", u)
        return np.clip(FLOAT.array(u), *(self.limits if limits is None else read_limits(limits, self.control_dim)))

    def mode(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The controls ``(..., m)`` for states ``x`` (..., n) at step ``t``, with no exploration.

        ``limits`` replace the policy's own.
        """
        return self._clipped(self._center(x, t), limits)

    __call__ = mode

    def mean(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The mean ``(..., m)`` of ``sample`` for the same ``x``, ``t`` and ``limits``, clipping included."""
        center = self._center(x, t)
        if limits is None and self.limits is None:
            return center
        require_numbers("Clipping to limits", self, center)
        center = FLOAT.array(center)
        variance = np.diagonal(FLOAT.array(at_step(self.cov, read_step(t, self.steps))))
        mean = self._clipped(center, limits)
        for bound, side in zip(self.limits if limits is None else read_limits(limits, self.control_dim), (1, -1)):
            with np.errstate(all="ignore"):
                excess = hinge_moments(-abs(bound - center), variance, 1, FLOAT)[1]
            mean = mean + side * np.where(np.isfinite(excess), excess, 0)
        return mean

    def sample(self, x: Numbers, t: int | None = None, rng: Seed = None, *, limits: Limits | None = None) -> Array:
        """Controls ``(..., m)`` for states ``x`` (..., n) at step ``t``, drawn by ``rng`` and within ``limits``."""
        center = self._center(x, t)
        require_numbers("Sampling", self, center)
        center = FLOAT.array(center)
        cov = FLOAT.array(at_step(self.cov, read_step(t, self.steps)))
        noise = draw(cov, center.size // self.control_dim, read_rng(rng))
        return self._clipped(center + noise.reshape(center.shape), limits)
