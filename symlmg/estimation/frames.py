"""The labels of data frames of readings, and results that carry them."""

import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.reading import read_array

from .time_stamps import require_matching_index

if TYPE_CHECKING:
    import pandas

AS_A_BATCH = "for a batch, pass numpy.stack(frames, axis=1), with one frame for each series"


class Labels(NamedTuple):
    """Those of a data frame of readings."""

    rows: Any
    sensors: Any


def labels_of(y: Any, steps: int, controls: Any, *, constant: bool) -> Labels | None:
    """A frame or series of pandas gives its index, which a frame of controls must share."""
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    for name, given in (("y", y), ("controls", controls)):
        if isinstance(given, list | tuple) and given and isinstance(given[0], pandas.DataFrame):
            raise InputError(f"{name} is a list of data frames, but time is its first axis; {AS_A_BATCH}.")
    if not isinstance(y, pandas.DataFrame | pandas.Series) or len(y) != steps:
        return None
    require_matching_index(_level_of_steps(y.index), constant=constant)
    is_labelled = isinstance(controls, pandas.DataFrame | pandas.Series) and len(controls) in (steps - 1, steps)
    if is_labelled and not controls.index.equals(y.index[: len(controls)]):
        raise InputError(
            "controls and y have different indexes; label each control as the reading that it follows, or pass "
            "controls.to_numpy()."
        )
    return Labels(y.index, y.columns if y.ndim == 2 else [y.name or 0])


def _level_of_steps(index: Any) -> Any:
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    varying = [level for level in levels if index.nlevels == 1 or level.nunique() > 1] or levels[-1:]
    if len(varying) > 1:
        raise InputError(
            f"The index of y has {len(varying)} levels, so it may hold several series; {AS_A_BATCH}. If each row is "
            "the step after the one above it, pass y.to_numpy()."
        )
    return varying[0]


def following(index: Any, steps: int) -> Any:
    """The labels after those of an even index. Otherwise, counts of the steps ahead."""
    import pandas

    if isinstance(index, pandas.PeriodIndex) and _stride(index.asi8) == 1:
        return pandas.period_range(index[-1] + 1, periods=steps, name=index.name)
    if isinstance(index, pandas.DatetimeIndex) and (rule := index.freq or index.inferred_freq):
        return pandas.date_range(index[-1], periods=steps + 1, freq=rule, name=index.name)[1:]
    if index is not None and index.dtype.kind in "im" and (stride := _stride(index.to_numpy())):
        return pandas.Index(index[-1] + stride * np.arange(1, steps + 1), name=index.name)
    return pandas.RangeIndex(1, steps + 1, name="steps ahead")


def _stride(labels: Any) -> Any:
    strides = np.unique(np.diff(labels))
    return strides[0] if len(strides) == 1 else 0


def as_frame(
    values: Any, index: Any, columns: Sequence[Hashable] | None, series: int | None, *, deviations: bool
) -> "pandas.DataFrame":
    """Vectors, or the ``deviations`` of covariances, with a row for each step and each of the ``series``."""
    import pandas

    require_numbers("to_frame", values := read_array(values, "The result", allow="nan inf"))
    values, steps = FLOAT.array(values), len(values)
    values = np.sqrt(values.diagonal(0, -2, -1)) if deviations else values
    values = values.reshape(steps * (series or 1), -1 if steps else 0)
    if columns is not None and (
        not np.iterable(columns) or isinstance(columns, str) or len(columns) != values.shape[1]
    ):
        raise InputError(f"columns is {columns!r}; give a list of {values.shape[1]} names.")
    if series:
        rows = range(steps) if index is None else index
        index = pandas.MultiIndex.from_product([rows, range(series)], names=[getattr(index, "name", "step"), "series"])
    return pandas.DataFrame(values, index, columns, copy=True)
