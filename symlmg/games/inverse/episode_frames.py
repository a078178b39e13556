"""Data frames of recordings, as trials of states, controls and the gaps between their times."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_floats

#: The name under which an index without one joins the columns.
INDEX = "the index"


@dataclass(frozen=True)
class Columns:
    """Names in a data frame. ``trial`` and ``time`` default to columns of those names, and ``states`` to the rest."""

    states: Any = None
    controls: Any = None
    trial: Any = None
    time: Any = None


def read_frames(frames: Any, n: int, m: int, columns: Columns) -> list[tuple[Array, Array | None, Array | None]]:
    """Columns are matched by name, and the first frame gives their order."""
    order = list(frames[0].columns)
    frames = [frame[order] if _is_permuted(list(frame.columns), order) else frame for frame in frames]
    return [trial for frame in frames for trial in _read_frame(frame, n, m, columns)]


def _is_permuted(names: list[Any], order: list[Any]) -> bool:
    return names != order and len(names) == len(order) and set(names) == set(order)


def _read_frame(frame: Any, n: int, m: int, columns: Columns) -> list[tuple[Array, Array | None, Array | None]]:
    import pandas

    if not isinstance(frame, pandas.DataFrame):
        frame = pandas.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
    frame = frame.dropna(how="all")
    index, frame = frame.index, _with_named_levels(frame)
    names = _resolved(columns, frame, n, m)
    if names.trial is not None and frame[names.trial].isna().any():
        raise InputError(f"The column {names.trial!r} has an empty cell; give every row its trial.")
    time = names.time
    if time is None and _orders_rows(index, None if names.trial is None else frame[names.trial]):
        time, frame[INDEX] = INDEX, index
    groups = [(None, frame)] if names.trial is None else frame.groupby(names.trial, sort=False, observed=True)
    return [_trial_of(rows, names, time) for _, rows in groups]


def _with_named_levels(frame: Any) -> Any:
    """The index's named levels become columns, unless they already are."""
    if frame.columns.has_duplicates:
        raise InputError(f"trajectories has the columns {list(frame.columns)}; give each a name of its own.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(levels) if levels else frame).reset_index(drop=True)


def _holds_times(column: Any) -> bool:
    return column.dtype.kind in "Mm" or str(column.dtype).startswith("period")


def _orders_rows(index: Any, trials: Any) -> bool:
    """Whether the index shows where rows were lost: it holds times, or rises through one trial after another."""
    if _holds_times(index):
        return True
    in_blocks = trials is None or trials.ne(trials.shift()).sum() <= trials.nunique()
    return index.dtype.kind in "iuf" and index.is_unique and index.is_monotonic_increasing and in_blocks


def _resolved(columns: Columns, frame: Any, n: int, m: int) -> Columns:
    """With the defaults filled in, and lists of states and controls."""
    present = list(frame.columns)
    plain = {str(name).strip().lower(): name for name in present}
    controls = _listed(columns.controls, "controls")
    states = _listed(columns.states, "states")
    trial = plain.get("trial") if columns.trial is None else columns.trial
    for name in (trial, columns.time, *states, *controls):
        if name is not None and not (np.isscalar(name) or isinstance(name, tuple)):
            raise InputError(f"With a data frame, controls, states, trial and time name its columns, {present}.")
        if name is not None and name not in present:
            raise InputError(f"trajectories has no column {name!r}; its columns are {present}.")
    time = columns.time
    if time is None:
        candidates = [plain[name] for name in ("time", "t") if name in plain]
        candidates += [name for name in present if _holds_times(frame[name])]
        time = next((name for name in candidates if name not in (trial, *states, *controls)), None)
    states = states or [name for name in present if name not in (trial, time, *controls)]
    if len(states) != n or len(controls) not in (0, m):
        raise InputError(
            f"The system has {n} states and {m} controls, but the columns are {states} and {controls}; name them "
            "with states= and controls=."
        )
    return Columns(states, controls, trial, time)


def _listed(names: Any, argument: str) -> list[Any]:
    if isinstance(names, set | frozenset) and len(names) > 1:
        raise InputError(f"{argument} is a set, which has no order; give a list of column names.")
    return [] if names is None else list(names) if np.iterable(names) and not isinstance(names, str) else [names]


def _trial_of(rows: Any, names: Columns, time: Any) -> tuple[Array, Array | None, Array | None]:
    def numbers(listed: list[Any]) -> Array:
        return read_floats(rows[listed].to_numpy(), f"The columns {listed}", allow="nan")

    if time is not None:
        rows = rows.dropna(subset=[time]).sort_values(time, kind="stable")
    gaps = None if time is None else _gaps(rows[time], time)
    return numbers(names.states), numbers(names.controls) if names.controls else None, gaps


def _gaps(stamps: Any, name: Any) -> Array:
    """Differences are taken before rounding to floats, and dates are counted in seconds whatever their unit."""
    if str(stamps.dtype).startswith("period"):
        stamps = stamps.dt.start_time
    if _holds_times(stamps):
        gaps = (stamps.diff() / np.timedelta64(1, "s")).to_numpy(float)[1:]
    elif stamps.dtype.kind in "iu":
        gaps = np.diff(stamps.to_numpy(np.int64)).astype(float)
    else:
        gaps = np.diff(read_floats(stamps.to_numpy(), f"The column {name!r}"))
    if (gaps == 0).any():
        raise InputError(f"The column {name!r} repeats a time within a trial; name the column of trials with trial=.")
    return gaps
