"""Expectations in matrices equal those of the kernels, at every size."""

import pickle

import numpy as np
import pytest
import sympy
from sympy import Determinant, Identity, Trace, exp

import symlmg as sl

from .symbols import (
    L2,
    SIZES,
    SYMBOLS,
    A,
    B,
    C,
    E,
    L,
    P,
    Q,
    T,
    V,
    W,
    agree,
    b,
    evaluated,
    mu,
    n,
    q,
    u,
    values_at,
    x,
    y0,
    z,
    z2,
)


def line(a):
    if isinstance(a, np.ndarray):
        return sum(entry * coordinate for entry, coordinate in zip(a.flat, sl.coordinates(len(a))))
    return sl.GaussPoly.from_sympy(a.T * x, x)


FUNCTIONS = {
    "bump": lambda v: sl.gaussian(v[z], cov=v[L]),
    "bump times line": lambda v: sl.gaussian(v[z], cov=v[L]) * line(v[q]),
    "bump times bowl": lambda v: sl.gaussian(v[z], cov=v[L]) * (sl.quadratic(v[Q], center=v[z2]) - line(v[q]) + 2),
    "alike bumps": lambda v: sl.gaussian(v[z], cov=v[L]) * sl.gaussian(v[z2], cov=3 * v[L]) * line(v[q]),
    "unlike bumps": lambda v: sl.gaussian(v[z], cov=v[L]) * sl.gaussian(v[z2], cov=v[L2]) * sl.quadratic(v[Q]),
    "wall": lambda v: sl.gaussian(v[y0], cov=v[E]).affine(v[C]) * sl.quadratic(v[Q]) / 3 - 1,
    "third moment": lambda v: line(v[q]) * sl.quadratic(v[Q], center=v[z]) + line(v[q]) ** 2 * line(v[z]),
    "fourth moment": lambda v: sl.quadratic(v[Q], center=v[z]) * sl.quadratic(v[V]) + sl.quadratic(v[Q]) ** 2,
    "four lines": lambda v: line(v[q]) ** 2 * line(v[z]) * line(v[z2]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_the_kernels(name):
    f = FUNCTIONS[name](SYMBOLS)
    expected, moved = f.expect(mu, P), f.propagate(A, b, W).propagate(B, cov=T)
    assert isinstance(expected, sympy.Expr) and not expected.is_Matrix
    value = moved(u)
    assert not any(part.arg in (A, W, P, T) for part in (expected + value).atoms(sympy.Inverse))
    for v in map(values_at, SIZES):
        kernel = FUNCTIONS[name](v)
        agree(expected, v, kernel.expect(v[mu].ravel(), v[P]))
        agree(f.gradient(x), v, kernel.gradient(v[x].ravel()))
        agree(value, v, kernel.propagate(v[A], v[b], v[W]).propagate(v[B], cov=v[T])(v[u].ravel()))
    assert f.propagate(A, b, W).subs(v)(v[x].ravel()) == pytest.approx(kernel.propagate(v[A], v[b], v[W])(v[x].ravel()))


def test_published_forms():
    assert str((sl.quadratic(2 * Q) ** 2).expect(0, P)) == "Trace(P*Q)**2 + 2*Trace(P*Q*P*Q)"
    kernel = sl.gaussian(z, cov=L).expect(mu, P)
    assert str(kernel) == "exp(-(mu - z).T*(L + P)**(-1)*(mu - z)/2)/sqrt(Determinant(I + P*L**(-1)))"


@pytest.mark.parametrize(
    "expr",
    [
        x.T * A * x + 3 * q.T * x,
        (x.T * A * x)[0, 0] ** 2 - (q.T * x)[0, 0],
        ((x - z).T * A * (x - q))[0, 0],
        Trace(A * x * x.T * V * x * x.T),
        exp(-Trace((x - z).T * L * (x - z)) / 2) * Trace(q.T * x),
        exp(-((x - z).T * L * (x - z))[0, 0] / 2),
        exp(-x.T * L * x + q.T * x),
        exp(-(x - z).T * L * (x - z) / 2),
        exp(-Trace((C * x - y0).T * E.inv() * (C * x - y0)) + 1),
    ],
    ids=range(9),
)
def test_reading_an_expression(expr):
    f, v = sl.GaussPoly.from_sympy(expr, x), values_at(SIZES[1])
    explicit = {s: sympy.ImmutableMatrix(value) for s, value in v.items()}
    typed = expr.xreplace(explicit | {s: sympy.S(size) for s, size in SIZES[1].items()}).doit()
    kernel = f.subs(v)
    assert kernel(v[x].ravel()) == pytest.approx(float(typed[0] if typed.is_Matrix else typed))
    agree(f.expect(mu, P), v, kernel.expect(v[mu].ravel(), v[P]))


def test_every_way_to_evaluate():
    found, v = (sl.gaussian(z, cov=L) * sl.quadratic(Q)).expect(mu, P), values_at(SIZES[1])
    v = {symbol: v[symbol] for symbol in (z, L, Q, mu, P)}
    explicit, expected = {s: sympy.Matrix(value) for s, value in v.items()}, evaluated(found, v)
    sized = {s.subs(n, 2): value.as_immutable() for s, value in explicit.items()}
    for value in (
        found.subs(explicit),
        found.subs(explicit | {n: 2}).doit(),
        found.subs(n, 2).subs(sized),
        found.subs(n, 2).doit().xreplace(sized).doit(),
        sympy.lambdify(list(sized), found.subs(n, 2), "numpy")(*v.values()),
        sl.lambdify(list(sized), found.subs(n, 2))(*v.values()),
        evaluated(pickle.loads(pickle.dumps(found)), v),
    ):
        assert float(value) == pytest.approx(expected)
    bump = sl.gaussian(z, cov=L).expect(mu, P)
    assert sympy.lambdify(list(v), bump)(*v.values()) == pytest.approx(evaluated(bump, v))
    round_bump = sl.gaussian(z, cov=2).expect(mu, 3)
    agree(round_bump, v, sl.gaussian(v[z], cov=2).expect(v[mu].ravel(), 3))
    batch = evaluated(found, v | {mu: np.array([v[mu].ravel(), [0, 1], [2, 0]])})
    assert batch.shape == (3,) and batch[0] == pytest.approx(expected)


def test_a_determinant_of_many_rows_stays_in_range():
    f = sl.lambdify([L, P], sympy.log(Determinant(L)) + Determinant(P) ** sympy.Rational(1, 400))
    assert f(np.eye(400) / 1e3, np.eye(400) * 1e3) == pytest.approx(400 * np.log(1e-3) + 1e3)


def test_declarations_remove_conditions_and_are_checked():
    conditions = sl.gaussian(z, cov=L).propagate(cov=W).conditions
    assert list(map(str, conditions)) == ["L is positive definite", "W is positive semidefinite"]
    definite, noise = sl.positive_definite("L", n), sl.positive_semidefinite("W", n)
    f = sl.gaussian(z, cov=definite + A * noise * A.T).propagate(cov=noise) * sl.quadratic(sl.symmetric("Q", n))
    assert not f.conditions and not sl.gaussian(z, cov=sympy.Symbol("s", positive=True) * Identity(n)).conditions
    with sympy.assuming(sympy.Q.positive_definite(L)):
        assert not sl.gaussian(z, cov=L).conditions
    for call in (
        lambda: f.subs({"L": [[1, 2], [2, 1]]}),
        lambda: f.subs({"Q": [[1, 2], [0, 1]]}),
        lambda: sl.gaussian(z, cov=L).subs({L: [[0]]}),
        lambda: sl.lambdify([definite], Trace(definite))([[-1]]),
    ):
        with pytest.raises(sl.InputError, match=r"definite|symmetric"):
            call()


def test_a_declared_matrix_of_known_size_is_symmetric_in_its_entries():
    weight = sl.symmetric("Q", 2)
    assert sl.quadratic(weight).expect([1, 1], 0) == weight[0, 0] / 2 + weight[1, 0] + weight[1, 1] / 2


def test_a_diagonal_covariance():
    v = values_at(SIZES[2])
    v[q] = abs(v[q])
    expected = sl.gaussian(v[z], cov=v[q].ravel()).expect(v[mu].ravel(), v[P])
    agree(sl.gaussian(z, cov=sympy.DiagMatrix(q)).expect(mu, P), v, expected)


def test_values_may_come_a_few_at_a_time():
    f = (sl.gaussian(z, cov=L) * sl.quadratic(Q)).propagate(cov=W)
    g = f.subs({n: 2}).subs({"L": np.eye(2, dtype=int)}).subs({"z": [1, 0], "Q": [[2, 0], [0, 0]]})
    kernel = sl.gaussian([1, 0], cov=1) * sl.quadratic([[2, 0], [0, 0]])
    assert g.subs({"W": sympy.eye(2)})([0.5, 1.0]) == pytest.approx(kernel.expect([0.5, 1], 1))
    assert repr(pickle.loads(pickle.dumps(f))) == repr(f)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.gaussian(u, cov=L), "cov has shape"),
        (lambda: sl.gaussian(z, cov=L, on=[0]), "no formula with on"),
        (lambda: sl.gaussian(z, cov=0), "definite"),
        (lambda: sl.gaussian(z, cov=-Identity(n)), "definite"),
        (lambda: sl.gaussian(z, cov=L).integrate(), "integrate has no formula"),
        (lambda: sl.gaussian(z, cov=L) + sl.gaussian(0, cov=1), "coordinates"),
        (lambda: sl.gaussian(0, cov=1) * sl.gaussian(z, cov=L), "any size"),
        (lambda: sl.quadratic(Q) ** 4, "degree 8"),
        (lambda: sl.halfspace(z), "normal is written in matrices"),
        (lambda: sl.GaussPoly.from_sympy(sympy.sin(Trace(q.T * x)), x), "sin"),
        (lambda: sl.GaussPoly.from_sympy(exp(Trace(x.T * x)), x), "exp"),
        (lambda: sl.GaussPoly.from_sympy(x[0, 0], x), "no matrix formula"),
        (lambda: sl.quadratic(Q).subs({Q: np.eye(2), n: 3}), "has shape"),
        (lambda: sl.lambdify([Q, z], z.T * Q * z)(np.eye(2), [1, 2, 3]), "does not fit"),
        (lambda: sl.lambdify([Q], z.T * Q * z), "unknown symbol z"),
        (lambda: sl.symmetric("Q", 0), "size"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sl.InputError, match=words):
        call()
