"""Time stamps: the steps between them, and rows on an even grid."""

import contextlib
import re
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields import Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import in_seconds
from symlmg.inputs.reading import read_choice, read_float, read_floats, read_vector
from symlmg.inputs.types import Numbers
from symlmg.models.criteria import MOST_STEPS

Stamps = Numbers | list[date] | list[datetime] | list[timedelta]
#: The one spelling that is never in doubt, to the microseconds that Python keeps.
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:]+(\.\d{1,6}0*)?(Z|[+-][\d:]+)?)?")
EACH_STEP = "use each reading at its own time, with LinearSystem.from_continuous(A, B, time_steps(times))"


def _read_stamps(times: Any) -> Array:
    """Numbers, or NumPy dates or durations. Dates with a zone are in UTC, so a change of the clocks is no gap."""
    if str(getattr(times, "dtype", "")).startswith("period"):
        times = getattr(times, "dt", times).start_time
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        times = getattr(times, "dt", times).tz_convert(None)
    stamps = np.asarray(times, dtype=object if isinstance(times, list | tuple) else None)
    if stamps.dtype.kind in "OU" and any(map(_is_clock_time, stamps.flat)):
        stamps = _from_objects(list(stamps.flat))
    if stamps.dtype.kind not in "Mm":
        require_numbers("times", stamps := read_vector(times, "times"))
    elif stamps.ndim != 1:
        raise InputError(f"times has shape {stamps.shape}; give one time for each row.")
    elif np.isnat(stamps).any():
        raise InputError(f"times holds NaT at index {np.isnat(stamps).argmax()}; give every row its time.")
    elif stamps.dtype in ("M8[Y]", "M8[M]"):
        stamps = stamps.astype("M8[D]")
    return stamps


def _is_clock_time(stamp: Any) -> bool:
    if isinstance(stamp, str):
        return bool(re.search(r"\d\d[-/:]\w|\d/\d", stamp))
    return isinstance(stamp, date | timedelta | np.datetime64 | np.timedelta64)


