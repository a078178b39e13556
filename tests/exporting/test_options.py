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
#: An object, a function and its arrays, and its last step.
STEPPED = {
    "value": (lambda: sl.lqr(PLANT, np.eye(2), 1, sl.FiniteHorizon(4)), "value", [X], 4),
    "control": (lambda: sl.lqr(PLANT, np.eye(2), 1, sl.FiniteHorizon(4)), "control", [X], 3),
    "filter": (lambda: sl.LinearSystem([[[1]], [[2]], [[3]]], noise=1, C=1), "predict", [[7.0], [[2.0]]], 2),
}


@pytest.mark.parametrize("kind", STEPPED)
def test_a_step_out_of_range_is_refused_or_held_at_the_nearest(kind, tmp_path):
    make, name, arrays, last = STEPPED[kind]
    in_c = build(make(), tmp_path, "c")
    for t in (-1, 5, 2**31 - 1, -(2**31)):
        np.testing.assert_array_equal(in_c(name, *arrays, t), in_c(name, *arrays, 0 if t < 0 else last))
    for backend in ("numpy", "jax"):
        function = runpy.run_path(str(sl.export(make(), tmp_path / "m.py", backend=backend).files[0]))[name]
        for t in (-1, np.int64(5), np.array(9), 1.5, np.array([0, 1])):
            with pytest.raises(ValueError, match="one whole step"):
                function(*arrays, t)
    traced = jax.jit(lambda t: ravel_pytree(function(*arrays, t))[0])
    for t in (-1, 1, 5):
        close(traced(t), in_c(name, *arrays, t))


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
