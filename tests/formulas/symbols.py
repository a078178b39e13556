"""Matrix symbols, and values for them at several sizes. Dynamics and noises are singular wherever they can be."""

import numpy as np
import sympy
from sympy import MatrixSymbol

import symlmg as sl

n, m, p, d = sympy.symbols("n m p d", integer=True, positive=True)
A, Q, V, W, L, L2, P, T = (MatrixSymbol(name, n, n) for name in ("A", "Q", "V", "W", "L", "L2", "P", "T"))
x, z, z2, mu, b, q = (MatrixSymbol(name, n, 1) for name in ("x", "z", "z2", "mu", "b", "q"))
u, r, k = (MatrixSymbol(name, m, 1) for name in "urk")
B, N, K = MatrixSymbol("B", n, m), MatrixSymbol("N", n, m), MatrixSymbol("K", m, n)
R, U, D = MatrixSymbol("R", m, m), MatrixSymbol("U", m, m), MatrixSymbol("D", n, d)
C, E = MatrixSymbol("C", p, n), MatrixSymbol("E", p, p)
y0, y1, y2 = (MatrixSymbol(f"y{t}", p, 1) for t in range(3))
DEFINITE, SEMIDEFINITE = (L, L2, R, E, Q), (V, W, P, T, U)
MATRICES = (A, Q, V, W, L, L2, P, T, x, z, z2, mu, b, q, u, r, k, B, N, K, R, U, D, C, E, y0, y1, y2)
SIZES = [{n: 1, m: 1, p: 1, d: 1}, {n: 2, m: 3, p: 3, d: 1}, {n: 4, m: 2, p: 2, d: 3}]
#: In place of values, so that one function builds both a formula and its kernel.
SYMBOLS = dict(zip(MATRICES, MATRICES))


def values_at(sizes):
    rng, found = np.random.default_rng(sizes[n]), {}
    for symbol in MATRICES:
        rows, columns = (sizes.get(size, 1) for size in symbol.shape)
        value = rng.standard_normal((rows, columns)) / (8 if symbol in (N, K) else 3)
        if symbol in (A, *SEMIDEFINITE) and rows > 1:
            value[:, 0] = 0
        if symbol in DEFINITE + SEMIDEFINITE:
            value = value @ value.T + np.eye(rows) * (symbol in DEFINITE)
        found[symbol] = value
    return found


def evaluated(expr, values):
    return sl.lambdify(list(values), expr)(*values.values())


def agree(expr, values, expected):
    np.testing.assert_allclose(np.ravel(evaluated(expr, values)), np.ravel(expected).astype(float), 1e-9, 1e-12)
