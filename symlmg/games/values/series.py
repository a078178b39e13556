"""Stationary values beyond polynomials: ``sum_k discount^k E l(x_k)``, cut where its tail is provably small."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import polynomial as P

from symlmg.algebra.numeric.bounds import (
    heights,
    norms,
    size_bound,
    slope_bound,
    whitened,
    with_growth_capped,
    without_growth,
)
from symlmg.algebra.step import Transition, propagate
from symlmg.algebra.terms import Block, Blocks, derivatives, term
from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array, Field
from symlmg.lq.equations.bad_modes import MARGINAL, worst_mode
from symlmg.lq.equations.lyapunov import stein
from symlmg.lq.equations.units import solve_refined

from .exponential_moments import ExponentialMoments, exponential_moments
from .transitions import Dynamics, composed, discount_powers

MOST_STEPS = 2**16


@dataclass(frozen=True)
class MixingTail:
    """The tail of ``sum_k discount^k (E l(x_k) - c)`` from ``k = N``, for stable dynamics.

    A stationary copy of the process, driven by the same noise, differs from it by ``A^k (x - X)``. The mean value
    theorem, Cauchy-Schwarz and the moments of a Gaussian then give the bound.
    """

    center: Array
    spread: float  # the root of the stationary covariance's trace
    slope: Array
    decay: float  # discount^N |A^N| sum_j discount^j |A^j|
    reach: float  # |A^N| max_j |A^j|

    def __call__(self, distance: Any) -> Any:
        slope = 0
        for j, coefficient in enumerate(self.slope):
            radius = self.reach * distance + (1 + self.reach) * self.spread * math.sqrt(max(2 * j - 1, 0))
            slope += coefficient * radius**j
        return self.decay * np.hypot(distance, self.spread) * slope


@dataclass(frozen=True)
class SmoothedTail(MixingTail):
    """The same tail as the whole series of ``g(x) = E l(x_N)``, which is nearly flat though ``l`` jumps or grows.

    The slope of ``g`` at the distance ``r`` is at most the polynomial times ``exp(rise r + curve r^2 / 2)``. Hoelder's
    inequality parts that exponential from the rest, and ``E exp(t |noise|^2) <= (1 - 2 t spread^2)^(-1/2)`` bounds it.
    """

    rise: float
    curve: float

    def __call__(self, distance: Any) -> Any:
        if self.curve * self.spread**2 > 1 / 16:
            return np.inf + distance
        far = self.reach * distance
        slope = sum(c * (far + self.spread * math.sqrt(max(4 * j - 1, 0))) ** j for j, c in enumerate(self.slope))
        with np.errstate(over="ignore", invalid="ignore"):
            growth = 2**0.25 * np.exp(self.rise * far + self.curve * far**2 + 4 * (self.rise * self.spread) ** 2)
            return self.decay * (distance + math.sqrt(3) * self.spread) * slope * growth

    @classmethod
    def after(cls, jump: Transition, cost: Blocks, whole: MixingTail) -> "SmoothedTail":
        """``whole`` holds the factors of a series that starts now."""
        smoothed = tuple(piece for block in cost for piece in propagate(block, [jump], FLOAT))
        with np.errstate(over="ignore", invalid="ignore"):
            tame, rise, curve = without_growth(smoothed, whole.center)
            slope = P.polyadd(slope_bound(tame, whole.center), P.polymul(size_bound(tame, whole.center), [rise, curve]))
        return cls(whole.center, whole.spread, slope, whole.decay, whole.reach, rise, curve)


@dataclass(frozen=True)
class DiscountTail:
    """The tail of ``sum_k discount^k E l(x_k)`` for any dynamics, from ``|l(x)| <= C (1 + |x - center|)^degree``.

    Each run of ``k`` steps multiplies the ``degree``-norm of ``1 + |x - center|`` by at most a known factor. An
    exponential in the cost adds ``exp(rise |x - center|)``.
    """

    center: Array
    factor: float
    degree: int
    rise: float = 0.0

    def __call__(self, distance: Any) -> Any:
        with np.errstate(over="ignore"):
            return self.factor * (1 + distance) ** self.degree * np.exp(self.rise * distance if self.rise else 0)


class Series:
    """``blocks`` hold the value, up to ``error_bound``; ``average`` is the stationary mean of the cost."""

    def __init__(
        self, cost: Blocks, floats: Blocks, dynamics: Dynamics, rough: Dynamics, discount: Array, tolerance: float
    ) -> None:
        """``floats`` and ``rough`` are the cost and the dynamics in float64, in which the bound is worked out."""
        if len(dynamics.components) > 1 or dynamics.scaled:
            raise InputError(
                "Under mixture or scaled noise, an infinite horizon has a closed form only for polynomial costs. "
                "Use a FiniteHorizon or a Grid."
            )
        field = dynamics.field
        # The bound measures lengths, so it works in the cost's own units, on the states that the cost ever sees.
        self.units = units = _sensitivities(floats, rough.passive(0)[0].matrix[1:, 1:])
        self.seen = seen = np.flatnonzero(units)
        into = np.diag(np.concatenate([[1], units]))[np.concatenate([[0], 1 + seen])]
        back = FLOAT.reciprocal(into.T)
        shared, rough = rough is dynamics, rough.measured_in(units)
        dynamics = rough if shared else dynamics.measured_in(units)
        steps, self.tail = _truncation(composed(floats, back), rough, float(discount), tolerance)
        self.steps = steps
        cost, powers = composed(cost, field.array(back)), discount_powers(discount, steps, field)
        jumps = dynamics.jumps(0, steps)
        blocks = (p.scaled(np.repeat(powers[:-1], len(b))) for b in cost for p in propagate(b, jumps, field))
        self.blocks = composed(tuple(blocks), field.array(into))
        self.average = field.zero
        if isinstance(self.tail, MixingTail):
            self.average = _stationary_mean(cost, dynamics, field)
            constant = -steps * field.one if discount == 1 else powers[-1] / (1 - discount)
            self.blocks += (term(len(units), field, coefficients=field.ones(1) * constant * self.average),)

    def error_bound(self, points: Array) -> Array:
        return self.tail(np.linalg.norm((points * self.units)[:, self.seen] - self.tail.center, axis=1))


def _in_widths(block: Block) -> Array:
    """The forms that have a width, in units of it."""
    scaled = [factor.forms * FLOAT.reciprocal(factor.widths(FLOAT))[..., None] for factor in block.factors]
    return np.concatenate([whitened(block), block.growth, *scaled], axis=1)


def _sensitivities(cost: Blocks, A: Array) -> Array:
    """For each state, a power of two near the inverse of the least change that the cost feels, or else zero."""
    felt = np.zeros(len(A))
    for forms in ([_in_widths(block) for block in cost], [block.forms for block in cost]):
        sizes = np.max([abs(form[..., 1:]).max(axis=(0, 1), initial=0) for form in forms], axis=0)
        felt = np.where(felt > 0, felt, sizes)
    # A state that persists passes its change on for many steps.
    effects = abs(A) / np.clip(1 - abs(np.diagonal(A)), 0.05, 1)
    while ((passed_on := (felt[:, None] * effects).max(axis=0)) > 0)[felt == 0].any():
        felt = np.where(felt > 0, felt, passed_on)
    return np.ldexp((felt > 0) * 1.0, np.frexp(felt)[1]) if felt.any() else np.ones(len(A))


def stationary_law(dynamics: Dynamics) -> tuple[Array, Array]:
    field, (step,) = dynamics.field, dynamics.passive(0)
    A = step.matrix[1:, 1:]
    noise = field.matmul(field.matmul(step.columns, step.weights), step.columns.T)
    return solve_refined(field.eye(len(A)) - A, step.matrix[1:, 0], field), stein(A.T, noise, field)


def _stationary_mean(cost: Blocks, dynamics: Dynamics, field: Field) -> Any:
    (mean, cov), n = stationary_law(dynamics), dynamics.n
    law = Transition.of(field.zeros((n, 0)), mean, field.eye(n), cov, field)
    pieces = (piece for block in cost for piece in propagate(block, [law], field))
    return sum(derivatives(piece, field.zeros((1, 0)), 0, field)[0].sum() for piece in pieces)


def _blurred_height(cost: Blocks, jump: Transition) -> float:
    """A bound on the expectation of plain Gaussians after this jump or a longer one, which blurs them more."""
    blurs = (norms(whitened(block)[..., 1:] @ jump.columns) for block in cost)
    return sum((heights(block)[0] / np.hypot(1, blur)).sum() for block, blur in zip(cost, blurs))


def _extent(block: Block, center: Array) -> float:
    """How far from ``center`` the terms' bumps and edges reach."""
    rows, X = whitened(block), np.append(1, center)
    inverse = np.linalg.pinv(rows[..., 1:])
    extent = (
        np.linalg.norm(inverse @ (rows @ X)[..., None], axis=(1, 2)) + 3 * np.linalg.norm(inverse, axis=(1, 2))
    ).max()
    for factor in block.factors:
        reach = 3 * factor.widths(FLOAT) + (0 if factor.oscillates else abs(factor.forms @ X))
        extent = max(extent, (reach * FLOAT.reciprocal(np.linalg.norm(factor.forms[..., 1:], axis=-1))).max())
    return max(extent, 3.0) if block.grows or block.factors else extent


