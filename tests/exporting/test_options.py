"""Every option of export is honoured or refused, and no step or name makes exported code give a wrong answer."""

import re
import runpy

import jax
import numpy as np
import pytest
import sympy
from jax.flatten_util import ravel_pytree

import symlmg as sl

from ..helpers import close
from .targets import build
from .test_machines import KINDS, PLANT, a, b, kind_named

MODES = ("mode", "mode among wells")
CONTROLLERS = (*MODES, "symbolic regulator", "affine", "lqg")
OPTIONS = {
    "limits": ((-0.25, 0.5), CONTROLLERS),
    "safe": (0.125, CONTROLLERS),
    "iterations": (7, MODES),
    "starts": (3, MODES),
    "tolerance": (30.0, ["zero", "quadratic", "bumps"]),
    "bounds": ([(0, 1), (0, 1)], []),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_option_changes_the_code_or_is_refused(kind, tmp_path):
    def made(**options):
        result = sl.export(kind_named(kind), tmp_path / "made.py", **options)
        return result.files[0].read_text(), result.error_bound

    plain = made()
    for option, (value, kinds) in OPTIONS.items():
        if kind in kinds:
            assert made(**{option: value}) != plain, option
        else:
            with pytest.raises(sl.InputError, match=option.replace("tolerance", "pruned")):
                made(**{option: value})


def test_parameters_reorder_a_numeric_function(tmp_path):
    assert build(sl.lambdify([a, b], a - b), tmp_path, "numpy", parameters=[b, a])("value", 1, 5) == 4


@pytest.mark.parametrize(
    ("file", "options", "words"),
    [
        ("made.py", {"name": "prefix"}, "name is the prefix"),
        ("made.c", {"name": "si"}, "si_value"),
        ("math.c", {}, "hide the standard math"),
        ("numpy.py", {}, "hide the standard numpy"),
        ("made.c", {"self_test": "no"}, "True or False"),
        ("made.c", {"dtype": np.ones(2)}, "dtype is"),
    ],
)
def test_unusable_targets_are_refused(file, options, words, tmp_path):
    with pytest.raises(sl.InputError, match=words):
        sl.export(a + 1, tmp_path / file, **options)


X = np.array([0.4, -0.3])
#: An object and its options, a function and its arrays, and what that gives for a step out of range.
STEPPED = {
    "value": (lambda: sl.lqr(PLANT, np.eye(2), 1, sl.FiniteHorizon(4)), {}, "value", [X], [np.nan]),
    "affine": (KINDS["affine"], {"safe": 0.125}, "control", [X], [0.125]),
    "lqg": (KINDS["lqg"], {"safe": 0.125}, "step", [X, [1.0]], [0.125, *X]),
    "filter": (lambda: sl.LinearSystem(np.ones((3, 1, 1)), noise=1, C=1), {}, "predict", [[7.0], [[2.0]]], [7, 2]),
    "mode": (KINDS["mode"], {"limits": (0.5, 1)}, "mode", [X], [0.5, 0.5, 2]),
}


@pytest.mark.parametrize("kind", STEPPED)
def test_a_step_out_of_range_gives_no_other_steps_answer(kind, tmp_path):
    make, options, name, arrays, expected = STEPPED[kind]
    in_c = build(make(), tmp_path, "c", **options)
    for t in (-1, 5, 2**31 - 1, -(2**31)):
        np.testing.assert_array_equal(in_c(name, *arrays, t), expected)
    if kind == "mode":
        return  # Python's checks are the same for every kind, and JAX is slow to compile a search.
    for backend in ("numpy", "jax"):
        function = runpy.run_path(str(sl.export(make(), tmp_path / "m.py", backend=backend, **options).files[0]))[name]
        for t in (-1, np.int64(5), np.array(9), 1.5, np.array([0, 1])):
            with pytest.raises(ValueError, match="one whole step"):
                function(*arrays, t)
    traced = jax.jit(lambda t: ravel_pytree(function(*arrays, t))[0])
    np.testing.assert_array_equal([traced(-1), traced(5)], [expected] * 2)
    close(traced(1), in_c(name, *arrays, 1), 1e-7)


MODELS = {
    "update": (lambda p: sl.LinearSystem(0.5, 1, noise=1, C=1, sensor_noise=1 + p**2), [0.5], [[2.0]], [1.0]),
    "control": (lambda p: sl.lqr(sl.LinearSystem(0.5, 1), 1 + p**2, 1, sl.FiniteHorizon(3)), [0.5], 1),
    "gradient": (lambda p: p * sl.gaussian(0, cov=1) + sl.gaussian(1, cov=2), [0.5]),
}


@pytest.mark.parametrize("function", MODELS)
def test_a_parameter_may_have_any_name_that_the_code_uses(function, tmp_path):
    make, *arrays = MODELS[function]
    names = set()
    for file, backend in (("made.c", None), ("made.py", "numpy"), ("made.py", "jax")):
        text = sl.export(make(a), tmp_path / file, backend=backend).files[0].read_text()
        names |= set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r'(?s)/\*.*?\*/|""".*?"""', "", text)))
    symbols = [sympy.Symbol(name, real=True) for name in sorted(names - {"a"})]
    expected = build(make(a), tmp_path, "numpy")(function, *arrays, 0.75)
    for target in ("numpy", "c", *["jax"] * (function == "gradient")):
        call = build(make(a), tmp_path, target, parameters=[*symbols, a])
        close(call(function, *arrays, *[9.0] * len(symbols), 0.75), expected)
