"""Recorded trajectories, in the forms that people hold them, as pairs of consecutive states."""

import math
from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_array, read_floats
from symlmg.models.protocols import DataFrame, RecordedRuns

from .episode_frames import Columns, read_frames


class Pairs(NamedTuple):
    trial: Array
    x: Array
    following: Array
    u: Array | None


class RecordedTrial(NamedTuple):
    x: Array
    u: Array | None
    #: The time from each state to the next, where there are time stamps.
    gaps: Array | None = None

    def pairs(self, number: int, step: float) -> tuple[Array, ...]:
        x, count = self.x, max(len(self.x) - 1, 0)
        u = np.zeros((count, 0)) if self.u is None else self.u[:count]
        kept = np.isfinite(np.hstack([x[:-1], x[1:], u])).all(axis=1)
        if self.gaps is not None:
            kept &= abs(self.gaps - step) < step / 2
        return np.full(kept.sum(), number), x[:-1][kept], x[1:][kept], u[kept]


def read_recordings(trajectories: Any, n: int, m: int, columns: Columns) -> Pairs:
    """Pairs with a NaN, or that are not one step apart, are left out."""
    frames = [trajectories] if isinstance(trajectories, DataFrame) else trajectories
    if isinstance(frames, list | tuple) and frames and all(isinstance(frame, DataFrame) for frame in frames):
        trials = [RecordedTrial(*parts) for parts in read_frames(frames, n, m, columns)]
    elif named := [name for name in ("states", "trial", "time") if getattr(columns, name) is not None]:
        raise InputError(f"{named[0]} names a column, but trajectories is not a data frame; leave {named[0]} out.")
    elif isinstance(trajectories, RecordedRuns):
        axes = len(getattr(trajectories, "batch", ()))
        controls = _by_trial(trajectories.controls, axes) if columns.controls is None else columns.controls
        trials = _from_arrays(_by_trial(trajectories.states, axes), controls, n, m)
    else:
        trials = _from_arrays(trajectories, columns.controls, n, m)
    if not trials:
        raise InputError("trajectories holds no trials; there is too little data to fit.")
    step = _usual_step(np.concatenate([[], *(trial.gaps for trial in trials if trial.gaps is not None)]))
    number, x, following, u = map(np.concatenate, zip(*(trial.pairs(i, step) for i, trial in enumerate(trials))))
    return Pairs(number, x, following, u if u.shape[1] else None)


def _usual_step(gaps: Array) -> float:
    """One step for all trials: the middle of the shorter gaps, since lost rows only lengthen them."""
    if not len(gaps):
        return 1.0
    return float(np.median(gaps[gaps < 1.5 * np.quantile(gaps, 0.25, method="lower")]))


def _by_trial(array: Array, batch_axes: int) -> list[Array]:
    width = math.prod(array.shape[1 + batch_axes :])
    return list(array.reshape(len(array), math.prod(array.shape[1 : 1 + batch_axes]), width).swapaxes(0, 1))


def _from_arrays(trajectories: Any, controls: Any, n: int, m: int) -> list[RecordedTrial]:
    states = _as_trials(trajectories, "trajectories", n)
    if controls is None:
        return [RecordedTrial(x, None) for x in states]
    given = _as_trials(controls, "controls", m)
    if len(given) != len(states) or any(len(x) - len(u) not in (0, 1) for x, u in zip(states, given)):
        raise InputError("controls does not match trajectories; give one control for each step of each trial.")
    return [RecordedTrial(x, u) for x, u in zip(states, given)]


def _as_trials(value: Any, name: str, width: int) -> list[Array]:
    """One array (steps, width), a list of them, or one array (steps, trials, width) as ``simulate`` gives."""
    listed = False
    if isinstance(value, list | tuple) and value:
        # The first item is a whole trial if it has more axes than one step's row.
        first = read_array(value[0], name, allow="nan")
        listed = first.ndim > (1 if width > 1 or first.size == 1 else 0)
    arrays = [read_floats(item, name, allow="nan") for item in (value if listed else [value])]
    if not listed and (arrays[0].ndim == 3 or (width == 1 and arrays[0].ndim == 2 and arrays[0].shape[1] > 1)):
        if name == "trajectories":
            _require_time_first(arrays[0])
        arrays = list(arrays[0].swapaxes(0, 1))
    for array in arrays:
        if array.shape[1:] != (width,) and not (width == 1 and array.ndim == 1):
            raise InputError(f"{name} holds an array of shape {array.shape}; give one row of {width} for each step.")
    return [array.reshape(-1, width) for array in arrays]


def _require_time_first(array: Array) -> None:
    """Each coordinate is judged in its own units."""
    columns = np.ma.masked_invalid(array.reshape(*array.shape[:2], -1)) if array.size else np.ma.zeros((0, 0, 1))
    first, second = ((np.ma.diff(columns, axis=axis) ** 2).reshape(-1, columns.shape[2]) for axis in (0, 1))
    comparable = len(first) and len(second)
    if len(array) == 1 or (comparable and np.ma.log(first.mean(0) / second.mean(0)).mean() > np.log(1.5)):
        raise InputError(
            f"trajectories has shape {array.shape} and is smoother along its second axis, but time is the first axis "
            "here. Pass a list with one array for each trial."
        )
