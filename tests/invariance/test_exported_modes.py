"""The exported mode is the library's."""

import runpy

import numpy as np
import pytest
import sympy

import symlmg as sl

from ..exporting.targets import TARGETS, build
from ..helpers import close
from .wells import Separable, one_step

COMPILED = ["c", "c32"]


def matches(call, policy, states, target, *parameters, **options):
    for x in states:
        *u, status = call("mode", x, 0, *parameters)
        assert status == 0
        assert abs(u - policy(x, 0, **options)).max() < (2e-3 if target == "c32" else 1e-6)


@pytest.mark.parametrize("target", TARGETS)
def test_wells_under_an_offset_and_limits(target, tmp_path):
    policy = one_step(Separable.random(0, 2, rotated=True).cost + 1e12, 2)
    call = build(policy, tmp_path, target, limits=(-2, 2.5), safe=[0.5, 1])
    matches(call, policy, np.random.default_rng(0).normal(size=(2, 2)), target, limits=(-2, 2.5))
    for spoilt in (np.nan, np.inf):
        close(call("mode", [spoilt, 0], 0), [0.5, 1, 2])


@pytest.mark.parametrize("target", COMPILED)
@pytest.mark.parametrize(("dim", "kind"), [(1, "tilted"), (3, "guarded"), (4, "plain")])
def test_many_narrow_wells(target, dim, kind, tmp_path):
    policy = one_step(Separable.random(1, dim, 2, kind, rotated=dim > 1).cost, dim)
    matches(build(policy, tmp_path, target), policy, np.random.default_rng(0).normal(size=(20, dim)), target)


@pytest.mark.parametrize("target", COMPILED)
def test_symbolic_centres_far_from_the_origin(target, tmp_path):
    c, far = sympy.Symbol("c", real=True), 1e3 if target == "c32" else 1e9

    def policy(center):
        (y,) = sl.coordinates(1)
        final = -10 * sl.gaussian(center, cov=0.01) + (y - center - 1) ** 2 / 8
        return sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(2, final=final)).policy

    call = build(policy(c), tmp_path, target)
    for x, t in ((-2.5, 1), (3, 1), (1.25, 0)):
        close(call("mode", [far + x], t, far), [*policy(0)(x, t), 0], 1e-3 if target == "c32" else 1e-6)


def test_too_few_starts_show_in_the_status(tmp_path):
    policy = one_step(Separable.random(1, 4, 3).cost, 4)
    assert build(policy, tmp_path, "c", starts=2)("mode", np.zeros(4), 0)[-1] == 1


def test_an_improper_parameter_gives_the_safe_control(tmp_path):
    call = build(one_step(sympy.Symbol("q") * sl.coordinates(1)[0] ** 2, 1), tmp_path, "c", safe=[0.25])
    close(call("mode", [1.0], 0, 1.0), [-2 / 3, 0])
    close(call("mode", [1.0], 0, -1.0), [0.25, 2])


def test_jax_differentiates_the_mode(tmp_path):
    jax = pytest.importorskip("jax")
    passive = sl.GaussianPolicy([[1, 0.5], [0.5, 2]], K=[[0.2, 0], [0.1, 0.3]])
    policy, limits = one_step(-6 * sl.gaussian([1, 2], cov=[[0.3, 0.1], [0.1, 0.2]]), 2, passive), (-1, 1.5)
    sl.export(policy, tmp_path / "made.py", backend="jax", limits=limits)
    mode = runpy.run_path(str(tmp_path / "made.py"))["mode"]
    states = np.array([[0.5, 1.2], [0.3, 0.2], [-0.9, 0.1]])
    held = policy(states, 0, limits=limits) == 1.5
    assert held.sum(axis=1).tolist() == [0, 1, 2]
    slopes = np.array(jax.jit(jax.vmap(jax.jacrev(lambda x: mode(x, 0)[0])))(states))
    ahead, behind = (policy(states[:, None] + step * np.eye(2), 0, limits=limits) for step in (1e-5, -1e-5))
    close(slopes, (ahead - behind).mT / 2e-5, 1e-6)
    assert not slopes[held].any()


@pytest.mark.parametrize("target", COMPILED)
def test_a_pit_behind_a_wall(target, tmp_path):
    a, b = sl.coordinates(2)
    policy = one_step(10 * (a**2 + b**2) * ((a - 9.3) ** 2 + (b - 4.1) ** 2) - 8 * a, 2)
    assert policy([0, 0], 0)[0] > 9
    matches(build(policy, tmp_path, target), policy, [[0, 0], [0.3, 0.1], [-0.2, 0.4]], target)


def test_a_well_in_a_stiff_valley_in_float32(tmp_path):
    a, b = sl.coordinates(2)
    policy = one_step(1e4 * (a + b - 1) ** 2 - 5 * sl.gaussian([2, -1], cov=0.01), 2)
    call = build(policy, tmp_path, "c32")
    for x in ([0, 0], [0.3, 0.1], [-0.2, 0.4]):
        close(call("mode", x, 0)[:2], policy(x, 0), 1e-3)
