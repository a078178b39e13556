"""Degenerate observed plants in fractions, and their posteriors by conditioning one dense Gaussian.

The fractions have denominators that floats cannot hold, so a rank in the rounded model is only right to rounding.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from flint import fmpq, fmpq_mat

import symlmg as sl


def fractions(rng, *shape, over=7):
    return np.vectorize(lambda k: fmpq(int(k), over), [object])(rng.integers(-9, 10, shape))


def floats(array):
    return np.array(array, dtype=float)


def identity(n):
    return np.eye(n, dtype=int).astype(object) * fmpq(1)


def inverse(matrix):
    return np.array(fmpq_mat(matrix.tolist()).inv().tolist(), dtype=object)


@dataclass(frozen=True)
class Plant:
    """The noises and the prior are ``G G'``, ``H H'`` and ``P P'``."""

    A: np.ndarray
    G: np.ndarray
    C: np.ndarray
    H: np.ndarray
    P: np.ndarray
    mean: np.ndarray
    drift: np.ndarray
    y: np.ndarray
    seen: np.ndarray

    def system(self, convert=floats, **more):
        W, V = self.G @ self.G.T, self.H @ self.H.T
        A, W, drift, C, V = map(convert, (self.A, W, self.drift, self.C, V))
        return sl.LinearSystem(A, noise=W, drift=drift, C=C, sensor_noise=V, **more)

    def readings(self, convert=floats):
        return np.where(self.seen, convert(self.y), np.nan)

    def prior(self, convert=floats):
        return {"mean": convert(self.mean), "cov": convert(self.P @ self.P.T)}

    def run(self, estimate, convert=floats, **options):
        return estimate(self.system(convert), self.readings(convert), **self.prior(convert), **options)

    def in_basis(self, T):
        """With the state ``T x``."""
        back = inverse(T)
        moved = {name: T @ getattr(self, name) for name in ("G", "P", "mean", "drift")}
        return replace(self, A=T @ self.A @ back, C=self.C @ back, **moved)

    def with_sensors(self, rows, scales=1):
        scales = np.broadcast_to(np.asarray(scales, dtype=object), len(rows))
        C, H = (part[rows] * scales[:, None] for part in (self.C, self.H))
        return replace(self, C=C, H=H, y=self.y[:, rows] * scales, seen=self.seen[:, rows])

    def shifted(self, origin):
        drift = self.drift + origin - self.A @ origin
        return replace(self, mean=self.mean + origin, drift=drift, y=self.y + self.C @ origin)


def plant(seed, n, p, steps, gaps=0.15):
    """Every rank is random, zero included. Some plants have modes that no noise reaches or no sensor sees."""
    rng = np.random.default_rng(seed)

    def root(size, rank):
        columns = fractions(rng, size, size)
        columns[:, rank:] *= 0
        return columns

    def sparse(matrix):
        return matrix * (rng.random(matrix.shape) < rng.choice([0.5, 1]))

    A = sparse(fractions(rng, n, n))
    A = A * fmpq(11, 1 + math.ceil(11 * abs(np.linalg.eigvals(floats(A))).max()))
    G, H, C = sparse(root(n, rng.integers(n))), sparse(root(p, rng.integers(p + 1))), sparse(fractions(rng, p, n))
    P, mean, drift = root(n, rng.choice([n, rng.integers(n + 1)])), fractions(rng, n), fractions(rng, n)
    x, y = mean + P @ fractions(rng, n), []
    for _ in range(steps):
        y.append(C @ x + H @ fractions(rng, p))
        x = A @ x + drift + G @ fractions(rng, n)
    made = Plant(A, G, C, H, P, mean, drift, np.array(y), rng.random((steps, p)) >= gaps)
    return made.in_basis(identity(n) + fractions(rng, n, n, over=11 * n)) if rng.random() < 0.5 else made


def posterior(plant, *, smooth):
    """Means, covariances and the log-likelihood, from the joint law of all states and the present sensor noise."""
    (steps, p), n = plant.y.shape, len(plant.A)
    m, S = plant.mean, plant.P @ plant.P.T
    means, covs, likelihood = [], [], 0.0
    for t in range(steps):
        forms = np.hstack([np.zeros((p, len(m) - n), int), plant.C, identity(p)])
        m, apart = np.append(m, [0] * p), np.zeros((p, len(m)), int)
        S = np.block([[S, apart.T], [apart, plant.H @ plant.H.T]])
        for form, reading in zip(forms[plant.seen[t]], plant.y[t][plant.seen[t]]):
            shared, surprise = S[:, -n - p :] @ form[-n - p :], reading - form @ m
            if (variance := form @ shared) == 0:
                assert surprise == 0
                continue
            m, S = m + shared * (surprise / variance), S - np.outer(shared, shared / variance)
            logarithm = math.log(int(variance.p)) - math.log(int(variance.q))
            likelihood -= (math.log(2 * math.pi) + logarithm + float(surprise * surprise / variance)) / 2
        m, S = m[:-p], S[:-p, :-p]
        means.append(m[-n:])
        covs.append(S[-n:, -n:])
        cross = plant.A @ S[-n:]
        m = np.append(m, plant.A @ m[-n:] + plant.drift)
        S = np.block([[S, cross.T], [cross, cross[:, -n:] @ plant.A.T + plant.G @ plant.G.T]])
        if not smooth:
            m, S = m[-n:], S[-n:, -n:]
    if smooth:
        means, covs = m.reshape(-1, n)[:-1], [S[t * n : t * n + n, t * n : t * n + n] for t in range(steps)]
    return floats(means), floats(covs), likelihood
