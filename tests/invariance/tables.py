"""Small random tables, and their values in 1,000 digits, which no spread of float64 numbers can spoil."""

import flint
import numpy as np

import symlmg as sl

BITS = 3600
KINDS = ("horizon", "discounted", "average", "exit")
STEPS, DISCOUNT = 6, 0.9


def criterion_of(kind, final):
    """State 0 is the exit."""
    return {
        "horizon": sl.FiniteHorizon(STEPS, final=final),
        "discounted": sl.Discounted(DISCOUNT),
        "average": sl.AverageCost(),
        "exit": sl.FirstExit([0], final=final),
    }[kind]


def random_table(rng, size=9, actions=3):
    """Rows of one or two moves, in eighths. Action 0 can step round a ring, and nothing leads to the last state."""
    P = np.zeros((actions, size, size))
    for action, state in np.ndindex(actions, size):
        first, second = rng.integers(size - 1, size=2)
        chance = rng.choice([1, 1, 0.5, 0.875])
        P[action, state, first if action else (state - 1) % (size - 1)] += chance
        P[action, state, second] += 1 - chance
    return P


def _long(array):
    return np.frompyfunc(flint.arb, 1, 1)(np.asarray(array, float))


def _middle(array):
    return np.frompyfunc(lambda number: flint.arb(number).mid(), 1, 1)(array)


def _evaluated(chain, cost, final, kind):
    """The value and the average cost. An average is the limit of a vanishing discount."""
    discount = {"discounted": flint.arb(DISCOUNT), "average": 1 - flint.arb(2) ** -1100, "exit": 1}[kind]
    matrix, cost = np.eye(len(cost), dtype=int) - chain * discount, cost.copy()
    if kind == "exit":
        matrix[0], cost[0] = np.eye(len(cost), dtype=int)[0].tolist(), final[0]
    solved = flint.arb_mat(matrix.tolist()).solve(flint.arb_mat(cost[:, None].tolist()), algorithm="approx")
    return _middle(np.array(solved.entries())), discount


def _finished(value, discount, kind):
    """The value as floats, and the average cost. Under one, the least value of a reachable state is zero."""
    if kind != "average":
        return value.astype(float), None
    return (value - value[:-1].min()).astype(float), float(value[0] * (1 - discount))


def best_values(P, cost, final, kind):
    """By policy iteration: the value, the average cost, and how much each action loses against the best."""
    with flint.ctx.workprec(BITS):
        P, cost, final, states = _long(P), _long(cost), _long(final), np.arange(len(cost))
        value, discount, policy = final, 1, np.zeros(len(cost), int)
        for _ in range(STEPS if kind == "horizon" else 200):
            if kind != "horizon":
                value, discount = _evaluated(P[policy, states], cost[states, policy], final, kind)
            Q = _middle(cost + (P @ value).T * discount)
            regret = (Q - Q.min(axis=1, keepdims=True)).astype(float)
            if kind == "horizon":
                value = Q.min(axis=1)
            elif (regret[states, policy] < 1e-310).all():
                break
            policy = np.where(regret[states, policy] < 1e-310, policy, Q.argmin(axis=1))
        return *_finished(value, discount, kind), regret


def tilted_values(chain, cost, final, kind, alpha):
    """By Newton's method: the value and the average cost."""
    with flint.ctx.workprec(BITS):
        links, chain, cost, final = chain > 0, _long(chain), _long(cost), _long(final)
        tilt = flint.arb(alpha) - 1

        def backup(value):
            if alpha == 1:
                return chain @ value, chain
            expected, weights = np.empty(len(value), object), chain * 0
            for state, row in enumerate(links):
                exponents = _middle(value[row] * tilt)
                shares = chain[state, row] * [gap.exp() if gap > -3000 else 0 for gap in exponents - exponents.max()]
                expected[state] = (exponents.max() + shares.sum().log()) / tilt
                weights[state, row] = shares / shares.sum()
            return _middle(expected), _middle(weights)

        if kind == "horizon":
            value = final
            for _ in range(STEPS):
                value = cost + backup(value)[0]
            return _finished(value, 1, kind)
        value, discount = _evaluated(chain, cost, final, kind)
        for _ in range(300):
            expected, weights = backup(value * discount)
            old, value = value, _evaluated(weights, cost + expected - weights @ value * discount, final, kind)[0]
            if (abs((value - old).astype(float)) <= 1e-30 * abs(cost.astype(float)).min()).all():
                return _finished(value, discount, kind)
        raise AssertionError("The oracle did not converge.")
