"""Priors of infinite variance, as the limit of wide ones.

An infinite variance is carried as one so large that nothing finite shows beside it: a symbol in exact work, and
otherwise a power of two. Factors keep such sizes apart, so the ordinary steps give the limit to rounding. A variance of
that order is *open*, and is infinite in results.
"""

from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.reading import read_array

#: The binary exponent of the width beside the model's variances: in float64, and where exponents have no bound.
FLOAT_EXPONENT, UNBOUNDED_EXPONENT = 500, 2**30
#: Float64 cannot tell whether a variance is open within this factor of the threshold.
UNCLEAR = 2.0**150


def read_prior_cov(cov: Any, n: int) -> tuple[Array, Array]:
    """The finite part of a covariance, and which of its variances are infinite."""
    array = read_array(cov, "cov", allow="nan inf", copy=False)
    finite = np.isfinite(array) if array.dtype != object else (array == array) & (array != np.inf) & (array != -np.inf)
    if finite.all() or array.shape not in ((), (1,), (n,), (n, n)) or (array.shape == (1,) and n > 1):
        return read_covariance(array, "cov", n), np.zeros(n, bool)
    is_open = np.broadcast_to((np.diagonal(array) if array.ndim == 2 else array) == np.inf, n)
    if array.ndim == 2:
        # The product inf * eye(n) has NaN off its diagonal.
        finite |= np.outer(is_open, is_open) & (array != array)
        expected, unused = np.diag(is_open), is_open[:, None] | is_open
    else:
        expected = unused = is_open.reshape(-1)[: array.size].reshape(array.shape)
    if not (finite | expected).all():
        raise InputError("cov holds NaN, -inf or an infinite correlation; put inf on its diagonal only.")
    rest = np.where(unused, 0, array)
    return read_covariance(rest if rest.any() else rest.astype(int), "cov", n), is_open


class Width(NamedTuple):
    """What stands for an infinite variance, and the size above which a variance is open."""

    variance: Any
    threshold: Any

    @classmethod
    def unused(cls, field: Field) -> "Width":
        return cls(field.one, field.zero)

    @classmethod
    def beside(cls, field: Field, *covs: Array) -> "Width":
        if field.exact:
            import sympy

            return cls(field.element(sympy.Dummy("width", positive=True)), field.one)
        if field is not FLOAT:
            threshold = (2 * field.one) ** (UNBOUNDED_EXPONENT // 2)
            return cls(threshold * threshold, threshold)
        scale = min(np.frexp(max(cov.max() for cov in covs))[1], 900 - FLOAT_EXPONENT)
        return cls(np.ldexp(1.0, scale + FLOAT_EXPONENT), np.ldexp(1.0, scale + FLOAT_EXPONENT // 2))

    @property
    def is_used(self) -> bool:
        return bool(self.threshold != 0)

    def is_unclear(self, variances: Array) -> bool:
        """Whether an open variance has decayed, or a finite one has grown, until float64 may mistake its kind."""
        return bool(((variances > self.threshold / UNCLEAR) & (variances < self.threshold * UNCLEAR)).any())

    def leading(self, values: Array, field: Field) -> tuple[Array, Array]:
        """The leading coefficient of each value as the width grows, and whether the value grows with it."""
        if not self.is_used:
            return values, np.zeros(values.shape, bool)
        if not field.exact:
            grows = abs(values) > self.threshold
            return np.where(grows, values / self.variance, values), grows
        import sympy

        width, grows = field.result(self.variance), np.zeros(values.shape, bool)
        found = values.copy()
        for index, value in np.ndenumerate(field.restore(values)):
            if value.has(width):
                top, bottom = (sympy.Poly(part, width) for part in sympy.fraction(sympy.together(value)))
                found[index] = field.element(top.LC() / bottom.LC() if top.degree() >= bottom.degree() else 0)
                grows[index] = top.degree() > bottom.degree()
        return found, grows

    def limit(self, values: Array, field: Field) -> Array:
        """Of values that do not grow, such as means."""
        return self.leading(values, field)[0] if field.exact else values

    def covariances(self, covs: Array, field: Field) -> Array:
        """A stack of covariances as the user's numbers.

        Beside an infinite variance a finite covariance is no correlation, and so is given as zero.
        """
        if not self.is_used:
            return field.restore(covs)
        if field.exact:
            return _with_infinities(*self.leading(covs, field), field)
        found, variances = np.array(field.restore(covs)), np.diagonal(covs, axis1=-2, axis2=-1)
        some_open = (variances > self.threshold).any(axis=-1)
        chosen, deviations = covs[some_open], field.sqrt(variances[some_open])
        rounding = deviations[..., None] * deviations[..., None, :] * field.epsilon**0.75
        grows = (abs(chosen) > self.threshold) & (abs(chosen) > rounding)
        found[some_open] = _with_infinities(chosen, grows, field)
        return found


def _with_infinities(covs: Array, grows: Array, field: Field) -> Array:
    is_open = np.diagonal(grows, axis1=-2, axis2=-1)
    found = np.array(field.restore(np.where(is_open[..., None] | is_open[..., None, :], field.zero, covs)))
    found[grows] = infinities(covs[grows], field)
    return found


def infinities(signs: Array, field: Field) -> Array:
    """Infinite numbers of these signs. A sign that symbols leave open stays a formula."""
    if not field.exact:
        return np.where(signs < 0, -np.inf, np.inf)
    import sympy

    return elementwise(lambda sign: sympy.oo * (field.sign(sign) or sympy.sign(field.result(sign))), signs)
