"""Each argument of each public call is honoured or refused: never ignored, misread, or met by a raw traceback."""

import fractions
import math

import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sympy
from hypothesis import given, strategies as st

import symlmg as sl
from symlmg.codegen import compiler

from .calls import calls

SHAPES = [(0,), (1,), (2,), (3,), (0, 2), (1, 2), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2, 2), (5, 1, 1), (2, 2, 2, 2)]
WRONG = [
    *(None, True, -1, 0, 0.5, 7, math.nan, math.inf, 1j, "text", b"1", [], {}, {1: 2}, [[1, 2], [3]], [None, 1]),
    *(sympy.Symbol("free"), [sympy.Symbol("free"), 1], sympy.Symbol("free") > 0, sympy.Rational(1, 2), lambda one: one),
    *(sl.gaussian([0, 0, 0], cov=1), sl.LinearSystem(np.eye(3)), sl.AverageCost(), sl.GaussianPolicy(np.eye(3))),
    *(np.full(shape, 0.5) for shape in SHAPES),
]


class Meaningless:
    pass


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE", math.inf)


def outcome(function, arguments):
    try:
        repr(function(**arguments))
    except sl.SymlmgError:
        return "refused"
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:40]
    return "accepted"


@pytest.mark.parametrize("name", calls())
def test_no_raw_errors(name):
    function, arguments = calls()[name]
    assert outcome(function, arguments) == "accepted"
    raw = {}
    for key in arguments:
        for wrong in WRONG:
            if (found := outcome(function, arguments | {key: wrong})) not in ("accepted", "refused"):
                raw.setdefault((key, found), np.shape(wrong) if isinstance(wrong, np.ndarray) else wrong)
    assert not raw, "\n".join(f"{key}={wrong!r:.30}: {found}" for (key, found), wrong in raw.items())


@pytest.mark.parametrize("name", calls())
def test_no_argument_is_ignored(name):
    function, arguments = calls()[name]
    found = {key: outcome(function, arguments | {key: Meaningless()}) for key in arguments}
    assert found == dict.fromkeys(arguments, "refused"), [key for key in found if found[key] != "refused"]


SPELLINGS = {
    "lists": np.ndarray.tolist,
    "float32": np.float32,
    "by columns": np.asfortranarray,
    "small integers": lambda array: array if (array % 1).any() else array.astype(np.int8),
    "big-endian": lambda array: array.astype(">f8"),
    "masked": np.ma.array,
    "objects": lambda array: array.astype(object),
    "rows": list,
}


@pytest.mark.parametrize("name", calls())
def test_every_spelling_of_an_array(name):
    function, arguments = calls()[name]

    def shown(spell):
        found = function(**{key: spell(a) if isinstance(a, np.ndarray) else a for key, a in arguments.items()})
        return numbers_in(found)

    expected = shown(np.array)
    for spelling, spell in SPELLINGS.items():
        np.testing.assert_allclose(shown(spell), expected, rtol=1e-9, atol=1e-12, err_msg=spelling)


def numbers_in(result):
    """What a result holds, as one flat array."""
    if isinstance(result, sl.GaussPoly):
        return np.ravel(result(np.ones(result.dim)))
    if isinstance(result, list | tuple):
        return np.concatenate([[], *map(numbers_in, result)])
    if isinstance(result, np.ndarray | float | int) and np.asarray(result).dtype != object:
        return np.ravel(result)
    names = ("A", "B", "K", "S", "cov", "covs", "mean", "states", "value", "weights", "costs", "filter_gain")
    if hasattr(result, "_make"):
        return numbers_in(result[0])
    return numbers_in([getattr(result, name) for name in names if hasattr(result, name)])


exact_numbers = st.one_of(st.integers(), st.integers(2**62, 2**65), st.integers(-3, 3), st.fractions())
EXACT_SPELLINGS = [lambda q: q, sympy.Rational, lambda q: int(q) if q.denominator == 1 else q]
CONTAINERS = [
    list,
    tuple,
    sympy.Matrix,
    lambda rows: np.array(rows, object),
    lambda rows: pd.DataFrame(rows, dtype=object),
]


@given(
    st.lists(st.tuples(exact_numbers, st.sampled_from(EXACT_SPELLINGS)), min_size=4, max_size=4),
    st.sampled_from(CONTAINERS),
)
def test_exact_entries_are_read_exactly(entries, container):
    typed = [spell(fractions.Fraction(number)) for number, spell in entries]
    read = sl.LinearSystem(container([typed[:2], typed[2:]])).A
    assert [sympy.Rational(entry) for entry in read.ravel().tolist()] == [sympy.Rational(n) for n, _ in entries]


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=4, max_size=4),
    st.sampled_from([float, np.float64, mpmath.mpf, sympy.Float, np.longdouble]),
    st.sampled_from([*CONTAINERS, mpmath.matrix, lambda rows: scipy.sparse.coo_array(np.array(rows, float))]),
)
def test_floats_are_read_to_the_last_bit(entries, spell, container):
    typed = [spell(entry) for entry in entries]
    if spell is np.longdouble:
        typed, container = np.array(typed), np.array
    read = sl.LinearSystem(container([typed[:2], typed[2:]])).A
    assert [float(entry) for entry in read.flat] == entries
