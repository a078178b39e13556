"""A ``GaussPoly`` gives the same answers in any units, origin, order of coordinates, stage and export."""

from dataclasses import dataclass, replace
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import symlmg as sl
from symlmg.algebra.numeric import evaluation

from ..exporting.targets import TARGETS, TOLERANCE, build
from ..helpers import close, gauss_hermite, seeds

SEEDS = seeds(3)
DIM = 3


@dataclass(frozen=True)
class Frame:
    """A description of space, in which the point ``x`` is ``(units * (x + origin))[order]``."""

    units: np.ndarray
    origin: np.ndarray
    order: np.ndarray

    def point(self, x):
        return (self.units * (x + self.origin))[..., self.order]

    def cov(self, matrix):
        return (matrix * np.outer(self.units, self.units))[np.ix_(self.order, self.order)]

    def plain_coordinates(self):
        typed = sl.coordinates(DIM)
        return [typed[i] / self.units[axis] - self.origin[axis] for axis, i in enumerate(np.argsort(self.order))]

    def slope(self, gradient):
        """A gradient in this frame, as one in the plain frame."""
        return gradient[..., np.argsort(self.order)] * self.units


PLAIN = Frame(np.ones(DIM), np.zeros(DIM), np.arange(DIM))


def frames(rng):
    """Each frame with the error that it allows: a far origin leaves the input fewer digits."""
    units, origin = 10.0 ** rng.uniform(-12, 12, DIM), rng.choice([-1, 1], DIM) * 2.0 ** rng.integers(17, 21, DIM)
    return [
        (replace(PLAIN, units=units), 1e-11),
        (replace(PLAIN, origin=origin), 1e-7),
        (Frame(units, origin, rng.permutation(DIM)), 1e-7),
    ]


def covariance(rng, rank=DIM):
    root = rng.normal(size=(DIM, rank))
    return root @ root.T / DIM + (rank == DIM) * 0.3 * np.eye(DIM)


def function(seed, frame, *, decaying=False):
    rng = np.random.default_rng(seed)
    u, v, w = frame.plain_coordinates()
    first, second = (sl.gaussian(frame.point(rng.normal(size=DIM)), cov=frame.cov(covariance(rng))) for _ in range(2))
    a, b, c, d = rng.normal(size=4)
    bumps = first * ((u - a) ** 2 + (u - v + b) * (w - c) + (v - d) ** 2) + second * (w + a) - first * second
    return bumps if decaying else bumps + (u - a) ** 4 + (u + b * v - c) ** 2 + (v - d) ** 2 * (w - b) + (u - d) ** 2


@pytest.fixture
def own_kernels(stage, monkeypatch):
    monkeypatch.setattr(evaluation, "_kernels", {})


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_derivatives(seed, own_kernels):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(7, DIM))
    value, gradient, hessian = function(seed, PLAIN).derivatives(points, 2)
    for frame, error in frames(rng)[:: 1 if len(SEEDS) > 3 else -3]:
        found = function(seed, frame).derivatives(frame.point(points), 2)
        close(found[0], value, error)
        close(frame.slope(found[1]), gradient, error)
        close(frame.slope(frame.slope(found[2]).mT), hessian, error)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, DIM])
def test_expectations_and_maps(seed, rank):
    rng = np.random.default_rng(seed)
    mean, cov, f = rng.normal(size=DIM), covariance(rng, rank) / 20, function(seed, PLAIN)
    A, b = rng.normal(size=(DIM, rank)) @ rng.normal(size=(rank, DIM)) / DIM, rng.normal(size=DIM)
    expected = [gauss_hermite(f, mean, cov, 24), gauss_hermite(f, A @ mean + b, cov, 24), f(A @ mean + b)]
    for frame, error in frames(rng):
        g, at, noise = function(seed, frame), frame.point(mean), frame.cov(cov)
        matrix = (A * frame.units[:, None] / frame.units)[np.ix_(frame.order, frame.order)]
        drift = frame.point(b - A @ frame.origin)
        found = [g.expect(at, noise), g.propagate(matrix, drift, noise)(at), g.affine(matrix, drift)(at)]
        close(found, expected, max(error, 1e-9))


