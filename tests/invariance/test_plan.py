"""``plan`` gives the same answer however a problem is described."""

from dataclasses import replace

import numpy as np
import pytest

import symlmg as sl

from ..helpers import close
from ..planning.flights import random_task

KINDS = {
    "calm": {"noise": False, "limits": True, "bumps": True},
    "noisy": {"bumps": True},
    "observed": {"sensors": True, "bumps": True},
    "clipped": {"limits": True, "sensors": True},
}
SAME, SWAP, NOWHERE = np.eye(2), np.eye(2)[::-1], np.zeros(2)


def redescriptions(task, seed):
    """Each with its name, and the unit and the constant of its cost."""
    rng = np.random.default_rng(seed)
    states, controls = (np.diag(10 ** rng.uniform(-8, 8, 2)) for _ in range(2))
    yield "units of states", task.described_by(states, NOWHERE, SAME), 1, 0
    yield "units of controls", task.described_by(SAME, NOWHERE, controls), 1, 0
    for money in (1e-20, 1e20):
        yield "units of cost", task.described_by(SAME, NOWHERE, SAME, money), money, 0
    yield "far origin", task.described_by(SAME, 1e6 * rng.normal(size=2), SAME), 1, 0
    yield "permutation", task.described_by(SWAP, NOWHERE, SWAP), 1, 0
    yield "offset", replace(task, constant=1e7), 1, 1e7 * (task.discount ** np.arange(task.steps + 1)).sum()
    yield "remote wall", replace(task, bumps=[*task.bumps, (1e15, np.array([3e3, -1e3]), 1e-4 * SAME)]), 1, 0
    if task.C is not None:
        yield "repeated sensor", task.with_a_sensor_repeated(), 1, 0


def check_same(first, other, money=1, constant=0, name=""):
    allowed = 1e-6 * abs(first.cost) + 5 * np.hypot(first.standard_error, other.standard_error / money)
    assert abs((other.cost - constant) / money - first.cost) <= allowed, name


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_the_description_does_not_matter(kind, seed):
    task = random_task(seed, **KINDS[kind])
    first = task.plan(starts=12)
    for name, other, money, constant in redescriptions(task, seed):
        check_same(first, other.plan(starts=12), money, constant, name)


@pytest.mark.parametrize("kind", ["noisy", "clipped"])
def test_a_redundant_control_changes_nothing(kind):
    task = random_task(1, m=1, **KINDS[kind])
    check_same(task.plan(), task.with_a_control_split().plan())


@pytest.mark.parametrize("kind", ["observed", "clipped"])
def test_a_constant_that_swamps_the_cost_leaves_the_policy(kind):
    task = random_task(0, **KINDS[kind])
    first, other = (given.plan(starts=4).policy for given in (task, replace(task, constant=1e20)))
    close(other.K, first.K, 1e-6)
    close(other.k, first.k, 1e-6)


def test_each_stage_finds_the_regulator(stage):
    task = replace(random_task(1, sensors=True), limits=np.array([[-1e6, -1e6], [1e6, 1e6]]))
    result = task.plan(headroom=True)
    for found, expected in zip((result.policy.K, result.policy.k), task.regulator()):
        close(found, expected, 1e-8)
    limited = replace(task, limits=np.array([[-0.5, -0.2], [0.3, 0.6]]))
    result = limited.plan(headroom=True)
    costs = limited.fly(result.policy.K, result.policy.k)[0]
    assert abs(costs.mean() - result.cost) < 5 * result.standard_error


@pytest.mark.parametrize("money", [1e-12, 1, 1e12])
def test_the_deeper_well_of_a_polynomial_is_found_in_any_units(money):
    (x,) = sl.coordinates(1)
    final = money * ((x * x - 1) ** 2 + 0.3 * x)
    result = sl.plan(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(3, final=final), 1, R=0.01 * money)
    ends = np.linspace(-2, 2, 400_001)
    close(result.cost / money, ((ends**2 - 1) ** 2 + 0.3 * ends + 0.01 * (ends - 1) ** 2 / 6).min(), 1e-8)
