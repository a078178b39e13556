"""Waves, walls and growing exponents in a game's policy, against quadrature that knows where the edges are."""

import numpy as np
import pytest
import scipy.stats
import sympy

import symlmg as sl

from ..exporting.targets import build
from ..helpers import close
from .switching import CASES, A
from .wells import one_step

STATES = np.array([[0.288, 0.73], [-0.7, 0.3]])


@pytest.mark.parametrize("name", CASES)
def test_two_controls(name):
    case = CASES[name]()
    policy = one_step(case.cost, 2)
    modes, means, logs = policy(STATES, 0), policy.mean(STATES, 0), policy.log_normaliser(STATES, 0)
    assert policy.setting(0, policy.bounds()).at(STATES).search().proven.all()
    samples = policy.sample(STATES[:, None].repeat(2000, axis=1), 0, rng=0)
    for x, mode, found, log, drawn in zip(STATES, modes, means, logs, samples):
        least, mean, cov, log_normaliser = case.answers(x)
        assert case.energy(x, mode) < least + 1e-7
        close([*found, log], [*mean, log_normaliser], 1e-7)
        assert (abs(drawn.mean(axis=0) - mean) < 4 * np.sqrt(np.diagonal(cov) / len(drawn))).all()


@pytest.mark.parametrize("limits", [None, (-1, 1.7)])
def test_one_control_between_walls(limits):
    walls = 3 * sl.box(-0.5, 0.6) - 2 * sl.box(1.5, 2)
    policy, (low, high) = one_step(walls, 1), limits or (-40, 40)
    ends = np.clip([-40, -0.5, 0.6, 1.5, 2, 40], low, high)
    heights = np.exp([0, -3, 0, 2, 0])

    def mass(u):
        return np.diff(scipy.stats.norm.cdf(np.minimum(ends, np.asarray(u)[..., None]))) @ heights

    close(policy(0, 0, limits=limits), [1.5], 1e-8)
    close(policy.log_normaliser(0, 0, limits=limits), np.log(mass(high)), 1e-9)
    close(policy.mean(0, 0, limits=limits), [-np.diff(scipy.stats.norm.pdf(ends)) @ heights / mass(high)], 1e-9)
    close(
        policy.log_density(0, [0.1, 1.6], 0, limits=limits),
        scipy.stats.norm.logpdf([0.1, 1.6]) + np.array([-3, 2]) - np.log(mass(high)),
        1e-9,
    )
    samples = policy.sample(np.zeros(20_000), 0, rng=0, limits=limits)[:, 0]
    assert scipy.stats.kstest(samples, lambda u: mass(u) / mass(high)).pvalue > 1e-3


@pytest.mark.parametrize("target", ["numpy", "c32"])
def test_the_exported_mode_rests_on_a_wall(target, tmp_path):
    smooth = sympy.cos(3 * A) / 2 + sympy.exp(A**2 / 16)
    cost = 3 * sl.box(-0.5, 0.6) - 2 * sl.box(1.5, 2) + sl.GaussPoly.from_sympy(smooth, [A])
    call = build(one_step(cost, 1), tmp_path, target, optimise="-O0")
    for x in (0.1, 0.9):
        u, status = call("mode", [x], 0)
        assert status == 0
        assert 1.5 < x + u < 1.5001