def _first_smoothed(
    cost: Blocks, jumps: list[Transition], wholes: dict[int, MixingTail], suffices: Callable[[MixingTail], bool]
) -> list[tuple[int, SmoothedTail]]:
    """An early one of these numbers of steps whose tail suffices, if any does. Each trial takes a Gaussian step."""
    steps = list(wholes)
    tail = cache(lambda N: SmoothedTail.after(jumps[N], cost, wholes[N]))
    if not suffices(tail(steps[-1])):
        return []
    first = steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=lambda N: bool(suffices(tail(N))))]
    return [(first, tail(first))]


def _truncation(
    cost: Blocks, dynamics: Dynamics, discount: float, tolerance: float
) -> tuple[int, MixingTail | DiscountTail]:
    """The fewest steps that meet the tolerance, relative to the cost's height, wherever the terms lie."""
    modulus, eigenvalue = worst_mode(dynamics.passive(0)[0].matrix[1:, 1:])
    stable = modulus < MARGINAL
    mean, cov = stationary_law(dynamics) if stable else (np.zeros(dynamics.n), np.zeros((1, 1)))
    capped = cost if stable else with_growth_capped(cost)
    tame, rise, curve = without_growth(capped, mean)
    moments = ExponentialMoments()
    if rise and not curve and not stable and (found := exponential_moments(capped, dynamics.passive(0)[0], discount)):
        moments, rise, discount = found, 0, discount * math.exp(found.rate)
    grows, is_plain = bool(rise or curve), all(block.is_plain for block in cost)
    size, slope = size_bound(tame, mean), slope_bound(tame, mean)
    spread = math.sqrt(max(np.trace(cov), 0))
    degree = len(size) - 1
    if not stable and (grows or discount * max(modulus, 1) ** degree >= 1):
        raise IllPosedError(
            f"The passive dynamics have the eigenvalue {eigenvalue}, so the series has no bounded tail. "
            f"Put a stabilising gain K in the passive policy, or {'use a FiniteHorizon' if grows else 'discount more'}."
        )
    if grows:  # This refuses a stationary mean that is infinite.
        _stationary_mean(cost, dynamics, FLOAT)
    tall = np.concatenate([heights(block)[0] for block in tame])
    # A huge term must not loosen the bound near the others.
    height = np.clip(100 * len(tall) * tall.min(), 1e-30 * tall.sum(), tall.sum())
    target, radius = tolerance * height, max(3 * spread, *(_extent(block, mean) for block in cost))

    count = 16
    while count <= MOST_STEPS:
        jumps, powers = dynamics.jumps(0, count), discount ** np.arange(count)
        matrices = np.stack([jump.matrix[1:] for jump in jumps])
        gains = norms(matrices[..., 1:])
        candidates = range(count // 2 if count > 16 else 1, count, 1 + count // 64)
        tails: list[tuple[int, MixingTail | DiscountTail]] = []
        if stable and (halved := np.flatnonzero(gains <= 0.5)).size:
            M = halved[0]
            total, peak = powers[:M] @ gains[:M] / (1 - powers[M] * gains[M]), gains[:M].max()
            if is_plain and not grows:
                decays, reaches = powers * gains * total, gains * peak
                tails += [(N, MixingTail(mean, spread, slope, decays[N], reaches[N])) for N in candidates]
            else:
                wholes = {N: MixingTail(mean, spread, slope, powers[N] * total, peak) for N in candidates}
                tails += _first_smoothed(cost, jumps, wholes, lambda tail: tail(radius) <= target)
        drifts = np.linalg.norm(matrices[..., 0] + matrices[..., 1:] @ mean - mean, axis=1)
        noises = np.array([np.linalg.norm(jump.columns) for jump in jumps]) * math.sqrt(
            max(degree * moments.conjugate - 1, 1)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            growth = powers * (np.maximum(gains, 1) + drifts + noises) ** degree
        if not grows and (halved := np.flatnonzero(growth <= 0.5)).size:
            total = np.exp(moments.level) * size.sum() * growth[: halved[0]].sum() / (1 - growth[halved[0]])
            tails += [(N, DiscountTail(mean, total * growth[N], degree, moments.rise)) for N in candidates]
        if not stable and not moments.rise and not any(block.basis.degree for block in cost):
            peaks = [(N, powers[N] * _blurred_height(tame, jumps[N])) for N in candidates]
            tails += [(N, DiscountTail(mean, peak / (1 - discount), 0)) for N, peak in peaks]
        # The exponentials' coefficients must stay within the range of floats.
        if enough := [(N, tail) for N, tail in tails if tail(radius) <= target and N * moments.rate < 600]:
            return min(enough, key=lambda pair: pair[0])
        if count * moments.rate > 600:
            raise LimitError(
                "The discount barely outweighs the growth of the cost, so the series leaves the range of floats. "
                "Raise tolerance, discount more, or put a gain K in the passive policy."
            )
        count *= 2
    raise LimitError(
        f"The series needs over {MOST_STEPS:,} steps, past the limit: the passive dynamics mix too slowly, or no noise "
        "crosses a hard edge. "
        "Raise tolerance, discount more, or put a gain K in the passive policy."
    )
