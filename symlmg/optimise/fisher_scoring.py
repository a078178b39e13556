"""Maximising a log-likelihood under signs, by Fisher's scoring and then Newton's method, and judging the maximum.

Every length is measured by the information, so no step or tolerance depends on the units of a coordinate.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from symlmg.fields import Array

#: A climb gives up after so many trials, and after fewer if it is still below a rival.
MOST_TRIALS, FEW_TRIALS = 400, 60
#: A smaller rise is judged by the gradients, since rounding may hide it in the values.
SLIGHT = 1e-4
#: A direction whose information is below this share of its coordinates' own has none.
NULL = 1e-12
#: The likelihood is flat along a direction whose curvature is below this, in the units of the information.
FLAT = 1e-3
#: Differences of the gradient are taken over this share of a standard error.
NUDGE = 1e-4


class Point(NamedTuple):
    at: Array
    value: float
    gradient: Array
    information: Array


#: None outside its domain. With ``checked=False``, it goes on past the domain's edge for as long as it can.
Objective = Callable[..., Point | None]


def _step(point: Point, curvature: Array, damping: float, signs: Array, least: Array) -> tuple[Array, float]:
    """The damped Newton step, on which a signed coordinate keeps the ``least`` size, and the gain that it promises."""
    squares, room = abs(curvature.diagonal()), signs * point.at - least
    step, slope = np.zeros(len(signs)), point.gradient
    units = np.where((squares > 0) & ((room > 0) | (signs * slope >= 0)), squares**-0.5, 0)
    while True:
        values, axes = np.linalg.eigh(curvature * units * units[:, None])
        axes = units[:, None] * axes
        move = axes @ (slope @ axes * (values > NULL) / (abs(values) + (damping + NULL)))
        if not (is_past := signs * (step + move) + room < 0).any():
            step += move
            return step, float(step @ (point.gradient - curvature @ step / 2))
        shares = np.where(is_past, (room + signs * step) / abs(move), np.inf)
        step += move * shares[first := shares.argmin()]
        step = np.where(signs * step + room < 0, -signs * room, step)
        step[first], units[first] = -signs[first] * room[first], 0
        slope = point.gradient - curvature @ step - damping * squares * step


def _moved(point: Point, step: Array, signs: Array) -> Array:
    at = point.at + step
    return np.where(signs * at < 0, 0.0, at)


def _rise(point: Point, trial: Point | None) -> float:
    if trial is None:
        return -np.inf
    rise = trial.value - point.value
    by_slopes = (trial.at - point.at) @ (point.gradient + trial.gradient) / 2
    return by_slopes if max(abs(rise), abs(by_slopes)) < SLIGHT else rise


def _learnt(curvature: Array, step: Array, change: Array) -> Array:
    """The update of Broyden, Fletcher, Goldfarb and Shanno, with Powell's damping."""
    expected = curvature @ step
    thought, found = step @ expected, step @ change
    if not thought > 0:
        return curvature
    if found < 0.2 * thought:
        change = change + (expected - change) * ((0.2 * thought - found) / (thought - found))
    return curvature + change[:, None] * (change / (step @ change)) - expected[:, None] * (expected / thought)


def climb(
    objective: Objective, point: Point, signs: Array, tolerance: float, rival: float = -np.inf
) -> tuple[Point, bool]:
    """Go up until a step promises less than the ``tolerance``. Returns the highest point, and whether that came about.

    Far from the top the information stands for the curvature, and a step takes no coordinate all the way to zero.
    Within the tolerance a few spare steps follow, as each then gains several digits.
    """
    is_near, damping, curvature, spare = False, 0.01, point.information, 4
    for count in range(MOST_TRIALS):
        if count > FEW_TRIALS and point.value < rival:
            break
        step, gain = _step(point, curvature, damping, signs, signs * point.at * (0 if is_near else 0.1))
        if (is_stuck := gain < tolerance) and (damping > 1e-4 or not is_near):
            step, gain = _step(point, curvature, 0, signs, 0 * point.at)
        spare -= gain < tolerance
        if gain < tolerance * 1e-4 or not spare or (damping > 1e3 and is_stuck):
            return point, gain < tolerance
        trial = objective(_moved(point, step, signs))
        if trial is None or (rise := _rise(point, trial)) < min(0.05 * gain, 0.1):
            damping = max(10 * damping, 0.01)
            if damping > 100:
                curvature = point.information
            continue
        is_near = rise < 0.5
        curvature = _learnt(curvature, step, point.gradient - trial.gradient) if is_near else trial.information
        point, damping = trial, damping / 10
    return point, False


