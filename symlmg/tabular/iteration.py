"""Value and policy iteration over an infinite horizon.

With a discount, each backup brackets the optimal value, and both methods stop when the bracket is tight. It is as wide
for one state as for another, so it does not serve where values differ widely in size. There, and without a discount,
they stop when the exact value of a policy shows that no state can improve on it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from symlmg.errors import ConvergenceError
from symlmg.fields import FLOAT, Array
from symlmg.progress import progress

from .backups import Backups, backups_of
from .factored import multiplied
from .linear_equations import SLOW, SlowChainError, is_slow, require_mixing
from .process import CLEAR_GAIN, LEAST_GAIN, Process
from .scales import SPREAD, typical

METHODS = ("policy_iteration", "value_iteration")
#: Sweeps go on while they promise to reach their goal within this many more: for a changing policy, for a settled one.
SWEEPS, MOST_SWEEPS = 40, 150
#: At first, a linear solve follows this many runs of sweeps that fell short.
FIRST_INTERVAL = 12.0
SLIGHT_DISCOUNT = 1e-7
#: Value iteration turns to the exact values of policies if this many backups leave its bracket open.
MOST_BACKUPS = 10_000
#: A slow chain sums a gain over very many steps, and its values are polished, so there this share counts.
SLOW_GAIN = 2e-15


class Optimum(NamedTuple):
    value: Array
    policy: Array
    average: Any = 0.0
    error_bound: float | None = None
    iterations: int = 0
    #: Whether gains below rounding might still add up, along ways that take very many free steps.
    is_doubtful: bool = False


#: After each backup, the result so far and whether it is final.
Iterates = Iterator[tuple[Optimum, bool]]


def optimum(process: Process, method: str, tolerance: float, limit: int) -> Optimum:
    by_values = method == "value_iteration"
    if process.discount < 1:
        iterates = _discounted(process, tolerance, by_values=by_values)
    else:
        iterates = _state_by_state(process, _undiscounted_start(process, limit), with_runs=by_values)
    found = settled(iterates, limit)
    return found._replace(error_bound=_with_rounding(found, process.discount))


def settled(iterates: Iterates, limit: int) -> Optimum:
    for count, (found, done) in progress(zip(range(1, limit + 1), iterates), "backups"):
        if done:
            return found._replace(iterations=count)
    raise ConvergenceError(
        f"solve_mdp did not converge in {limit} iterations; raise max_iterations, or use policy iteration.", found.value
    )


def _with_rounding(found: Optimum, discount: float) -> float | None:
    """The error bound, widened by what the rounding of a backup can hide."""
    if found.error_bound is None:
        return None
    return float(found.error_bound + 4 * FLOAT.epsilon / (1 - discount) * abs(found.value).max())


def _discounted(process: Process, tolerance: float, *, by_values: bool) -> Iterates:
    for count, (found, done) in enumerate(_bracketed(process, tolerance, by_values=by_values)):
        if done or count == MOST_BACKUPS:
            break
        yield found, False
    size, cost = abs(found.value), abs(process.under(found.policy, process.cost))
    is_tight = (found.error_bound or 0) <= _allowed_error(size.max(), process.discount, tolerance)
    if is_tight and size.max() / SPREAD <= (size + cost).min() and SLOW * (1 - process.discount) > 1:
        yield found, True
    else:
        yield from _state_by_state(
            process, found.policy if done else process.choices(found.value).argmin(axis=0), with_runs=True
        )


def _allowed_error(size: float, discount: float, tolerance: float) -> float:
    return float((tolerance + 8 * FLOAT.epsilon / (1 - discount)) * size)


def _bracketed(process: Process, tolerance: float, *, by_values: bool) -> Iterates:
    """A policy that is still changing is only a way to a better one, so a few sweeps stand in for its value.

    Value iteration makes none. Where sweeps fall short, a linear solve takes over now and then: more often if it
    changes the policy in many more states than sweeps did, and less often if not, as in a maze, where news travels
    one state for each backup.
    """
    backups = backups_of(process)
    discount = process.discount
    states = len(process.states)
    value = np.zeros(states) if by_values else process.under(backups.policy, process.cost)
    size, wanted, changes = 0.0, np.inf, states
    shortfalls, interval, solved = 0, FIRST_INTERVAL, False
    while True:
        if not by_values:
            value, size, reached = _swept(backups, value, wanted, SWEEPS if changes else MOST_SWEEPS)
            shortfalls += not reached
            solved = not reached and (not changes or shortfalls >= interval)
        if solved:
            value = process.evaluate(backups.policy, value, slack=1e-15 * size)[0]
            shortfalls, size = 0, abs(value).max()
        before = changes
        backed, changes = backups.best(value, 10 * size, improves=not by_values)
        if solved:
            interval = interval / 2 if changes > 2 * before else 2 * interval
        shift, bound = backed.bracket(discount)
        # The bracket may cancel a large constant, whose rounding in the backup it then magnifies.
        bound += 4 * FLOAT.epsilon / (1 - discount) * max(size - backed.size(shift), 0)
        allowed = _allowed_error(backed.size(shift), discount, tolerance)
        done = bound <= allowed or (not by_values and not changes and (solved or not before))
        if done and by_values:
            backups.best(value, size, improves=True)
        middle = backed.value + shift
        yield Optimum(middle, backups.policy, error_bound=bound), done
        value, size = backed.value if by_values else middle, backed.size()
        wanted = max(allowed, bound * min(changes / states, 0.5) ** 0.5)


def _swept(backups: Backups, value: Array, wanted: float, most: int) -> tuple[Array, float, bool]:
    """The policy's value, its size, and whether it is within ``wanted``. It stops if ``most`` more would not do."""
    previous = np.inf
    while True:
        backed = backups.following(value)
        shift, bound = backed.bracket(backups.process.discount)
        if bound <= wanted or not bound * min(bound / previous, 1) ** (most / 3) <= wanted:
            return backed.value + shift, backed.size(shift), bound <= wanted
        value, previous = backed.value, bound


