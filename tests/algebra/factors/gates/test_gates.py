"""Switches, half-spaces, boxes and polygons against quadrature and against the textbook."""

import itertools
import math
import pickle

import numpy as np
import pytest
import sympy
from scipy import integrate, special
from sympy import Abs, Heaviside, Max, Min, Piecewise, Rational, erf, erfc, exp, sign

import symlmg as sl

x, y, z, m = sympy.symbols("x y z m", real=True)
s = sympy.Symbol("s", positive=True)
read = sl.GaussPoly.from_sympy
COV = np.array([[0.5, -0.3], [-0.3, 0.8]])
NOTCHED = [[0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3], [0, 3]]


def in_pieces(ends, count=40):
    """Gauss-Legendre nodes and weights between consecutive ends."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    low, width = np.array(ends[:-1], float)[:, None], np.diff(ends)[:, None]
    return (low + width * (nodes + 1) / 2).ravel(), (width * weights / 2).ravel()


def plane_average(function, mean, cov, xs, ys):
    """Over the rectangle from the first to the last of ``xs`` and ``ys``, in which the function is smooth by pieces."""
    (u, du), (v, dv) = in_pieces(xs), in_pieces(ys)
    gaps = np.stack(np.meshgrid(u - mean[0], v - mean[1], indexing="ij"), axis=-1)
    density = np.exp(-((gaps @ np.linalg.inv(cov)) * gaps).sum(-1) / 2) / (2 * np.pi * np.linalg.det(cov) ** 0.5)
    return du @ (function(u[:, None], v) * density) @ dv


LINES = [
    Max(x, 0) ** 3,
    Abs(x - 1) * exp(-(x**2)),
    sign(x) * exp(x / 2),
    Min(Max(2 * x, -1), 2) ** 2,
    Piecewise((x**2 / 2, Abs(x) < 1), (Abs(x) - Rational(1, 2), True)),
    Piecewise((x, (x < -1) | (x >= 2)), (3, (x > 0) & (x <= 1)), (0, True)),
    exp(-Abs(x)),
    Abs(Abs(x) - 1),
    x * erf(x) ** 2,
    erfc(2 * x - 1) * Heaviside(1 - x) * x**2,
    erf(Max(x, 0)),
]


@pytest.mark.parametrize("expr", LINES, ids=str)
def test_switches_on_a_line(expr):
    f, plain = read(expr, [x]), sympy.lambdify(x, expr, ["scipy", "numpy"])
    points, weights = in_pieces([-9, -4, -1, -0.5, 0, 1, 2, 5, 9])
    assert f(points) == pytest.approx(plain(points), rel=1e-13, abs=1e-13)
    expected = weights @ (plain(points) * np.exp(-((points - 0.3) ** 2) / 1.28)) / math.sqrt(1.28 * math.pi)
    assert f.expect(0.3, 0.64) == pytest.approx(expected, rel=1e-11)
    assert f.propagate(1, 0.1, 0.14).expect(0.2, 0.5) == pytest.approx(expected, rel=1e-11)
    formula = f.expect(m, s**2)
    assert float(formula.subs({m: Rational(3, 10), s: Rational(4, 5)})) == pytest.approx(expected, rel=1e-11)
    assert float(f.expect(0.3, 0.64, field=20)) == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("cov", [COV, np.diag([0.5, 0.8])], ids=["correlated", "independent"])
def test_a_polynomial_and_a_gaussian_in_regions(cov):
    expr = (x**3 * y - 2 * x * y + y**2 + 1) * exp(x / 3 - (x - y) ** 2 / 4)
    f, plain, mean = read(expr, [x, y]), sympy.lambdify([x, y], expr), [0.4, 1.1]
    inside = plane_average(plain, mean, cov, [0, 3], [0, 3])
    assert (f * sl.box(0, [3, 3])).expect(mean, cov) == pytest.approx(inside, rel=1e-11)
    notched = inside - plane_average(plain, mean, cov, [1, 2], [1, 3])
    assert (f * sl.polygon(NOTCHED)).expect(mean, cov) == pytest.approx(notched, rel=1e-10)
    strip = plane_average(plain, mean, cov, [0, 3], [-9, -3, 1])
    assert (f * sl.box([0, -np.inf], [3, 1])).expect(mean, cov) == pytest.approx(strip, rel=1e-11)


def test_the_largest_of_correlated_normals():
    assert read(Max(x, y), [x, y]).expect([0, 0], sympy.eye(2)) == 1 / sympy.sqrt(sympy.pi)
    w = sympy.Symbol("w")
    best = read(Max(x, y, z, w), [x, y, z, w])
    assert best.expect(np.zeros(4), 1) == pytest.approx(6 * math.atan(math.sqrt(2)) / math.pi**1.5, rel=1e-12)
    points = np.array(list(itertools.product([0.0, 1.0], repeat=4)))
    assert (best(points) == points.max(axis=1)).all()
    second = read(Max(x, y, z, w) ** 2, [x, y, z, w]).expect(np.zeros(4), 1)
    assert second == pytest.approx(1 + math.sqrt(3) / math.pi, rel=1e-9)


@pytest.mark.parametrize("mean", [[-5.0, 1.5], [1.5, 9.0], [8.0, -3.0], [1.0, 1.0], [0.0, 0.0], [1.5, 0.0]])
def test_far_tails_edges_and_vertices(mean):
    parts = [([0, 1], [0, 1, 2, 3]), ([1, 2], [0, 1]), ([2, 3], [0, 1, 2, 3])]
    expected = sum(plane_average(lambda u, v: 1, mean, COV, *part) for part in parts)
    for vertices in (NOTCHED, NOTCHED[::-1], [*NOTCHED, NOTCHED[0]]):
        assert sl.polygon(vertices).expect(mean, COV) == pytest.approx(expected, rel=1e-10, abs=0)


def test_a_notch_and_a_speck_keep_their_digits():
    expected = 2 * special.ndtr(-10) * (1 - special.ndtr(-20))
    assert sl.polygon(NOTCHED).expect([1.5, 2], 0.05**2) == pytest.approx(expected, rel=1e-10, abs=0)
    speck = sl.polygon(1e-6 * np.array(NOTCHED))
    expected = 7e-12 * plane_average(lambda u, v: 1, [0.5, 1], COV, [1e-6, 2e-6], [1e-6, 12e-6 / 7]) / (5e-12 / 7)
    assert speck.expect([0.5, 1], COV) == pytest.approx(expected, rel=1e-9, abs=0)


def test_points_on_shared_edges_count_once():
    shape = sl.polygon(0.1 * np.array(NOTCHED) + 0.7)
    u, v = np.meshgrid(np.arange(-2, 27) / 8, np.arange(-2, 27) / 8)
    sides = [np.minimum.reduce([u - a, b - u, v - c, 3 - v]) for a, b, c in ((0, 3, 0), (1, 2, 1))]
    clear = (sides[0] != 0) & (sides[1] != 0)
    found = shape(0.1 * np.stack([u, v], axis=-1) + 0.7)
    assert (found == ((sides[0] > 0) & (sides[1] < 0)))[clear].all()
    assert set(sl.polygon(NOTCHED)(np.stack([u, v], axis=-1)).ravel().round(14)) <= {0, 0.25, 0.5, 0.75, 1}


@pytest.mark.parametrize("region", [sl.box([0, 0], [1, 2]), sl.polygon([[0, 0], [1, 0], [1, 2], [0, 2]])])
def test_noise_of_rank_one(region):
    f = region * read(1 + x**2 * y, [x, y])
    for mean, direction in itertools.product([[0.5, 0.5], [-0.25, 0.5]], [[1, 0], [1, 2], [0.3, -0.7], [0, 0]]):

        def along(t, mean=mean, direction=direction):
            u, v = np.add(mean, np.multiply(direction, t))
            return (0 < u < 1 and 0 < v < 2) * (1 + u * u * v) * math.exp(-t * t / 2) / math.sqrt(2 * math.pi)

        kinks = [(end - c) / d for c, d, top in zip(mean, direction, (1, 2)) if d for end in (0, top)]
        expected = integrate.quad(along, -9, 9, points=kinks or None, epsabs=1e-13)[0]
        assert f.expect(mean, np.outer(direction, direction)) == pytest.approx(expected, abs=1e-11)


def test_softness_is_a_gaussian_blur():
    points = np.random.default_rng(0).normal(size=(5, 3))
    for make, arguments in ((sl.halfspace, ([3, -4], 1)), (sl.box, ([0, -1], [1, np.inf])), (sl.polygon, (NOTCHED,))):
        soft = make(*arguments, softness=0.4, on=[2, 0], dim=3)
        assert soft(points) == pytest.approx(make(*arguments).expect(points[:, [2, 0]], 0.16), rel=1e-12)
        assert pickle.loads(pickle.dumps(soft))(points) == pytest.approx(soft(points))


@pytest.mark.parametrize("region", [sl.box([0, 0], [1, 2]), sl.polygon(NOTCHED[:3])], ids=["box", "polygon"])
def test_derivatives_agree_and_commute_with_averages(region):
    f, point = region * read(x * y + 1, [x, y]), np.array([0.3, 0.6])
    smooth = f.propagate(cov=COV)
    _, gradient, hessian = smooth.derivatives(point, 2)
    steps = 1e-5 * np.eye(2)
    assert gradient == pytest.approx((smooth(point + steps) - smooth(point - steps)) / 2e-5, abs=1e-9)
    assert hessian == pytest.approx((smooth.gradient(point + steps) - smooth.gradient(point - steps)) / 2e-5, abs=1e-8)
    for i, j in itertools.product(range(2), repeat=2):
        assert smooth.partial(i).partial(j)(point) == pytest.approx(hessian[i, j], abs=1e-12)
        assert f.partial(i).partial(j).expect(point, COV) == pytest.approx(hessian[i, j], abs=1e-12)
    assert not region.gradient(point).any() and region.partial(0)(point) == 0


def test_derivatives_of_kinks_and_in_parameters():
    assert read(Max(x, 0), [x]).diff(x).to_sympy([x]) == Heaviside(x)
    assert read(Abs(x), [x]).diff(x, 2).to_sympy([x]) == 2 * sympy.DiracDelta(x)
    slab, values = sl.box([m, 0], [m + s, 1]), {m: 0.2, s: 0.7}
    for f in (slab, slab.propagate(cov=sympy.Matrix([[s, s / 2], [s / 2, 1 + s]]))):
        for symbol, value in values.items():
            up, down = (f.subs(values | {symbol: value + step}).expect([0.1, 0.3], COV) for step in (1e-5, -1e-5))
            assert f.diff(symbol).subs(values).expect([0.1, 0.3], COV) == pytest.approx((up - down) / 2e-5, abs=1e-9)


@pytest.mark.parametrize(
    ("expr", "variables", "expected"),
    [
        (x**2 * exp(-s * x) * Heaviside(x), [x], 2 / s**3),
        (exp(-(x**2) / 2) * Max(x, 0), [x], 1),
        (exp(-Abs(x)) * sympy.cos(x) * x**2, [x], -1),
        (Max(s - Abs(x), 0), [x], s**2),
        (erfc(x) * Heaviside(x), [x], 1 / sympy.sqrt(sympy.pi)),
        (Piecewise((x * y, (x > 0) & (y > 0) & (x + 2 * y < 2)), (0, True)), [x, y], Rational(1, 6)),
        (exp(-((x - y) ** 2)) * Heaviside(1 - Abs(y)) * x**2, [x, y], 5 * sympy.sqrt(sympy.pi) / 3),
    ],
    ids=str,
)
def test_integrals_over_regions(expr, variables, expected):
    f = read(expr, variables)
    assert sympy.simplify(f.integrate() - expected) == 0
    numeric = f.subs({s: 1.5}) if f.free_symbols else f
    assert numeric.integrate(field="float64") == pytest.approx(float(sympy.S(expected).subs(s, 1.5)), rel=1e-12)


def test_areas_and_moments_of_regions():
    for softness in (0, 0.3):
        assert sl.polygon(NOTCHED, softness=softness).integrate() == pytest.approx(7)
        assert (sl.coordinates(3)[2] * sl.box(1, [2, 3, 5], softness=softness)).integrate() == pytest.approx(24)
    assert sl.polygon(np.array(NOTCHED) + 5e6).integrate() == pytest.approx(7, rel=1e-9)
    with pytest.raises(sl.IllPosedError, match="infinite"):
        sl.box([0, 0], [1, np.inf]).integrate()


def test_symbolic_positions():
    moved = sl.polygon([[u + m, v] for u, v in NOTCHED])
    loose = sl.polygon([[0, 0], [2, 0], [m, z], [0, 2]])
    for f, values, vertices in [
        (moved, {m: 0.5}, np.add(NOTCHED, [0.5, 0])),
        (loose, {m: 0.5, z: 0.75}, [[0, 0], [2, 0], [0.5, 0.75], [0, 2]]),
    ]:
        expected = sl.polygon(vertices).expect([1, 1], 1)
        assert f.subs(values).expect([1, 1], 1) == pytest.approx(expected, rel=1e-12)
        formula = sympy.lambdify(list(values), f.expect([1, 1], 1))
        assert formula(*values.values()) == pytest.approx(expected, rel=1e-10)
    with pytest.raises(sl.InputError):
        loose.subs({m: -1, z: 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.polygon([[0, 0], [1, 1], [1, 0], [0, 1]]), "crosses"),
        (lambda: sl.polygon([[0, 0], [1, 1], [2, 2]]), "crosses"),
        (lambda: sl.polygon([[0, 0], [1, 1]]), "at least three"),
        (lambda: sl.box([0, 2], [1, 1]), "low is above high"),
        (lambda: sl.box(0, 1, softness=-1), "softness"),
        (lambda: sl.halfspace([0, 0]), "normal is zero"),
        (lambda: read(Max(x**2, 1), [x]), "not affine"),
        (lambda: read(Piecewise((x, x > 0)), [x]), "no finite value"),
        (lambda: read(sympy.sin(x) * Heaviside(x), [x]).expect(0, 1), "gate times a wave"),
        (lambda: sl.box(0, np.ones(4)).expect(np.zeros(4), 1 + np.eye(4)), "limit of 3"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sl.SymlmgError, match=message):
        call()


def test_independent_gates_may_be_many():
    assert sl.box(-1, 1, dim=6).expect(np.zeros(6), 1) == pytest.approx(math.erf(0.5**0.5) ** 6, rel=1e-13)


def tail(z):
    return special.ndtr(-z)


ELL = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: 1 - sl.halfspace([1, 0], -7.0), tail(7)),
        (lambda: 5 - 5 * sl.box([-8, -8], [8, 8]), 20 * tail(8)),
        (lambda: 1 - sl.box([-8, -8], [8, 8]).propagate(cov=[[1e-30, 1e-30], [1e-30, 1e-30]]), 4 * tail(8)),
        (lambda: 1 - sl.polygon(16 * np.array(ELL) - [8, 8]), 2 * tail(8)),
        (lambda: 1 - sl.polygon(8 * np.array(ELL) - [12, 0]), 1 - (tail(-4) - tail(12)) * (0.5 - tail(8))),
        (lambda: read(sympy.Heaviside(x + 9) - sympy.Heaviside(x + 8), [x, y]), tail(8) - tail(9)),
        (lambda: read((1 + sympy.sign(x - 8)) / 2, [x, y]), tail(8)),
        (lambda: read(sympy.erfc(10 - x) / 2, [x, y]), tail(10 / 1.5**0.5)),
    ],
)
def test_differences_of_indicators_keep_their_tails(make, expected):
    assert make().expect([0.0, 0.0], 1) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("mean", [[0.3, 0], [4, -5], [-3, 1]])
def test_a_sliver_keeps_its_digits(mean):
    expected = sl.box([0, 0], [2, 1e-6]).expect(mean, COV)
    assert sl.polygon([[0, 0], [2, 0], [2, 1e-6], [0, 1e-6]]).expect(mean, COV) == pytest.approx(expected, 1e-7, 0)


def test_a_changed_covariance_is_seen():
    wall, cov = sl.halfspace([1], 1), np.ones((1, 1))
    assert wall.expect(0, cov) == pytest.approx(tail(1))
    cov *= 4
    assert wall.expect(0, cov) == pytest.approx(tail(0.5))


def test_identities_between_gates():
    ell, boxes, a = sl.polygon(ELL), sl.box([0, 0], [2, 1]) + sl.box([0, 1], [1, 2]), sympy.Symbol("a", real=True)
    equal = [
        (sympy.Max(x, y), (x + y + abs(x - y)) / 2),
        (sympy.Max(x, a) + sympy.Min(x, a), x + a),
        (sympy.erf(x), 1 - sympy.erfc(x)),
        (ell, boxes),
        (ell.propagate(cov=COV), boxes.propagate(cov=COV)),
        (ell.propagate(cov=1), boxes.propagate(cov=1)),
    ]
    assert all(sl.testing.same_function(first, second, [x, y]) for first, second in equal)
    speck = sl.box([7, 7], [7.001, 7.001])
    assert speck(sl.testing.same_function(ell, boxes + speck).point) == 1
    assert not sl.testing.same_function(sympy.Max(x, a), sympy.Max(x, 2 * a), [x])


def test_sums_that_cancel_on_one_side_keep_their_tails():
    hinge = read(Max(x - 8, 0), [x]).expect(0.0, 1)
    assert read((abs(x - 8) + x - 8) / 2, [x]).expect(0.0, 1) == pytest.approx(hinge, rel=1e-9, abs=0)
    excess, square = read((x - Max(-7, Min(x, 7))) ** 2, [x]), read(Max(x - 7, 0) ** 2, [x])
    assert excess.expect(0.0, 1) == pytest.approx(2 * square.expect(0.0, 1), rel=1e-9, abs=0)


def test_membership_of_an_interval():
    inside = Piecewise((1, sympy.Contains(x, sympy.Interval(0, 1) | sympy.Interval(2, sympy.oo))), (0, True))
    assert read(inside, [x]).expect(0.0, 1) == pytest.approx(0.5 - tail(1) + tail(2))
    with pytest.raises(sl.InputError, match="Contains"):
        read(Piecewise((1, sympy.Contains(x, sympy.Integers)), (0, True)), [x])


def test_a_hard_vertex_counts_by_its_angle():
    angles = np.arange(12) * np.pi / 6
    vertices = np.column_stack([np.cos(angles), np.sin(angles)])
    assert sl.polygon(vertices).expect(vertices, 0) == pytest.approx(5 / 12)
    assert sl.polygon(NOTCHED)(NOTCHED) == pytest.approx(np.array([1, 1, 1, 1, 3, 3, 1, 1]) / 4)


@pytest.mark.parametrize("low", [[-9, -9], [-8, -9]])
def test_a_box_with_a_hole_keeps_its_tails(low):
    outer, inner = sl.box(low, [9, 9]), sl.box([-8, -8], [8, 8])
    walls, sides = outer - inner, 2 + low.count(-9)
    assert walls.expect([0.0, 0.0], 1) == pytest.approx(sides * (tail(8) - tail(9)), rel=1e-9, abs=0)
    points = np.array(list(itertools.product([-10, -9, -8.5, -8, 0, 8, 8.5, 9], repeat=2)))
    assert (walls(points) == outer(points) - inner(points)).all()
    assert walls.expect([7, -8], COV) == pytest.approx(outer.expect([7, -8], COV) - inner.expect([7, -8], COV))


def test_an_outside_keeps_its_tails_however_it_is_typed():
    room = sl.polygon([[-8, -8], [8, -8], [8, 8], [-8, 8]])
    for outside in (-room + 1, (2 - 2 * room) / 2, -(room - 1), (m - m * room).subs({m: 1})):
        assert outside.expect([0.0, 0.0], 1) == pytest.approx(4 * tail(8), rel=1e-9, abs=0)
    first, second = sl.box([8, -1], [20, 1]), sl.box([-1, 8], [1, 20])
    either = pickle.loads(pickle.dumps(1 - (1 - first) * (1 - second)))
    assert either.expect([0.0, 0.0], 1) == pytest.approx(2 * tail(8) * (1 - 2 * tail(1)), rel=1e-9, abs=0)
    assert either([[9, 0], [0, 9], [9, 9]]).tolist() == [1, 1, 0]


@pytest.mark.parametrize("cost", [exp(-abs(x - 3)), x * exp(2 * x) * Heaviside(x) * Heaviside(2 - x)])
def test_a_random_walk_discounts_exponentials_that_gates_bound(cost):
    cost, walk = read(cost, [x]), sl.LinearSystem(1, 0.5)
    points = np.array([[0.3], [-4], [3]])
    expected = sl.solve_lmg(walk, cost, sl.FiniteHorizon(150, discount=0.8)).value[0](points)
    assert sl.solve_lmg(walk, cost, sl.Discounted(0.8)).value(points) == pytest.approx(expected, abs=1e-7)
    with pytest.raises(sl.IllPosedError, match="no bounded tail"):
        sl.solve_lmg(walk, read(exp(abs(x)), [x]), sl.Discounted(0.9))
