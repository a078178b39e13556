"""Searches along the gains, and away from a stationary point. Each leaves what it finds in the trial trajectory."""

from typing import Any

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine

from .passes import SLIGHT, SweepReport, Work, damp, depth_of, no_damping, regularise, sweep, try_step
from .sizes import fall_by_slopes
from .stages import StageModel

#: The share of its expected fall that a step must make.
ENOUGH = 1e-3
#: A pivot this far below zero, as a share of its control's curvature, shows a saddle however the cost is rounded.
CLEARLY_CONCAVE = 1e-3
#: From a shorter step than this, a scan could not reach the minimum.
SHORTEST = 1e-30


@subroutine
def line_search(
    field: Field, work: Work, cost: float, expected: float, floor: float, *, model: StageModel
) -> tuple[float, float]:
    """The cost of a trajectory below ``cost``, or infinity; and the length of the step."""
    length = 1.0
    for _ in field.range(10):
        found = try_step(field, work, length, length, model=model)
        if found <= cost - ENOUGH * expected * length * (2 - length):
            return found, length
        length = length * (0.5 if found < np.inf else 0.1)
    # A limit zeroes its row of the gain however strong the damping, so try the step with the old gains.
    found = try_step(field, work, 1.0, 0.0, model=model)
    return found if found < cost - floor else np.inf, length


@staged
def search_by_slopes(
    field: Field, work: Work, most: float, expected: float, *, model: StageModel
) -> tuple[float, float]:
    """The same where rounding hides the fall of the total cost. The length is zero if it hides it from slopes too."""
    length = 1.0
    for _ in field.range(10):
        found = try_step(field, work, length, length, model=model)
        if found <= most:
            fall, error = fall_by_slopes(field, work, model=model)
            if expected <= 4 * error and length == 1:
                return np.inf, 0.0
            if fall >= ENOUGH * expected * length * (2 - length):
                return found, length
        length = length * (0.5 if found < np.inf else 0.1)
    return np.inf, length


@subroutine
def _scan(field: Field, work: Work, bar: float, length: Any, count: int, *, model: StageModel) -> float:
    """Shorten a step, to both sides, until its cost is below ``bar``; then lengthen it for as long as that pays."""
    found = np.inf
    for index in range(2 * count):
        found = try_step(field, work, length, 0.0, model=model)
        if found < bar:
            break
        length = -length * (0.2 if index % 2 == 1 else 1.0)
    if not found < bar:
        return np.inf
    for _ in field.range(100):
        bar, found = found, try_step(field, work, 4 * length, 0.0, model=model)
        if not found < bar:
            break
        length = 4 * length
    return try_step(field, work, length, 0.0, model=model)


@staged
def _aim(field: Field, gains: Array, upper: Array, report: SweepReport) -> None:
    """Make the gains move the failed step's controls in the direction that has its pivot, with feedback afterwards."""
    for t in range(len(gains)):
        if t <= report.failed:
            gains[t] = 0.0
        else:
            gains[t, :, 0] = 0.0
    direction = gains[report.failed, :, 0]
    direction[report.control] = 1.0
    for i in range(report.control - 1, -1, -1):
        for j in range(i + 1, report.control + 1):
            direction[i] = direction[i] - upper[i, j] * direction[j]


@staged
def escape(
    field: Field, work: Work, cost: float, floor: float, noise: float, damped: bool, *, model: StageModel
) -> float:
    """From a stationary point, the cost of a lower trajectory; infinity if it is a minimum. It spoils the gains."""
    damping, upper, least = no_damping(field, model.m), field.buffer((model.m, model.m)), floor + noise
    for _ in field.range(8):
        report = sweep(field, work, damping, upper, True, model=model)
        if report.failed < 0 and damped and report.expected > least:
            # The damping that one step needed has hidden the slope at another.
            return line_search(field, work, cost - least, report.expected, 0.0, model=model)[0]
        if report.failed < 0 or field.is_nan(report.pivot):
            break
        _aim(field, work.gains, upper, report)
        found, depth = np.inf, depth_of(report, damping)
        length = max(field.sqrt(1e6 * least / abs(report.pivot)), SHORTEST)
        if depth > SLIGHT:
            found = _scan(field, work, cost - least, length, 5, model=model)
        if found == np.inf:
            # Without curvature nothing suggests a length.
            found = _scan(field, work, cost - least, 1e8, 24, model=model)
        if found == np.inf and depth > CLEARLY_CONCAVE and floor > 4 * noise:
            # The floor may belong to a heavier part of the problem.
            found = _scan(field, work, cost - 4 * noise - 1e-6 * floor, length, 10, model=model)
        if found < np.inf:
            return found
        # That direction is flat. Holding it still lets the sweep look at the earlier steps.
        if regularise(field, damping, depth):
            damp(field, damping, 30.0, 2 * depth)
    return np.inf
