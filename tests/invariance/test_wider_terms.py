"""Waves, gates and growing exponents give the same answers in any units, origin, order, stage and export."""

import numpy as np
import pytest
import sympy

import symlmg as sl

from ..exporting.targets import TARGETS, TOLERANCE, build
from ..helpers import close, seeds
from .test_algebra import DIM, PLAIN, covariance, frames

SEEDS = seeds(1)
u, v, w = sympy.symbols("u v w", real=True)
FORMULAS = {
    "wave": u * sympy.sin(u - 2 * w + 1) * sympy.exp(-(v**2)),
    "kink": sympy.Max(u - v / 2, 1 - w) ** 2 - sympy.erf(v - 1),
    "growing": w * sympy.exp((u - v) ** 2 / 50),
}
KINDS = [*FORMULAS, "box", "polygon", "outside"]
DART = np.array([[0, 0], [2, -1], [1, 0.25], [1.5, 2]])


def function(kind, frame):
    """Regions are typed in the frame's own numbers."""
    if kind in FORMULAS:
        back = np.eye(DIM)[:, frame.order] / frame.units[:, None]
        return sl.GaussPoly.from_sympy(FORMULAS[kind], [u, v, w]).affine(back, -frame.origin)
    axes = {"on": np.argsort(frame.order)[:2], "dim": DIM}
    vertices = (DART + frame.origin[:2]) * frame.units[:2]
    if kind == "box":
        return sl.box(vertices[0], vertices[3], **axes) * frame.plain_coordinates()[2]
    return sl.polygon(vertices, **axes) if kind == "polygon" else 1 - sl.polygon(vertices, **axes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, DIM])
@pytest.mark.parametrize("kind", KINDS)
def test_averages_and_their_slopes(kind, rank, seed):
    rng = np.random.default_rng(seed)
    means, cov = rng.normal(size=(7, DIM)), covariance(rng, rank)
    value, gradient = function(kind, PLAIN).propagate(cov=cov).derivatives(means)
    for frame, error in frames(rng):
        f, at, noise = function(kind, frame), frame.point(means), frame.cov(cov)
        close(f.expect(at, noise), value, 10 * error)
        close(frame.slope(f.propagate(cov=noise).gradient(at)), gradient, 100 * error)


@pytest.mark.parametrize("kind", ["wave", "kink", "polygon"])
def test_stages_agree_with_more_digits(kind, stage):
    rng = np.random.default_rng(0)
    means, cov, f = rng.normal(size=(6, DIM)), covariance(rng), function(kind, PLAIN)
    close(f.expect(means, cov)[:2], f.expect(means[:2], cov, field=20), 1e-13)


@pytest.mark.parametrize("criterion", [sl.Discounted(0.8), sl.AverageCost()], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_tail_bound_is_true_and_the_series_short(kind, criterion):
    system, f = sl.LinearSystem(0.5 * np.eye(DIM) + 0.2 * np.eye(DIM, k=1), np.eye(DIM)), function(kind, PLAIN)
    f = f * sl.coordinates(DIM)[0] if kind == "polygon" else f
    points = 2 * np.random.default_rng(0).normal(size=(8, DIM))
    rough, fine = (sl.solve_lmg(system, f, criterion, tolerance=tolerance) for tolerance in (1e-3, 1e-10))
    assert (abs(rough.value(points) - fine.value(points)) <= rough.error_bound(points) + fine.error_bound(points)).all()
    assert fine.value.term_count < 1000


@pytest.mark.parametrize("target", TARGETS[:3])
def test_exports(target, tmp_path):
    if target == "jax":
        pytest.importorskip("jax")
    rng = np.random.default_rng(0)
    f = sum(function(kind, PLAIN) for kind in FORMULAS)
    if target != "jax":  # XLA takes seconds over a polygon.
        f += function("polygon", PLAIN)
    f, point = f.propagate(cov=covariance(rng)), rng.normal(size=DIM)
    call = build(f, tmp_path, target)
    close(call("value", point), [f(point)], TOLERANCE[target])
    close(call("gradient", point), f.gradient(point), TOLERANCE[target])
