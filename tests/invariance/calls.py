"""One small, valid use of each public call, with every argument named, for tests that spoil or respell them."""

import inspect
from dataclasses import replace
from functools import cache

import numpy as np
import sympy

import symlmg as sl

x, v, u, w = sympy.symbols("x v u w")
EYE, START = np.eye(2), np.array([1.0, 0])
A, B, C = np.array([[0.5, 0.25], [0, 0.75]]), np.array([[0.0], [1]]), np.array([[1.0, 0]])
P = np.array([[[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]])
READINGS, POINTS = np.array([[1.0], [2], [0], [1]]), np.array([[1.0, 0], [0, 2], [1, 1]])


def used(function, /, **given):
    """The function, and its arguments with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return function, {p.name: p.default for p in parameters if p.default is not p.empty} | given


@cache
def calls():
    plant = sl.LinearSystem(A, B, noise=EYE / 4)
    sensed = sl.LinearSystem(A, B, noise=EYE / 4, C=C, sensor_noise=1)
    curved = sl.NonlinearSystem([x + v / 4, v + u - sympy.sin(x) / 4], [x, v], [u])
    table, costs = sl.FiniteSystem(P), np.array([1.0, 2, 4])
    cost, horizon, discounted = sl.quadratic(EYE) + sl.gaussian(START, cov=1), sl.FiniteHorizon(3), sl.Discounted(0.5)
    game, regulator = sl.solve_lmg(plant, cost, horizon), sl.lqr(plant, EYE, 1, horizon)
    grid = sl.Grid(plant, [(-2, 2, 5)] * 2, np.array([-1.0, 0, 1]))
    on_grid, belief = sl.solve_lmg(grid, cost, discounted), sl.kalman_belief(sensed, mean=START, cov=EYE)
    controller = sl.lqg(sensed, EYE, 1, discounted).controller
    affine = sl.GaussianPolicy(1, K=C)
    lq = {"Q": EYE, "R": np.eye(1), "criterion": horizon}
    prior = {"system": sensed, "mean": START, "cov": EYE}
    route = {"cost": cost, "criterion": horizon, "x0": START, "R": np.eye(1)}
    finite = {"system": table, "cost": costs, "criterion": discounted}
    states = np.random.default_rng(0).integers(-4, 4, (24, 2)) / 2
    return {
        "LinearSystem": used(sl.LinearSystem, A=A, B=B, C=C),
        "from_continuous": used(sl.LinearSystem.from_continuous, A=A, B=B, dt=0.5, C=C),
        "NonlinearSystem": used(sl.NonlinearSystem, next_state=[v, u], x=[x, v], u=[u]),
        "rates": used(sl.NonlinearSystem.from_continuous, rate=[v, u], x=[x, v], u=[u], dt=0.5),
        "FiniteSystem": used(sl.FiniteSystem, P=P, time_limit=5),
        "Grid": used(sl.Grid, system=plant, axes=[(-2, 2, 5)] * 2),
        "GaussianMixture": used(sl.GaussianMixture, weights=np.array([0.25, 0.25, 0.5]), means=POINTS, covs=EYE),
        "GaussianPolicy": (sl.GaussianPolicy, {"cov": np.eye(1), "K": C, "k": None, "limits": None}),
        "OutputFeedback": used(sl.OutputFeedback, system=sensed, policy=affine),
        "FiniteHorizon": used(sl.FiniteHorizon, steps=3),
        "Discounted": used(sl.Discounted, gamma=0.5),
        "FirstExit": used(sl.FirstExit, terminal=[0]),
        "step": used(plant.step, x=POINTS, u=np.ones((3, 1))),
        "nonlinear step": used(curved.step, x=POINTS, u=np.ones((3, 1))),
        "moments": used(plant.moments, mean=START, cov=EYE, u=np.ones(1)),
        "nonlinear moments": used(curved.moments, mean=START, cov=EYE, u=np.ones(1)),
        "linearize": used(curved.linearize, x=START, u=np.ones(1)),
        "finite step": used(table.step, x=[0, 1], u=[1, 0], rng=0),
        "affine sample": used(affine.sample, x=POINTS, rng=0),
        "affine mean": used(affine.mean, x=POINTS, limits=(-1, 1)),
        "controller step": used(controller.step, predicted=START, y=np.ones(1)),
        "subs": used(sl.LinearSystem(w, 1).subs, values={w: 1}),
        "gaussian": used(sl.gaussian, center=START, cov=EYE),
        "quadratic": used(sl.quadratic, Q=EYE),
        "halfspace": used(sl.halfspace, normal=START),
        "box": used(sl.box, low=-START, high=START + 1),
        "polygon": used(sl.polygon, vertices=POINTS),
        "coordinates": used(sl.coordinates, dim=2),
        "from_sympy": used(sl.GaussPoly.from_sympy, expr=x * v, variables=[x, v]),
        "gradient": used(cost.gradient, points=POINTS),
        "expect": used(cost.expect, mean=START, cov=EYE),
        "propagate": used(cost.propagate, A=A, b=START, cov=EYE),
        "affine": used(cost.affine, A=A),
        "partial": used(cost.partial, axis=1),
        "prune": used(sl.prune, function=sl.gaussian(START, cov=1), tolerance=0.5),
        "positive_definite": used(sl.positive_definite, name="Q", size=2),
        "latex": used(sl.latex, obj=cost),
        "shorten": used(sl.shorten, expr=sympy.Symbol("a") + 1),
        "lambdify": used(sl.lambdify, args=[x, v], expr=x * v),
        "solve_lmg": used(sl.solve_lmg, system=plant, cost=cost, criterion=horizon),
        "mode": used(game.policy.mode, x=POINTS, t=1),
        "mean": used(game.policy.mean, x=POINTS, t=1),
        "sample": used(game.policy.sample, x=POINTS, t=1, rng=0),
        "log_density": used(game.policy.log_density, x=POINTS, u=np.ones((3, 1)), t=1),
        "check": used(sl.check, solution=sl.solve_lmg(**finite)),
        "finite solve_lmg": used(sl.solve_lmg, **finite),
        "solve_lmdp": used(sl.solve_lmdp, **finite),
        "solve_mdp": used(sl.solve_mdp, **finite),
        "grid policy": used(on_grid.policy.mode, x=POINTS),
        "fitted": used(sl.fitted_value_iteration, **finite, features=np.eye(3)),
        "mcts": used(sl.mcts, **finite, state=0, simulations=5, depth=3, rng=0),
        "evaluate_policy": used(sl.evaluate_policy, **finite, policy=[0, 1, 0], x0=0, episodes=3, steps=3, rng=0),
        "fit_cost": used(sl.fit_cost, system=plant, trajectories=states, features=[sl.quadratic(EYE)]),
        "lqr": used(sl.lqr, system=plant, **lq),
        "lq_game": used(sl.lq_game, system=plant, **lq, D=B, gamma=8),
        "smallest_gamma": used(sl.smallest_gamma, system=plant, **lq, D=B),
        "lqg": used(sl.lqg, system=sensed, **lq),
        "dare": used(sl.dare, A=A, B=B, Q=EYE, R=np.eye(1)),
        "care": used(sl.care, A=A, B=B, Q=EYE, R=np.eye(1)),
        "lyap": used(sl.lyap, A=-A, Q=EYE),
        "kalman_bucy": used(sl.kalman_bucy, A=A, C=C, noise=EYE, sensor_noise=np.eye(1)),
        "with_integrators": used(sl.with_integrators, system=plant, outputs=C),
        "dlyap": used(sl.dlyap, A=A, Q=EYE),
        "kalman_filter": used(sl.kalman_filter, **prior, y=READINGS),
        "kalman_smoother": used(sl.kalman_smoother, **prior, y=READINGS),
        "fit_system": used(sl.fit_system, **prior | {"system": replace(sensed, sensor_noise=w)}, y=READINGS),
        "kalman_belief": used(sl.kalman_belief, **prior),
        "update": used(belief.update, y=np.ones(1)),
        "predict": used(belief.predict, u=np.ones(1)),
        "information_filter": used(sl.information_filter, system=sensed, y=READINGS, information=EYE),
        "steady_kalman": used(sl.steady_kalman, system=sensed),
        "kalman_dual": used(sl.kalman_dual, system=sensed),
        "resampled": used(sl.resampled, times=np.array([0.0, 1, 3, 4]), values=READINGS, dt=1),
        "time_steps": used(sl.time_steps, times=np.array([0.0, 1, 1, 4])),
        "ilqr": used(sl.ilqr, system=plant, **route),
        "ddp": used(sl.ddp, system=curved, **route),
        "mpc": used(sl.mpc, system=curved, cost=x**2 + u**2, criterion=horizon),
        "cem": used(sl.cem, system=plant, **route, samples=20, iterations=2, rng=0),
        "plan": used(sl.plan, system=plant, **route, starts=2),
        "simulate": used(sl.simulate, system=plant, policy=regulator, x0=START, steps=3, rng=0),
        "sweep": used(sl.sweep, function=lambda *arguments: 0, values=[1, 2]),
    }