def expected_cov(point: Point, floor: float = 0) -> Array:
    """The inverse of the Fisher information, which holds at a bound too.

    It covers the directions that have some, once each is given the share ``floor`` of its coordinates' own.
    """
    sizes = np.sqrt(point.information.diagonal())
    units = 1 / np.where(sizes > 0, sizes, np.inf)
    values, axes = np.linalg.eigh(point.information * units * units[:, None])
    values = values + floor
    axes = units[:, None] * axes[:, values > NULL]
    return axes / values[values > NULL] @ axes.T


class Peak(NamedTuple):
    point: Point
    is_reached: bool
    #: The inverse of the observed information, over the directions that have some and do not leave a bound.
    cov: Array
    #: For each coordinate: whether its sign holds it at zero, and whether the likelihood is flat along it.
    is_held: Array
    is_flat: Array


def _bends(objective: Objective, point: Point, directions: Array, nudges: Array) -> Array:
    """Minus the second derivatives along some directions, by central differences of the exact gradient."""
    columns = point.information @ directions
    for i, direction in enumerate(directions.T):
        for nudge in nudges[i] * np.array([1, 1e-2, 1e-4]):
            before, after = (objective(point.at + side * nudge * direction, checked=False) for side in (-1, 1))
            if before is not None and after is not None:
                columns[:, i] = (before.gradient - after.gradient) / (2 * nudge)
                break
    bends = directions.T @ columns
    return (bends + bends.T) / 2


def _survey(objective: Objective, point: Point, signs: Array, reach: Array) -> tuple[Peak, Array]:
    """The peak as it looks from here, and the directions in which the likelihood curves upwards."""
    units = np.minimum(1 / np.sqrt(point.information.diagonal()), reach)
    units = np.where((units > 0) & (units < np.inf), units, 1)
    is_held = (point.at == 0) & (signs * point.gradient * units < -FLAT)
    free, basis = ~is_held, np.diag(units)[:, ~is_held]
    values, axes = np.linalg.eigh(basis.T @ point.information @ basis)
    is_null = values <= NULL
    lengths = 1 / np.sqrt(np.where(is_null, 1, values))
    axes = axes * lengths
    bends = _bends(objective, point, basis @ axes, NUDGE * np.minimum(1, 100 / lengths))
    # The information may miss what the curvature shows, but it tells more sharply which coordinates a ridge moves.
    turn, is_ridge = np.eye(len(values)), is_null.copy()
    if is_null.any():
        ridges, turn[np.ix_(is_null, is_null)] = np.linalg.eigh(bends[np.ix_(is_null, is_null)])
        is_ridge[is_null] = abs(ridges) < FLAT
    values, rest = np.linalg.eigh(turn[:, ~is_ridge].T @ bends @ turn[:, ~is_ridge])
    rest = axes @ turn[:, ~is_ridge] @ rest
    flat = np.hstack([axes @ turn[:, is_ridge], rest[:, abs(values) < FLAT]])
    is_flat = np.zeros(len(signs), bool)
    flat = np.hstack([flat, axes[:, is_null & (abs(point.gradient @ basis @ axes) > 10 * FLAT)]])
    is_flat[free] = (abs(flat) > 1e-4 * abs(flat).max(axis=0, initial=0)).any(axis=1)
    is_level = (abs(point.gradient @ basis @ flat) < FLAT).all()
    curved = basis @ rest[:, values >= FLAT] / np.sqrt(values[values >= FLAT])
    return Peak(point, bool(is_level), curved @ curved.T, is_held, is_flat), (basis @ rest[:, values <= -FLAT]).T


def summit(objective: Objective, point: Point, signs: Array, reach: Array) -> Peak:
    """Finish a climb by Newton's method, and leave a saddle. No coordinate is tried farther away than its ``reach``."""
    for _ in range(6):
        peak, upwards = _survey(objective, point, signs, reach)
        step = peak.cov @ point.gradient
        moves = [step, *(direction * length for direction in upwards for length in (1, -1, 0.1, -0.1, 0.01, -0.01))]
        trials = [objective(_moved(point, move, signs)) for move in moves]
        best = max([point, *(trial for trial in trials if trial is not None)], key=partial(_rise, point))
        if step @ point.gradient < 1e-6 and _rise(point, best) < 1e-6:
            return peak._replace(point=best)
        point = climb(objective, best, signs, 1e-9)[0]
    return peak._replace(point=point, is_reached=False)
