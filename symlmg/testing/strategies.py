"""Hypothesis strategies for the library's objects.

Entries are small fractions, so counterexamples read well and zeros, and with them singular matrices, are common.
With ``exact=True`` they stay rational; otherwise they are floats. ``decades`` spreads the sizes of costs and noises
over that many powers of ten either way. Everything shrinks towards few terms, low rank and zero entries.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from symlmg.algebra.constructors import coordinates, gaussian
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.regions import box, halfspace, polygon
from symlmg.fields import Array
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy

Size = int | None


def _size(draw: Any, given: Size, most: int) -> int:
    return draw(st.integers(1, most)) if given is None else given


def _as(array: Array, exact: bool) -> Array:
    return array + Fraction(0) if exact else array.astype(float)


def numbers(*, exact: bool = False) -> Any:
    """Multiples of a half or a third from -2 to 2."""
    multiples = {Fraction(k, d) for d in (2, 3) for k in range(-2 * d, 2 * d + 1)}
    ordered = sorted(multiples, key=lambda f: (f.denominator, abs(f), f < 0))
    return st.sampled_from(ordered if exact else [float(number) for number in ordered])


def matrices(*shape: int, exact: bool = False) -> Any:
    """Arrays of any shape."""
    entries = st.lists(numbers(exact=True), min_size=int(np.prod(shape)), max_size=int(np.prod(shape)))
    return entries.map(lambda values: _as(np.array(values, dtype=object).reshape(shape), exact))


def _scales(decades: int) -> Any:
    return st.integers(-decades, decades).map(lambda power: Fraction(10) ** power)


@st.composite
def covariances(draw: Any, dim: int, *, exact: bool = False, definite: bool = False, decades: int = 0) -> Array:
    """Positive semidefinite matrices of every rank."""
    root = draw(matrices(dim, draw(st.integers(0, dim)), exact=True))
    floor = np.eye(dim, dtype=int) * draw(st.sampled_from([Fraction(1), Fraction(1, 4)])) if definite else 0
    return _as((root @ root.T + floor) * draw(_scales(decades)), exact)


@st.composite
def gauss_polys(
    draw: Any,
    dim: Size = None,
    *,
    exact: bool = False,
    terms: int = 3,
    degree: int = 2,
    growth: bool = False,
    waves: bool = False,
    gates: bool = False,
    rising: bool = False,
    decades: int = 0,
) -> GaussPoly:
    """Sums of up to ``terms`` terms of every rank and up to this ``degree``, which may carry more.

    With ``growth`` that is ``exp(affine)``; with ``waves``, a sine or a cosine; with ``gates``, one of ``regions``; and
    with ``rising``, an exponent that curves upwards, but slowly enough for a finite average under variances up to 50.
    No term has both a wave and a gate.
    """
    n = _size(draw, dim, 3)
    x, total = coordinates(n), GaussPoly.constant(Fraction(0) if exact else 0.0, n)
    for _ in range(draw(st.integers(1, terms))):
        weight = draw(numbers(exact=True).filter(bool)) * draw(_scales(decades))
        term = GaussPoly.constant(weight if exact else float(weight), n)
        if rank := draw(st.integers(0, n)):
            center = draw(matrices(rank, exact=exact))
            cov = draw(covariances(rank, exact=exact, definite=True, decades=decades))
            if draw(st.booleans()):
                term *= gaussian(center, cov=cov).affine(draw(matrices(rank, n, exact=exact)))
            else:
                term *= gaussian(center, cov=cov, on=draw(st.permutations(range(n)))[:rank], dim=n)
        for _ in range(draw(st.integers(0, degree))):
            term *= x[draw(st.integers(0, n - 1))] - draw(numbers(exact=exact))
        if growth and draw(st.booleans()):
            term *= _of_one_variable("growth").affine(draw(matrices(1, n, exact=exact)))
        if rising and draw(st.booleans()):
            term *= _of_one_variable("rising").affine(draw(matrices(1, n, exact=exact)) / n)
        if waves and draw(st.booleans()):
            wave = _of_one_variable(draw(st.sampled_from(["cos", "sin"])))
            term *= wave.affine(draw(matrices(1, n, exact=exact)), draw(matrices(1, exact=exact)))
        elif gates and draw(st.booleans()):
            term *= draw(regions(n, exact=exact))
        total += term
    return total


def _of_one_variable(name: str) -> GaussPoly:
    import sympy

    y = sympy.Symbol("y")
    formulas = {"growth": sympy.exp(y / 2), "rising": sympy.exp(y**2 / 500), "cos": sympy.cos(y), "sin": sympy.sin(y)}
    return GaussPoly.from_sympy(formulas[name], y)


@st.composite
def regions(draw: Any, dim: Size = None, *, exact: bool = False) -> GaussPoly:
    """Half-spaces, and boxes and polygons on up to two coordinates, hard or soft. A polygon need not be convex."""
    n = _size(draw, dim, 3)
    softness = draw(st.sampled_from([0, 0, Fraction(1, 2) if exact else 0.5]))
    kind = draw(st.sampled_from(["halfspace", "box", "polygon"][: 2 + (n > 1)]))
    if kind == "halfspace":
        return halfspace(draw(matrices(n, exact=exact).filter(np.any)), draw(numbers(exact=exact)), softness=softness)
    on = draw(st.permutations(range(n)))[: 2 if kind == "polygon" else draw(st.integers(1, 2))]
    center, lengths = draw(matrices(len(on), exact=exact)), numbers(exact=exact).filter(lambda length: length > 0)
    if kind == "box":
        return box(center, center + np.array([draw(lengths) for _ in on]), softness=softness, on=on, dim=n)
    rays = draw(st.sampled_from([[[1, 0], [0, 1], [-1, -1]], [[1, 0], [1, 1], [0, 1], [-1, 0], [0, -1]]]))
    vertices = [center + np.array(ray) * draw(lengths) for ray in rays]
    return polygon(vertices, softness=softness, on=on, dim=n)


@st.composite
def linear_systems(
    draw: Any,
    dim: Size = None,
    controls: Size = None,
    *,
    sensors: int = 0,
    exact: bool = False,
    stable: bool = False,
    decades: int = 0,
) -> LinearSystem:
    """Systems with drift and noise. ``A``, ``B`` and the noise may be singular; sensor noise is not."""
    n, m = _size(draw, dim, 3), _size(draw, controls, 2)
    A = draw(matrices(n, n, exact=True))
    if stable:
        A = A / (1 + int(abs(A).sum(axis=1).max()))
    return LinearSystem(
        _as(A, exact),
        draw(matrices(n, m, exact=exact)),
        noise=draw(covariances(n, exact=exact, decades=decades)),
        drift=draw(matrices(n, exact=exact)),
        C=draw(matrices(sensors, n, exact=exact)) if sensors else None,
        sensor_noise=draw(covariances(sensors, exact=exact, definite=True, decades=decades)) if sensors else None,
    )


@st.composite
def passive_policies(
    draw: Any, system: LinearSystem, *, exact: bool = False, definite: bool = True, decades: int = 0
) -> GaussianPolicy:
    """Affine Gaussian policies that fit a system."""
    n, m = system.dim, system.control_dim
    cov = draw(covariances(m, exact=exact, definite=definite, decades=decades))
    return GaussianPolicy(cov, K=draw(matrices(m, n, exact=exact)), k=draw(matrices(m, exact=exact)))


class FiniteGame(NamedTuple):
    system: Any
    cost: Array
    passive: Array


@st.composite
def finite_games(
    draw: Any,
    states: Size = None,
    actions: Size = None,
    *,
    exact: bool = False,
    connected: bool = False,
    deterministic: bool = False,
    decades: int = 0,
) -> FiniteGame:
    """A finite system, a state cost and a passive policy. If ``connected``, the passive chain reaches every state."""
    n, m = _size(draw, states, 4), _size(draw, actions, 3)

    def distribution(size: int, favourite: int, others: int) -> Array:
        weights = np.array(draw(st.lists(st.integers(0, others), min_size=size, max_size=size)), dtype=object)
        weights[favourite] += 1
        return weights / Fraction(weights.sum())

    def target(action: int, state: int) -> int:
        return (state + 1) % n if connected and action == 0 else draw(st.integers(0, n - 1))

    P = np.array([[distribution(n, target(a, s), 0 if deterministic else 2) for s in range(n)] for a in range(m)])
    passive = np.array([distribution(m, 0, 2) for _ in range(n)])
    cost = draw(matrices(n, exact=True)) * draw(_scales(decades))
    return FiniteGame(FiniteSystem(_as(P, exact)), _as(cost, exact), _as(passive, exact))


class LQ(NamedTuple):
    system: LinearSystem
    Q: Array
    R: Array
    N: Array


@st.composite
def lq_problems(
    draw: Any,
    dim: Size = None,
    controls: Size = None,
    *,
    sensors: int = 0,
    exact: bool = False,
    stable: bool = False,
    decades: int = 0,
) -> LQ:
    """A system with a convex cost. ``Q`` may be singular, and ``R`` is not."""
    system = draw(linear_systems(dim, controls, sensors=sensors, exact=exact, stable=stable, decades=decades))
    n, m = system.dim, system.control_dim
    joint = draw(covariances(n + m, exact=True, decades=decades))
    R = joint[n:, n:] + draw(covariances(m, exact=True, definite=True, decades=decades))
    return LQ(system, _as(joint[:n, :n], exact), _as(R, exact), _as(joint[:n, n:], exact))
