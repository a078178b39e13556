"""Recorded trajectories, in the forms that people hold them, as pairs of consecutive states."""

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


def read_recordings(trajectories: Any, n: int, m: int, columns: Columns) -> Pairs:
    """Pairs with a NaN, or with a step skipped between them, are left out."""
    controls = columns.controls
    if hasattr(trajectories, "states") and not hasattr(trajectories, "columns"):
        batch = len(getattr(trajectories, "batch", ()))
        parts = (trajectories.states, trajectories.controls)
        trajectories, controls = (
            list(a.reshape(len(a), -1, int(np.prod(a.shape[1 + batch :]))).swapaxes(0, 1)) for a in parts
        )
    frames = [trajectories] if hasattr(trajectories, "columns") else trajectories
    if isinstance(frames, list | tuple) and frames and all(hasattr(frame, "columns") for frame in frames):
        trials = [trial for frame in frames for trial in _from_frame(frame, n, m, columns)]
    else:
        states = _as_trials(trajectories, "trajectories", n)
        given = [None] * len(states) if controls is None else _as_trials(controls, "controls", m)
        if len(given) != len(states) or any(
            u is not None and len(x) - len(u) not in (0, 1) for x, u in zip(states, given)
        ):
            raise InputError("controls does not match trajectories; give one control for each step of each trial.")
        trials = [(x, u, np.ones(max(len(x) - 1, 0), bool)) for x, u in zip(states, given)]
    pieces = []
    for i, (x, u, adjacent) in enumerate(trials):
        u = np.zeros((len(adjacent), 0)) if u is None else u[: len(adjacent)]
        kept = adjacent & np.isfinite(np.hstack([x[:-1], x[1:], u])).all(axis=1)
        pieces.append((np.full(kept.sum(), i), x[:-1][kept], x[1:][kept], u[kept]))
    if not pieces:
        raise InputError("trajectories holds no trials; there is too little data to fit.")
    trial, x, following, u = map(np.concatenate, zip(*pieces))
    return Pairs(trial, x, following, u if u.shape[1] else None)


def _as_trials(value: Any, name: str, width: int) -> list[Array]:
    """One array (steps, width), a list of them, or one array (steps, trials, width) as ``simulate`` gives."""
    listed = (
        isinstance(value, list | tuple) and len(value) and np.ndim(value[0]) > (width > 1 or np.size(value[0]) == 1)
    )
    arrays = [FLOAT.array(read_array(item, name, allow="nan")) for item in (value if listed else [value])]
    if not listed and (arrays[0].ndim == 3 or (width == 1 and arrays[0].ndim == 2 and arrays[0].shape[1] > 1)):
        along = [
            np.nanmean(np.diff(arrays[0], axis=axis) ** 2) if arrays[0].shape[axis] > 1 else np.nan for axis in (0, 1)
        ]
        if name == "trajectories" and (along[0] > 1.5 * along[1] or len(arrays[0]) == 1):
            raise InputError(
                f"{name} has shape {arrays[0].shape} and is smoother along its second axis, but time is the first axis "
                "here. Pass a list with one array for each trial."
            )
        arrays = list(arrays[0].swapaxes(0, 1))
    for array in arrays:
        if array.shape[1:] != (width,) and not (width == 1 and array.ndim == 1):
            raise InputError(f"{name} holds an array of shape {array.shape}; give one row of {width} for each step.")
    return [array.reshape(-1, width) for array in arrays]


def _from_frame(frame: Any, n: int, m: int, columns: Columns) -> list[tuple[Array, Array | None, Array]]:
    if not hasattr(frame, "iloc"):
        import pandas

        frame = pandas.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    plain = {str(name).strip().lower(): name for name in frame.columns}
    trial = plain.get("trial") if columns.trial is None else columns.trial
    time = plain.get("time", plain.get("t")) if columns.time is None else columns.time
    controls, states = (
        [names] if isinstance(names, str) else list(() if names is None else names)
        for names in (columns.controls, columns.states)
    )
    states = states or [name for name in frame.columns if name not in (trial, time, *controls)]
    if missing := [
        name for name in (trial, time, *states, *controls) if name is not None and name not in frame.columns
    ]:
        raise InputError(f"trajectories has no column {missing[0]!r}; its columns are {list(frame.columns)}.")
    if len(states) != n or len(controls) not in (0, m):
        raise InputError(
            f"The system has {n} states and {m} controls, but the columns are {states} and {controls}; name them "
            "with states= and controls=."
        )
    trials = []
    for _, rows in [(None, frame)] if trial is None else frame.groupby(trial, sort=False, observed=True):
        adjacent = np.ones(max(len(rows) - 1, 0), bool)
        if time is not None and len(rows) > 1:
            rows = rows.dropna(subset=[time]).sort_values(time, kind="stable")
            stamps = rows[time].to_numpy()
            gaps = (
                np.diff(stamps).astype(float)
                if stamps.dtype.kind in "Mm"
                else np.diff(FLOAT.array(read_array(stamps, f"The column {time!r}")))
            )
            if (gaps == 0).any():
                raise InputError(
                    f"The column {time!r} repeats a time within a trial; name the column of trials with trial=."
                )
            adjacent = gaps < 1.5 * np.quantile(gaps, 0.25) if len(gaps) else gaps > 0
        x, u = (
            FLOAT.array(read_array(rows[names].to_numpy(), f"The columns {names}", allow="nan"))
            for names in (states, controls)
        )
        trials.append((x, u if controls else None, adjacent))
    return trials
