"""The mean and covariance of a system's next state, when its state is Gaussian."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field, choose_field, symbols_in
from symlmg.fields.covariances import propagated
from symlmg.fields.symbols import names_of
from symlmg.inputs.matrices import read_covariance
from symlmg.models.records import typeset

if TYPE_CHECKING:
    from symlmg.algebra.moments import GaussianMap
    from symlmg.codegen.batches import Runner

#: A variance below this share of the second moment that it came from is worked again with more digits.
CANCELLED, MORE_DIGITS = 1e-6, 100


class Moments(tuple[Array, Array]):
    """``(mean, cov)``, whose ``method`` is "exact" or "cubature"."""

    method: Literal["exact", "cubature"]

    def __new__(cls, mean: Array, cov: Array, method: Literal["exact", "cubature"] = "exact") -> Self:
        moments = super().__new__(cls, (mean, cov))
        moments.method = method
        return moments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self, self.method)

    def __repr__(self) -> str:
        return f"Moments(mean={self.mean!r}, cov={self.cov!r}, method={self.method!r})"

    def _entries(self) -> list[tuple[str, Any]]:
        return [("mean", self.mean), ("cov", self.cov)]

    def _latex(self, printer: object) -> str:
        return typeset(self)

    @property
    def mean(self) -> Array:
        return self[0]

    @property
    def cov(self) -> Array:
        return self[1]

    @property
    def exact(self) -> bool:
        return self.method == "exact"

    @classmethod
    def restored(cls, means: Array, covs: Array, shape: tuple[int, ...], field: Field) -> Self:
        """From a row and a matrix of elements for each state of a batch of this shape."""
        if not shape:
            return cls(field.result(means[0]), field.result(covs[0]))
        mean, cov = (field.restore(part).reshape(*shape, *part.shape[1:]) for part in (means, covs))
        return cls(mean, cov)


def covariances_for(cov: Any, n: int, shape: tuple[int, ...]) -> Array:
    """One matrix for each mean of a batch of this shape."""
    cov = read_covariance(cov, "cov", n, varying=True)
    if cov.ndim > 2 and cov.shape[:1] != shape:
        raise InputError(f"cov holds {len(cov)} matrices for means of batch shape {shape}; give one, or one for each.")
    return np.broadcast_to(cov, (int(np.prod(shape)), n, n))


class MomentMap:
    """The moments of formulas in the state ``x``, for batches of their ``others``: controls and parameters."""

    def __init__(self, formulas: "GaussianMap", others: Sequence[Any]) -> None:
        self.formulas, self.others = formulas, tuple(others)

    @cached_property
    def _runner(self) -> "Runner":
        """Gives the mean, the covariance, and the squares of the parts that are not affine."""
        from symlmg.codegen.batches import Runner
        from symlmg.codegen.ir.routine import Routine

        n, routine = len(self.formulas.variables), Routine("moments")
        mean, cov, others = np.split(routine.array("given", n + n * n + len(self.others)), [n, n + n * n])
        known = dict(zip(self.others, others))
        found = self.formulas.traced(mean, cov.reshape(n, n), known)
        following = propagated(found.slopes, cov.reshape(n, n), found.scatter)
        sizes = self.formulas.rest_at(mean[self.formulas.seen], known) ** 2
        return Runner(routine.returns(out=np.concatenate([found.mean, following.ravel(), sizes])))

    def __call__(self, means: Array, covs: Array, others: Array, noise: Array, shape: tuple[int, ...]) -> Moments:
        field, symbols = choose_field(means, covs, others, noise), symbols_in(means, covs, others, noise)
        if field is FLOAT or not (symbols or self.formulas.method == "exact"):
            following, spreads = self._of_floats(*map(FLOAT.array, (means, covs, others, noise)))
            return Moments(*Moments.restored(following, spreads, shape, FLOAT), self.formulas.method)
        if self.formulas.functions is None:
            raise InputError(
                "These dynamics leave the closed class, so their moments come from cubature, which needs numbers; "
                f"give values for {names_of(symbols)}."
            )
        found = [self._in_field(*row, field) for row in zip(means, covs, others)]
        following, spreads = (np.array(part, dtype=object) for part in zip(*found))
        return Moments.restored(following, spreads + field.array(noise), shape, field)

    def _in_field(self, mean: Array, cov: Array, others: Array, field: Field) -> tuple[Array, Array]:
        import sympy

        values: Mapping[Any, Any] = {s: sympy.sympify(value) for s, value in zip(self.others, others) if s != value}
        return self.formulas.in_field(mean, cov, values, field)

    def _of_floats(self, means: Array, covs: Array, others: Array, noise: Array) -> tuple[Array, Array]:
        (count, n), size = means.shape, len(noise)
        with np.errstate(all="ignore"):
            found = self._runner(np.hstack([means, covs.reshape(count, n * n), others]))
        following, spreads, sizes = np.split(found, [size, size + size * size], axis=1)
        spreads = spreads.reshape(count, size, size) + noise
        if not np.isfinite(spreads).all() and np.isfinite(means).all():
            raise IllPosedError(
                "The next state has no finite moments: the dynamics overflow, or are undefined within a few deviations "
                "of mean. Use a smaller cov."
            )
        if self.formulas.method == "exact":
            curved, seen = self.formulas.curved, self.formulas.seen
            is_cancelled = (spreads[:, curved, curved] < CANCELLED * sizes).any(axis=1)
            wide = choose_field(field=MORE_DIGITS)
            for i in np.flatnonzero(is_cancelled & covs[:, seen, seen].any(axis=1)):
                spreads[i] = self._in_field(means[i], covs[i], others[i], wide)[1].astype(float) + noise
        return following, spreads
