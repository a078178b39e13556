"""Where to linearise sensors when a range and its angles place the state far better than the belief does.

Over a belief as wide as its range, no line fits such sensors, and a filter that takes one grows sure of a wrong place.
But together they name one point, so they are then regressed on the state about that point.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.moments import split_affine
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.fields import Array
from symlmg.fields.covariances import propagated
from symlmg.fields.trace import TRACE, call

#: A belief is wide if its deviation is over this share of its range. A direction that is less sure is of no use.
WIDE = 0.25


class Locator(NamedTuple):
    """Sensors that read ``scales * (offsets + a vector's length, bearing and, in space, elevation)``."""

    sensors: list[int]
    scales: Array
    #: The vector and the offsets, as affine functions of ``[1, state]``.
    affine: Array

    def narrowed(
        self, belief: tuple[Array, Array], y: Array, seen: Array, noise: Array, gate: Any, tracer: Tracer
    ) -> tuple[Array, Array]:
        """Roughly the mean and covariance after these readings, if the belief is wide and they are sharp."""
        (mean, cov), size, seen = belief, len(self.sensors), seen[self.sensors]
        affine, scales = tracer.array(self.affine), tracer.array(self.scales)
        means, covs = affine[:, 0] + affine[:, 1:] @ mean, propagated(affine[:, 1:], cov)
        length, *angles = TRACE.where(seen, y[self.sensors], 0.0) / scales - means[size:]
        variances = np.diagonal(noise)[self.sensors] / (scales * scales) + np.diagonal(covs)[size:]
        axes, doubt = _axes(angles), variances[1:].sum()
        blurs = np.array([variances[0] + (length * doubt) ** 2, *(length * length * variances[1:])])
        vector, spread, blur = means[:size], covs[:size, :size], axes * blurs @ axes.T
        inverse, miss = TRACE.solve(spread + blur, TRACE.eye(size)), axes[:, 0] * length - vector
        smaller = 0.0, doubt, 4 * blurs.sum(), WIDE**2 * (vector @ vector), miss @ inverse @ miss
        larger = length, WIDE**2, np.trace(spread), np.trace(spread), gate * gate
        helps = np.bitwise_and.reduce([*seen, *TRACE.less(np.array(smaller), np.array(larger))])
        gain = cov @ affine[:size, 1:].T @ inverse
        narrow = propagated(TRACE.eye(len(mean)) - gain @ affine[:size, 1:], cov, propagated(gain, blur))
        return TRACE.where(helps, mean + gain @ miss, mean), TRACE.where(helps, narrow, cov)


def _axes(angles: list[Any]) -> Array:
    """As columns: along the line of sight, then the way that each angle turns it."""
    (c, s), (flat, up) = [*((call("cos", angle), call("sin", angle)) for angle in angles), (1.0, 0.0)][:2]
    axes = np.array([[c * flat, -s, -c * up], [s * flat, c, -s * up], [up, 0.0, flat]])
    return axes[: 1 + len(angles), : 1 + len(angles)]


class _Reading(NamedTuple):
    """A sensor as ``scale * (term + offset)``."""

    sensor: int
    scale: Any
    term: Any
    offset: Any


def _readings(sensor: int, formula: Any, x: tuple[Any, ...]) -> list[_Reading]:
    outer, inner = formula.as_independent(*x, as_Add=False)
    if outer != 1 and inner.has(*x):
        return [each._replace(scale=outer * each.scale) for each in _readings(sensor, inner, x)]
    parts = [(part, *part.as_independent(*x, as_Add=False)) for part in sympy.Add.make_args(formula)]
    return [_Reading(sensor, scale, term, (formula - part) / scale) for part, scale, term in parts if term.has(*x)]


def _length_ratio(term: Any, vector: list[Any]) -> Any:
    """The number by which a term is a multiple of the vector's length, or zero. SymPy may rescale a root of floats."""
    if not (term.is_Pow and term.exp in (sympy.S.Half, 0.5)):
        return 0
    ours, theirs = (sympy.expand(part).as_coefficients_dict() for part in (term.base, sum(v * v for v in vector)))
    if ours.keys() != theirs.keys() or not all(theirs.values()):
        return 0
    first, *others = (ours[monomial] / theirs[monomial] for monomial in theirs)
    return sympy.sqrt(first) if all(abs(ratio - first) < 1e-9 * first for ratio in others) else 0


def _height(term: Any, east: Any, north: Any) -> Any:
    """That of a vector whose elevation the term is, or None."""
    if isinstance(term, sympy.atan2):
        up, length = term.args
    elif isinstance(term, sympy.asin | sympy.atan):
        up, length = term.args[0].as_numer_denom()
    else:
        return None
    scale, length = length.as_coeff_Mul()
    up /= scale
    if not isinstance(term, sympy.asin):
        return up / ratio if (ratio := _length_ratio(length, [east, north])) else None
    share, height = sympy.factor_terms(up).as_coeff_Mul()
    height *= sympy.sign(share)
    return height if abs(_length_ratio(length, [east, north, height]) / abs(share) - 1) < 1e-9 else None


def locators(sensors: tuple[Any, ...], x: tuple[Any, ...]) -> list[Locator]:
    readings, found = [each for i, sensor in enumerate(sensors) for each in _readings(i, sensor, x)], []
    for bearing in (each for each in readings if isinstance(each.term, sympy.atan2)):
        north, east = bearing.term.args
        raised = [([up], [each]) for each in readings if (up := _height(each.term, east, north)) is not None]
        for length, (up, elevation) in itertools.product(readings, [([], []), *raised]):
            if ratio := _length_ratio(length.term, vector := [east, north, *up]):
                group = [length._replace(scale=length.scale * ratio, offset=length.offset / ratio), bearing, *elevation]
                affine, rest = split_affine([*vector, *(each.offset for each in group)], x)
                if not rest.any():
                    found.append(
                        Locator([each.sensor for each in group], np.array([each.scale for each in group]), affine)
                    )
    return found
