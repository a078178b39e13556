"""The kernel for affine feedback gives what stepping the plant gives, with the same draws."""

import numpy as np
import pytest

import symlmg as sl
from symlmg.codegen import compiler
from symlmg.models import affine_loop

from ..helpers import close

STEPS = 6


def problem(n, m, varying):
    rng = np.random.default_rng(n)
    time = (STEPS + 1,) * varying
    root = rng.normal(size=(n, max(n - 1, 1)))
    A, B = rng.normal(size=(*time, n, n)) / n, rng.normal(size=(n, m))
    system = sl.LinearSystem(A, B, noise=root @ root.T, drift=rng.normal(size=(*time, n)))
    gains = {"K": rng.normal(size=(*time, m, n)), "k": rng.normal(size=m)}
    return system, sl.GaussianPolicy(np.eye(m), limits=(-2, 0.5), **gains), rng.normal(size=(3, n))


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 2), (30, 19)])
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("options", [{}, {"limits": (-1, 3), "rollouts": 2, "cov": 0.5}, {"limits": (1, np.inf)}])
def test_the_kernel_agrees_with_single_steps(n, m, varying, options, stage):
    system, policy, x0 = problem(n, m, varying)
    assert affine_loop.is_affine_loop(system, policy, STEPS)
    found = sl.simulate(system, policy, x0, STEPS, rng=1, **options)
    expected = sl.simulate(system, lambda x, t: policy(x, t), x0, STEPS, rng=1, **options)
    close(found.states, expected.states, 1e-13)
    close(found.controls, expected.controls, 1e-13)


def test_both_stages_give_the_same_bits(monkeypatch):
    system, policy, x0 = problem(3, 2, True)
    monkeypatch.setattr(compiler, "PATIENCE", 0)
    compiled = sl.simulate(system, policy, x0, STEPS, rng=1).states
    monkeypatch.setattr(compiler, "machine_code", lambda *_: None)
    monkeypatch.setattr(affine_loop._CLOSE, "recent", {})
    np.testing.assert_array_equal(sl.simulate(system, policy, x0, STEPS, rng=1).states, compiled)


def test_no_steps_too_many_and_an_overflow(stage):
    system, policy, x0 = problem(1, 1, True)
    assert sl.simulate(system, policy, x0, 0).controls.shape == (0, 3, 1)
    with pytest.raises(sl.InputError):
        sl.simulate(system, policy, x0, STEPS + 2)
    with pytest.raises(sl.IllPosedError, match="after step 3: the closed loop is unstable"):
        sl.simulate(sl.LinearSystem(1e100, 1), sl.GaussianPolicy(0, K=1), 1, 9)
