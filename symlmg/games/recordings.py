"""Recorded trajectories, in the forms that people hold them, as pairs of consecutive states."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.reading import read_array


class Pairs(NamedTuple):
    trial: Array
    x: Array
    following: Array
    u: Array | None


@dataclass(frozen=True)
class Columns:
    """Names in a data frame. ``trial`` and ``time`` default to columns of those names, and ``states`` to the rest."""

    states: Any = None
    controls: Any = None
    trial: Any = None
    time: Any = None


class Trial(NamedTuple):
    x: Array
    u: Array | None
    #: For each state but the last, whether the next one is just one step later.
    adjacent: Array

    def pairs(self, number: int) -> tuple[Array, ...]:
        x, count = self.x, len(self.adjacent)
        u = np.zeros((count, 0)) if self.u is None else self.u[:count]
        kept = self.adjacent & np.isfinite(np.hstack([x[:-1], x[1:], u])).all(axis=1)
        return np.full(kept.sum(), number), x[:-1][kept], x[1:][kept], u[kept]


def _unbroken(x: Array) -> Array:
    return np.ones(max(len(x) - 1, 0), bool)


def read_recordings(trajectories: Any, n: int, m: int, columns: Columns) -> Pairs:
    """Pairs with a NaN, or with a step skipped between them, are left out."""
    frames = [trajectories] if hasattr(trajectories, "columns") else trajectories
    if isinstance(frames, list | tuple) and frames and all(hasattr(frame, "columns") for frame in frames):
        trials = [trial for frame in frames for trial in _from_frame(frame, n, m, columns)]
    elif hasattr(trajectories, "states"):
        axes = len(getattr(trajectories, "batch", ()))
        trials = _from_arrays(_by_trial(trajectories.states, axes), _by_trial(trajectories.controls, axes), n, m)
    else:
        trials = _from_arrays(trajectories, columns.controls, n, m)
    if not trials:
        raise InputError("trajectories holds no trials; there is too little data to fit.")
    number, x, following, u = map(np.concatenate, zip(*(trial.pairs(i) for i, trial in enumerate(trials))))
    return Pairs(number, x, following, u if u.shape[1] else None)


def _by_trial(array: Array, batch_axes: int) -> list[Array]:
    width = math.prod(array.shape[1 + batch_axes :])
    return list(array.reshape(len(array), -1, width).swapaxes(0, 1))


def _from_arrays(trajectories: Any, controls: Any, n: int, m: int) -> list[Trial]:
    states = _as_trials(trajectories, "trajectories", n)
    if controls is None:
        return [Trial(x, None, _unbroken(x)) for x in states]
    given = _as_trials(controls, "controls", m)
    if len(given) != len(states) or any(len(x) - len(u) not in (0, 1) for x, u in zip(states, given)):
        raise InputError("controls does not match trajectories; give one control for each step of each trial.")
    return [Trial(x, u, _unbroken(x)) for x, u in zip(states, given)]


def _as_trials(value: Any, name: str, width: int) -> list[Array]:
    """One array (steps, width), a list of them, or one array (steps, trials, width) as ``simulate`` gives."""
    listed = False
    if isinstance(value, list | tuple) and value:
        # The first item is a whole trial if it has more axes than one step's row.
        row_axes = 1 if width > 1 or np.size(value[0]) == 1 else 0
        listed = np.ndim(value[0]) > row_axes
    arrays = [FLOAT.array(read_array(item, name, allow="nan")) for item in (value if listed else [value])]
    if not listed and (arrays[0].ndim == 3 or (width == 1 and arrays[0].ndim == 2 and arrays[0].shape[1] > 1)):
        if name == "trajectories":
            _require_time_first(arrays[0])
        arrays = list(arrays[0].swapaxes(0, 1))
    for array in arrays:
        if array.shape[1:] != (width,) and not (width == 1 and array.ndim == 1):
            raise InputError(f"{name} holds an array of shape {array.shape}; give one row of {width} for each step.")
    return [array.reshape(-1, width) for array in arrays]


def _require_time_first(array: Array) -> None:
    first, second = (np.nanmean(np.diff(array, axis=axis) ** 2) if array.shape[axis] > 1 else np.nan for axis in (0, 1))
    if first > 1.5 * second or len(array) == 1:
        raise InputError(
            f"trajectories has shape {array.shape} and is smoother along its second axis, but time is the first axis "
            "here. Pass a list with one array for each trial."
        )


def _from_frame(frame: Any, n: int, m: int, columns: Columns) -> list[Trial]:
    if not hasattr(frame, "iloc"):
        import pandas

        frame = pandas.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    names = _resolved(columns, list(frame.columns), n, m)
    groups = [(None, frame)] if names.trial is None else frame.groupby(names.trial, sort=False, observed=True)
    return [_trial_of(rows, names) for _, rows in groups]


def _resolved(columns: Columns, present: list[Any], n: int, m: int) -> Columns:
    """With the defaults filled in, and lists of states and controls."""
    plain = {str(name).strip().lower(): name for name in present}
    trial = plain.get("trial") if columns.trial is None else columns.trial
    time = plain.get("time", plain.get("t")) if columns.time is None else columns.time
    controls = _listed(columns.controls)
    states = _listed(columns.states) or [name for name in present if name not in (trial, time, *controls)]
    for name in (trial, time, *states, *controls):
        if name is not None and name not in present:
            raise InputError(f"trajectories has no column {name!r}; its columns are {present}.")
    if len(states) != n or len(controls) not in (0, m):
        raise InputError(
            f"The system has {n} states and {m} controls, but the columns are {states} and {controls}; name them "
            "with states= and controls=."
        )
    return Columns(states, controls, trial, time)


def _listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _trial_of(rows: Any, names: Columns) -> Trial:
    def numbers(listed: list[Any]) -> Array:
        return FLOAT.array(read_array(rows[listed].to_numpy(), f"The columns {listed}", allow="nan"))

    if names.time is not None:
        rows = rows.dropna(subset=[names.time]).sort_values(names.time, kind="stable")
    timed = names.time is not None and len(rows) > 1
    adjacent = _one_step_apart(rows[names.time].to_numpy(), names.time) if timed else _unbroken(rows)
    return Trial(numbers(names.states), numbers(names.controls) if names.controls else None, adjacent)


def _one_step_apart(stamps: Array, name: Any) -> Array:
    """The step is taken to be among the shorter gaps between the sorted times."""
    if stamps.dtype.kind not in "Mm":
        stamps = read_array(stamps, f"The column {name!r}")
    gaps = np.diff(stamps).astype(float)
    if (gaps == 0).any():
        raise InputError(f"The column {name!r} repeats a time within a trial; name the column of trials with trial=.")
    return gaps < 1.5 * np.quantile(gaps, 0.25)
