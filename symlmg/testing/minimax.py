"""One stage of the game by nested numerical optimisation. It knows the definition, and nothing of the solution."""

from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from symlmg.fields import Array

ROUNDS, RATE = 60, 0.7


def stage_cost(passive: Array, Q: Array, log_policy: Array, log_applied: Array) -> float:
    """``KL(passive || policy) - KL(applied || policy) + E_applied Q``."""
    return float(passive @ (np.log(passive) - log_policy) + np.exp(log_applied) @ (Q - log_applied + log_policy))


def _supported(passive: Any, *others: Any) -> list[Array]:
    passive = np.asarray(passive, dtype=float)
    return [np.asarray(array, dtype=float)[passive > 0] for array in (passive, *others)]


def upper_value(passive: Any, Q: Any) -> float:
    """The controller's least cost, when the adversary moves second. ``Q`` is each action's cost to go.

    Both players take multiplicative gradient steps, the adversary many for each of the controller's. The inner
    problem is concave and the outer one convex, so where they settle is the optimum.
    """
    passive, Q = _supported(passive, Q)
    policy = applied = np.log(passive)
    for _ in range(ROUNDS):
        for _ in range(ROUNDS // 3):
            applied = _normalised(applied + RATE * (Q - applied + policy))
        cost = stage_cost(passive, Q, policy, applied)
        # Against the best reply, the cost's slope in the controller's logits is applied - passive.
        policy = _normalised(policy - RATE * (applied - np.log(passive)))
    return cost


def _normalised(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits)


def lower_value(passive: Any, Q: Any, log_factor: Any) -> float:
    """The controller's least cost, when the adversary has announced this factor."""
    passive, Q, log_factor = _supported(passive, Q, log_factor)

    def loss(logits: Array) -> tuple[float, Array]:
        policy, applied = log_softmax(logits), log_softmax(logits + log_factor)
        chances, gains = np.exp(applied), Q - log_factor
        return stage_cost(passive, Q, policy, applied), chances * (1 + gains - chances @ gains) - passive

    starts = np.log(passive), -log_factor
    searches = (minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 200}) for start in starts)
    return float(min(search.fun for search in searches))