def _from_text(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        if ISO_DATE.fullmatch(text.strip()):
            return datetime.fromisoformat(text.strip())
    raise InputError(
        f"times holds the text {str(text)!r}, which is no date like 2024-12-31 23:59:59.999999+01:00; convert it with "
        "pandas.to_datetime(times, format=...)."
    )


def _from_objects(stamps: list[Any]) -> Array:
    def converted(stamp: Any) -> Any:
        if stamp is None or stamp != stamp:
            raise InputError("times has an empty entry; give every row its time.")
        if getattr(stamp, "tzinfo", None) is not None:
            stamp = stamp.astimezone(UTC).replace(tzinfo=None)
        # The stamps of pandas hold nanoseconds, which NumPy would drop from them.
        stamp = getattr(stamp, "asm8", stamp)
        if isinstance(stamp, date):
            return np.datetime64(stamp)
        return np.timedelta64(stamp) if isinstance(stamp, timedelta) else stamp

    stamps = [_from_text(stamp) if isinstance(stamp, str) else stamp for stamp in stamps]
    found = list(map(converted, stamps))
    if len(set(map(type, found))) > 1:
        raise InputError("times mixes dates, durations or numbers; give one kind.")
    if len({getattr(stamp, "tzinfo", None) is None for stamp in stamps}) > 1:
        raise InputError("times mixes dates with and without a time zone; give a zone to all, or to none.")
    return np.array(found)


def _between(later: Array, earlier: Array) -> Array:
    """Whole numbers, such as nanoseconds since 1970, are subtracted before they are rounded."""
    with np.errstate(over="ignore"):
        return np.asarray(in_seconds(later - earlier)).astype(float)


def time_steps(times: Stamps) -> Array:
    """The time from each reading to the next, as ``dt`` for ``LinearSystem.from_continuous``.

    No reading is moved or dropped: stamps may be irregular, and a repeated one gives a step of zero.

    Parameters
    ----------
    times : (steps,) numbers, durations, or dates with or without a zone, in order. Text must be in ISO 8601.

    Returns
    -------
    (steps - 1,) lengths, which are in seconds for dates and durations

    Examples
    --------
    >>> import symlmg as sl
    >>> dt = sl.time_steps([0, 0, 3])
    >>> walk = sl.LinearSystem.from_continuous(0, None, dt, noise=1 / 6, C=1, sensor_noise=1)
    >>> sl.kalman_filter(walk, [4, 6, 9], mean=0, cov=float("inf")).mean.ravel()
    array([4., 5., 7.])
    """
    return _steps_of(times, "times")


def _steps_of(times: Any, name: str) -> Array:
    stamps = _read_stamps(times)
    if (backwards := stamps[1:] < stamps[:-1]).any():
        row = backwards.argmax()
        raise InputError(
            f"{name} goes back from {stamps[row]} to {stamps[row + 1]} at row {row + 1}; sort the rows by time, and "
            "take each trial separately."
        )
    return _between(stamps[1:], stamps[:-1])


def require_matching_index(index: Any, *, constant: bool) -> None:
    """Rows are steps. An index of times must not show that they are out of order, or of unequal lengths."""
    if not len(index) or not _holds_times(index):
        return
    steps = _steps_of(index, "The index of y")
    if not constant or len(steps) < 2 or (steps.min() > 0 and steps.max() < 1.9 * steps.min()):
        return
    if not _are_business_days(index):
        unit = "" if index.dtype.kind in "iuf" else " seconds"
        raise InputError(
            f"The index of y has steps from {steps.min():g} to {steps.max():g}{unit}, but system has one length of "
            f"step. Fill the gaps with resampled, or {EACH_STEP}. If each row is one step, pass y.to_numpy()."
        )


def _holds_times(index: Any) -> bool:
    """Whole numbers with no name are those of rows, which sorting or selecting leaves in any order."""
    if index.dtype.kind in "iu":
        return index.name is not None
    if isinstance(index[0], str):
        return all(isinstance(label, str) and ISO_DATE.fullmatch(label.strip()) for label in index)
    return index.dtype.kind in "Mmf" or str(index.dtype).startswith("period") or isinstance(index[0], date)


def _are_business_days(index: Any) -> bool:
    stamps = _read_stamps(index.tz_localize(None) if index.dtype.kind == "M" else index)
    if stamps.dtype.kind != "M":
        return False
    days = stamps.astype("M8[D]")
    return bool(np.is_busday(days).all() and (np.busday_count(days[:-1], days[1:]) == 1).all())


def resampled(
    times: Stamps,
    values: Numbers,
    dt: Numbers | timedelta | np.timedelta64,
    *,
    jitter: float = 0.25,
    repeats: Literal["refuse", "mean", "first", "last"] = "refuse",
) -> Array:
    """Time-stamped readings as one row for every ``dt`` from the first time on, with NaN where there is none.

    Rows on one step are joined where they come from different sensors, or agree. To keep every reading at its own
    time, use ``time_steps`` instead.

    Parameters
    ----------
    times : (rows,) numbers, durations, or dates with or without a zone, in any order
    values : (rows, ...) readings, with NaN for those that are missing
    dt : the step; with dates or durations, a duration or a number of seconds
    jitter : the share of a step by which a reading may be moved. At 0.5 each goes to its nearest step; below that,
        a ``dt`` that the times steadily run away from is refused.
    repeats : what to do with different readings of one sensor on one step

    Returns
    -------
    (steps, ...) readings

    Examples
    --------
    >>> import symlmg as sl
    >>> sl.resampled([0.3, 0.0, 0.1], [7, 5, 6], 0.1)
    array([ 5.,  6., nan,  7.])
    >>> sl.resampled([0, 0, 1.4], [5, 6, 7], 1, jitter=0.5, repeats="mean")
    array([5.5, 7. ])
    """
    stamps, values = _read_stamps(times), read_floats(values, "values", allow="nan")
    if isinstance(dt, timedelta | np.timedelta64) and stamps.dtype.kind not in "Mm":
        raise InputError("dt is a duration, but times holds plain numbers; give dt as a number in their unit.")
    length, jitter = read_float(in_seconds(dt), "dt", above=0), read_float(jitter, "jitter", above=0)
    read_choice(repeats, "repeats", ("refuse", "mean", "first", "last"))
    if values.shape[:1] != stamps.shape or not len(stamps):
        raise InputError(f"values has shape {values.shape}; give one row for each of the {len(stamps)} times.")
    if np.isnan(values).all():
        raise InputError("values holds no readings, only NaN; check the column, or leave this trial out.")
    rows = _nearest_rows(stamps, length, jitter)
    result = np.full((rows.max() + 1, *values.shape[1:]), np.nan)
    if np.bincount(rows).max() == 1:
        result[rows] = values
    else:
        order = np.argsort(stamps, kind="stable")
        for column, target in zip(values.reshape(len(rows), -1).T, result.reshape(len(result), -1).T):
            there = order[~np.isnan(column[order])]
            target[np.unique(rows[there])] = _joined(rows[there], column[there], stamps[there], repeats)
    return result


def _nearest_rows(stamps: Array, dt: float, jitter: float) -> Array:
    with np.errstate(over="ignore"):
        steps = _between(stamps, stamps.min()) / dt
    if not 0 <= steps.min() <= steps.max() <= MOST_STEPS:
        raise LimitError(f"times span more than the limit of {MOST_STEPS:,} steps of dt = {dt}; use a larger dt.")
    rows = np.rint(steps).astype(int)
    moves = abs(steps - rows)
    if moves.max() > jitter:
        raise InputError(
            f"times holds {stamps[moves.argmax()]}, which is no multiple of dt = {dt} from the first; correct dt, "
            f"allow the move with jitter=0.5, or {EACH_STEP}."
        )
    if len(rows) > 2 and rows.max() and jitter < 0.5:
        # A short recording stays within the allowed jitter even if dt is wrong by several percent.
        last = rows.argmax()
        ratio = steps[last] / rows[last]
        if abs(ratio - 1) > 0.005 and abs(steps - ratio * rows).max() < moves[last] / 100:
            raise InputError(f"times are multiples of {ratio * dt:.6g}, but dt is {dt}; correct dt.")
    return rows


def _joined(rows: Array, values: Array, stamps: Array, repeats: str) -> Array:
    """One value for each distinct row, from one sensor's readings in order of time."""
    _, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
    if repeats == "mean" and len(rows):
        return np.add.reduceat(values, firsts) / counts
    clashes = (rows[1:] == rows[:-1]) & ((values[1:] != values[:-1]) | (stamps[1:] != stamps[:-1]))
    if repeats == "refuse" and clashes.any():
        first, second = stamps[clashes.argmax() :][:2]
        cause = f"{first} more than once" if first == second else f"{first} and {second}, which fall on one step"
        raise InputError(
            f"times holds {cause}, with two readings of one sensor. Take each trial separately, join them with "
            f"repeats='mean', or {EACH_STEP}."
        )
    return values[firsts + counts - 1 if repeats == "last" else firsts]
