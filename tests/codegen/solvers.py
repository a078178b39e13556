"""Small solvers that between them use everything that a trace can hold."""

from typing import NamedTuple

import numpy as np

from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.kernel import Kernel, run_routine
from symlmg.fields.linalg import back_substitute, eliminate, symmetrised
from symlmg.fields.staging import staged, subroutine
from symlmg.fields.trace import call

CONVERGED, STALLED, EXHAUSTED = range(3)


def _pendulum():
    routine = Routine("pendulum")
    x, u = routine.array("x", 2), routine.array("u")[()]
    following = [x[0] + 0.1 * x[1], x[1] + 0.1 * (u - call("sin", x[0]))]
    return routine.returns(following=following, cost=x @ x + 0.1 * u * u)


PENDULUM = _pendulum()


class Path(NamedTuple):
    states: np.ndarray
    controls: np.ndarray


@subroutine
def rollout(field, path, slopes, length):
    total = 0.0
    for t in range(len(path.controls)):
        following, cost = run_routine(field, PENDULUM, path.states[t], path.controls[t] - length * slopes[t])
        path.states[t + 1] = following
        total += cost
        if not total < np.inf:
            return np.inf
    return total


@staged
def _slopes(field, path, slopes):
    pull = field.zeros(2)
    for t in reversed(range(len(slopes))):
        x = path.states[t]
        slopes[t] = 0.2 * path.controls[t] + 0.1 * pull[1]
        curve = 1 - x[0] ** 2 / 2 + x[0] ** 4 / 24
        pull = 2 * x + np.array([pull[0] - 0.1 * curve * pull[1], pull[1] + 0.1 * pull[0]])


@staged
def descend(field, path, slopes, iterations, tolerance):
    """Gradient descent with a line search. Returns a status, the cost and the count of rollouts."""
    cost, rollouts = rollout(field, path, slopes, 0.0), 1
    for _ in range(iterations):
        _slopes(field, path, slopes)
        length, found = 4.0, np.inf
        while length > 1e-3 and not found < cost:
            length /= 2
            found = rollout(field, path, slopes, length)
            rollouts += 1
        if not found < cost:
            return STALLED, cost, rollouts
        for t in range(len(slopes)):
            path.controls[t] -= length * slopes[t]
        fall, cost = cost - found, found
        if fall <= tolerance * cost:
            return CONVERGED, cost, rollouts
    return EXHAUSTED, cost, rollouts


DESCEND = Kernel(descend, lengths=["path", "slopes"])


def descent_arguments(steps, iterations=30, start=0.5):
    path = Path(np.zeros((steps + 1, 2)), np.zeros(steps))
    path.states[0, 0] = start
    return path, np.zeros(steps), iterations, 1e-3


@staged
def sweep(field, F, H, gains, values):
    n = len(F)
    V = values[-1]
    for t in range(len(gains) - 1, -1, -1):
        M = symmetrised(H[min(t, len(H) - 1)] + field.matmul(F.T, field.matmul(V, F)))
        pivots, upper, carried = eliminate(M[n:, n:], M[n:, :n])
        if not min(pivots) > 0:
            return t
        solved = field.solve(M[n:, n:], M[n:, :n])
        gains[t] = (solved + back_substitute(upper, carried / pivots[:, None])) / 2
        V = symmetrised(M[:n, :n] - M[:n, n:] @ gains[t])
        values[t] = V
    return -1


SWEEP = Kernel(sweep, lengths=["H", "gains", "values"])


def sweep_arguments(n, m, steps):
    rng = np.random.default_rng(n)
    root = rng.normal(size=(n + m, 2 * (n + m))) / np.sqrt(n + m)
    values = np.zeros((steps + 1, n, n))
    values[-1] = np.eye(n)
    return rng.normal(size=(n, n + m)) / np.sqrt(n), (root @ root.T)[None], np.zeros((steps, m, n)), values


@staged
def score(field, start, controls, totals):
    for sample in field.lanes(len(totals)):
        x, total = start, 0.0
        for t in range(len(controls)):
            u = controls[t, sample]
            x, cost = run_routine(field, PENDULUM, x, u if abs(u) < 1 else 0.0)
            total += cost
        totals[sample] = total + sample


SCORE = Kernel(score, lengths=["controls", "totals"])


@staged
def _first_above(values, bar):
    for i in range(4):
        if values[i] != values[i]:
            continue
        if values[i] > bar:
            break
    else_found = i if values[i] > bar else -1
    return else_found


@staged
def tally(field, values, labels, counts, flag):
    """Integers, conditions and jumps of every sort."""
    seen, best, where = field.buffer(5, int), -np.inf, 0
    old, new = field.zeros(2), field.ones(2)
    for i in range(len(values)):
        label = labels[i]
        if label < 0 and not flag:
            continue
        elif label == 99:
            break
        seen[label % 5] += 1
        counts[0] += label // 3 + (values[i] > 0)
        if (i > 0 and 0 <= values[i - 1] < values[i]) or field.is_nan(values[i]):
            counts[1] += 1
        if max(best, values[i]) != best:
            best, where = values[i], i
        old, new = new, old + new * min(values[i], 1.0) if field.is_finite(values[i]) else old
    return seen, best, where + int(2.5 * where), _first_above(values, best / 2), new, where > 2


TALLY = Kernel(tally, lengths=["values", "labels"])


def tally_arguments(seed, dtype=np.int64):
    rng = np.random.default_rng(seed)
    values, labels = rng.normal(size=12), rng.integers(-9, 9, 12).astype(dtype)
    values[seed % 12] = np.nan
    labels[5 + seed % 9 :] = 99
    return values, labels, np.zeros(2, int), bool(seed % 2)