def _undiscounted_start(process: Process, limit: int) -> Array:
    """A policy with a finite value.

    On the way from a poor policy to the least average cost lie chains that almost never mix, whose values float64
    cannot resolve. So the way is gone under a slight discount, which bounds them.
    """
    if process.exits:
        return process.exiting_policy()
    common = process.common_class()
    discounted = Process(process.system, process.cost, 1 - SLIGHT_DISCOUNT, process.terminal, process.final)
    found = optimum(discounted, "policy_iteration", 1e-10, limit)
    policy = process.with_one_class(found.policy, common)
    try:
        process.evaluate(policy)
    except (SlowChainError, ConvergenceError):
        # No discount is slight enough to draw a state over a huge cost, so the policy lingers in poorer places too.
        best = int(np.where(common, found.value, np.inf).argmin())
        policy = process.steered(policy, _haunts(process.system.chosen(policy), best))
    return policy


def _haunts(chain: Any, start: int) -> Array:
    """The mask of the states at which a run from ``start`` is seen, in the steps that the slight discount counts."""
    first = (np.arange(chain.shape[0]) == start) * SLIGHT_DISCOUNT
    staying = sparse.eye_array(len(first)) - (1 - SLIGHT_DISCOUNT) * sparse.csr_array(multiplied(chain))
    return spsolve(sparse.csc_array(staying.T), first) > SLIGHT_DISCOUNT / 1000


def _state_by_state(process: Process, policy: Array, *, with_runs: bool) -> Iterates:
    """Policy iteration that judges each state by its own numbers, perhaps with a run of backups after each step."""
    shared, rest = process.split_cost
    start, seen, length = None, set(), 7 if with_runs else 0

    def compared(policy: Array, Q: Array) -> Array:
        return abs(process.under(policy, Q)) + abs(process.under(policy, rest)) + cancelled

    while True:
        value, average = process.evaluate(policy, start)
        Q, cancelled = process.choices(value), process.cancelled(policy, value, average)
        size, lowest = compared(policy, Q), Q.min(axis=0)
        share = SLOW_GAIN if is_slow(value, process.under(policy, process.cost)) else LEAST_GAIN
        better = process.improved(policy, Q, share / LEAST_GAIN * size)[0]
        is_clear = ~process.terminal & (process.under(policy, Q) > lowest + CLEAR_GAIN * size)
        if process.exits:
            better = process.still_exiting(better, policy, is_clear)
        # Only rounding can bring a policy back.
        is_repeat = (key := hash(policy.tobytes())) in seen
        seen.add(key)
        done = (better == policy).all() or (is_repeat and not is_clear.any())
        patient = process.more_patient(policy, value, Q, size) if done and process.exits else None
        if patient is not None:
            better = patient
            done = (better == policy).all() or hash(better.tobytes()) in seen
        if done and process.exits:
            # A policy may take as long as it likes, provided that its values do not round the costs away.
            paid = np.where(process.terminal, process.final, process.under(policy, process.cost))
            require_mixing(value, 2 * abs(paid).max())
        bound = abs(shared + lowest - value).max() / (1 - process.discount) if process.discount < 1 else None
        found = Optimum(value, policy, average, bound, is_doubtful=patient is not None)
        changed = better != policy
        yield found, done

        policy, quiet, start = better, 0, None if is_clear.any() and _is_spread(value) else value
        for count in range(0 if is_repeat else length):
            backed = np.where(process.terminal, process.final, shared - average + process.under(policy, Q))
            # Half steps keep a periodic chain from oscillating.
            value = (value + backed) / 2 if process.is_average else backed
            Q = process.choices(value)
            policy, moved = process.improved(policy, Q, CLEAR_GAIN / LEAST_GAIN * compared(policy, Q))
            yield found, False
            quiet = 0 if moved.any() else quiet + 1
            if quiet > 7 + count / 2:
                break
        if process.is_average:
            policy = process.with_one_class(policy, None if length and not is_repeat else changed)
        elif process.exits and length:
            policy = process.still_exiting(policy, better, is_clear=np.zeros(len(policy), bool))
        length *= 4


def _is_spread(value: Array) -> bool:
    """Whether rounding in the largest values would swamp the least, which makes them a poor start for a solve."""
    return bool(abs(value).max() * FLOAT.epsilon > typical(abs(value)))