@pytest.mark.parametrize("seed", SEEDS)
def test_integrals(seed):
    expected = function(seed, PLAIN, decaying=True).integrate(field=30)
    for frame, error in frames(np.random.default_rng(seed)):
        close(function(seed, frame, decaying=True).integrate() / frame.units.prod(), expected, error)


@pytest.mark.parametrize("seed", SEEDS)
def test_degenerate_rank_has_no_integral(seed):
    rng = np.random.default_rng(seed)
    f, g = (sl.gaussian(rng.normal(size=DIM), cov=covariance(rng)) for _ in range(2))
    for _ in range(5):
        whole = rng.integers(-5, 6, (DIM, DIM - 1)) @ rng.integers(-5, 6, (DIM - 1, DIM))
        rounded = rng.normal(size=(DIM, DIM - 1)) @ rng.normal(size=(DIM - 1, DIM))
        for flat in (f.affine(whole), f.affine(whole) * g.propagate(whole, cov=1), f.affine(rounded)):
            with pytest.raises(sl.IllPosedError, match="infinite"):
                flat.integrate()
    thin = sl.gaussian(0, cov=1e-40).affine([[1, 1]]) * sl.gaussian([0, 0], cov=1)
    assert_allclose(thin.integrate(), np.sqrt(2) * np.pi * 1e-20, rtol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_offset_or_an_unused_wall_changes_nothing_else(seed):
    points, f = np.random.default_rng(seed).normal(size=(5, DIM)), function(seed, PLAIN)
    wall = 1e200 * sl.gaussian(np.full(DIM, 100), cov=1)
    close((f + wall)(points), f(points), 1e-13)
    close((f + 1e18).gradient(points), f.gradient(points), 1e-11)
    close((f + wall).expect(points, 1), f.expect(points, 1), 1e-13)


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_exports(seed, target, tmp_path):
    if target == "jax":
        pytest.importorskip("jax")
    rng = np.random.default_rng(seed)
    point, f, (frame, error) = rng.normal(size=DIM), function(seed, PLAIN), frames(rng)[-1]
    call = build(function(seed, frame), tmp_path, target)
    close(call("value", frame.point(point)), [f(point)], error)
    close(frame.slope(call("gradient", frame.point(point))), f.gradient(point), error)


@pytest.mark.parametrize("target", ["numpy", "c32"])
@pytest.mark.parametrize("seed", SEEDS[: 2 * len(SEEDS) // 3])
def test_symbols_of_either_sign(seed, target, tmp_path):
    def make(center, width, gain, weight):
        u, v = sl.coordinates(2)
        bump = sl.gaussian([center, 0], cov=[width**2, 1]) * ((u - center) ** 2 + weight * v + (u - 1) ** 2)
        return (bump / gain).propagate([[gain, 0], [1, width]], [weight, 0], [[weight**2, 0], [0, 0]])

    rng, symbols = np.random.default_rng(seed), sympy.symbols("c s g w", real=bool(seed % 2) or None)
    values, point = rng.choice([-1, 1], 4) * rng.uniform(0.5, 1.5, 4), rng.normal(size=2)
    f, numeric, at = make(*symbols), make(*values), dict(zip(symbols, values))
    close(f.expect(point, 1).subs(at), numeric.expect(point, 1))
    close(f.integrate().subs(at), numeric.integrate())
    close(f.subs(at | dict(zip(["x0", "x1"], point))), numeric(point))
    close(f.lambdify(symbols).hessian(point, *values), numeric.hessian(point))
    call = build(f, tmp_path, target, parameters=symbols)
    close(call("gradient", point, *values), numeric.gradient(point), TOLERANCE[target])
    with mpmath.workdps(40):
        slope = mpmath.diff(lambda s: make(values[0], s, *values[2:]).expect(point, 0, field=90), values[1], h=1e-12)
    close(f.diff(symbols[1]).subs(at)(point), slope, 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("boxed", [False, True])
def test_the_bound_of_prune_is_true(seed, boxed):
    rng = np.random.default_rng(seed)
    centers, heights = rng.normal(size=(60, DIM)) * 0.03, rng.normal(size=60) * 10.0 ** rng.uniform(-5, 0, 60)
    points = rng.uniform(-2, 2, (400, DIM)) * (1 if boxed else 10.0 ** rng.uniform(0, 6, (400, DIM)))
    points[:200] = rng.uniform(-2, 2, (200, DIM))
    cov = covariance(rng)
    for frame, _ in [(PLAIN, 0), *frames(rng)]:
        u, v, _ = frame.plain_coordinates()
        ridge = sl.gaussian([0], cov=1).affine(
            np.eye(DIM)[[np.argsort(frame.order)[0]]] / frame.units[0], -frame.origin[0]
        )
        f = sum(h * sl.gaussian(frame.point(c), cov=frame.cov(cov)) for c, h in zip(centers, heights))
        f += 1e-7 * ridge * u * v
        box = frame.point(np.outer([-2, 2], np.ones(DIM))).T if boxed else None
        smaller, bound = sl.prune(f, 1e-3, bounds=box)
        assert smaller.term_count < 55 and bound <= 1e-3
        assert abs(smaller(frame.point(points)) - f(frame.point(points))).max() <= bound


def random_polynomial(rng, coordinates, places, depth):
    """Sums and products of distances from some places, as a function; and the same for exact values and sizes."""
    if not depth:
        place, slopes = places[rng.integers(len(places))], rng.permutation(DIM * [0] + [1, 2, -1])[:DIM].tolist()
        slopes[rng.integers(DIM)] = 1
        shift = int(slopes @ place) + int(rng.integers(-2, 3))

        def form(x):
            return sum(slope * entry for slope, entry in zip(slopes, x)) - shift

        return form(coordinates), lambda x: np.array([form(x), abs(form(x))], dtype=object)
    (f, first), (g, second) = (random_polynomial(rng, coordinates, places, rng.integers(depth)) for _ in range(2))
    weight = 10 ** int(rng.choice([0, 0, 1, 9]))
    if rng.random() < 0.3:
        return f * g, lambda x: first(x) * second(x)
    return weight * f**2 + g * g + 1, lambda x: weight * first(x) ** 2 + second(x) ** 2 + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_polynomials_about_far_places(seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        places = rng.integers(-(10**6), 10**6, (rng.integers(1, 3), DIM))
        f, exact = random_polynomial(rng, sl.coordinates(DIM), places, 3)
        for point in np.repeat(places, 3, axis=0) + rng.integers(-20, 20, (3 * len(places), DIM)) / 8 + 1 / 64:
            value, size = exact(list(map(Fraction, point)))
            assert abs(f(point) - value) <= 1e-7 * size


def test_empty_batches(own_kernels):
    exact = function(0, PLAIN) * sympy.Symbol("a")
    for f in (function(0, PLAIN), 0 * function(0, PLAIN)):
        shapes = [part.shape for part in f.derivatives(np.empty((2, 0, DIM)), 2)]
        assert shapes == [(2, 0), (2, 0, DIM), (2, 0, DIM, DIM)]
        assert f.expect(np.empty((0, DIM)), 1).shape == f.lambdify()([]).shape == (0,)
    assert exact.expect(np.empty((0, DIM)), 1).shape == (0,)
    g = exact.lambdify([sympy.Symbol("a")])
    assert g.gradient(np.zeros(DIM), []).shape == g.gradient(np.empty((0, DIM)), [1]).shape == (0, DIM)


@pytest.mark.parametrize("count", [1, 40])
def test_points_that_are_not_finite(count, own_kernels, tmp_path):
    u, v = sl.coordinates(2)
    f = sl.gaussian([1], cov=1, on=[0], dim=2)
    assert_array_equal(f([[1, np.nan], [np.nan, 0], [np.inf, 0], [1, -np.inf]] * count)[:4], [1, np.nan, 0, 1])
    odd = [np.nan, np.inf, -np.inf, 1e200, 0.5]
    for g in (f * v, u**2 + v**2, f + u):
        call = build(g, tmp_path, "numpy")
        for point in np.array([[a, b] for a in odd for b in odd]):
            for name, method in (("value", g), ("gradient", g.gradient), ("hessian", g.hessian)):
                with np.errstate(all="ignore"):
                    expected = call(name, point)
                assert_allclose(method(np.tile(point, (count, 1)))[0].ravel(), expected, rtol=1e-13)
