"""``latex`` takes every result, names what repeats, and changes no value."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import sympy
from sympy import Rational, Sum, exp, sqrt

import symlmg as sl
from symlmg.algebra.symbolic.abbreviation import Abbreviator
from symlmg.testing import same_formula

from .symbols import A, B, C, D, E, L, P, Q, R, V, W, mu, n, x, y0, y1, z

a, b, c, beta = sympy.symbols("a b c beta", positive=True)


def results():
    system, scalar = (
        sl.LinearSystem(A, B, noise=W, C=C, sensor_noise=E),
        sl.LinearSystem(a, b, noise=1, C=1, sensor_noise=c),
    )
    numeric, horizon = (
        sl.LinearSystem([[1, 0.1], [0, 1]], [0, 1], noise=1, C=[1, 0], sensor_noise=1),
        sl.FiniteHorizon(2),
    )
    games = [sl.solve_lmg(system, Q, sl.Discounted(beta)), sl.solve_lmg(system, sl.gaussian(z, cov=L), horizon)]
    games += [
        sl.solve_lmg(scalar, sl.gaussian(1, cov=c), horizon),
        sl.solve_lmg(numeric, sl.gaussian([0, 1], cov=1), horizon),
    ]
    for game in games:
        yield from (game, game.value, game.policy, game.conditions, game.recurrence())
    for plant, weights in ((system, (Q, R)), (scalar, (1, c)), (numeric, (sympy.eye(2), 1.0))):
        regulator = sl.lqr(plant, *weights, horizon)
        yield from (plant, regulator, regulator.S, regulator.K[0], sl.steady_kalman(plant), sl.kalman_dual(plant))
    yield from (sl.dlyap(A, Q), sl.lyap(A, Q), sl.dlyap(a, 1), sl.dare(a, b, 1, 1), sl.care(A, B, Q, R))
    any_horizon = sl.lqr(scalar, 1, c, sl.FiniteHorizon(n))
    yield from (any_horizon, any_horizon.S, sl.solve_lmg(scalar, sl.quadratic(c), horizon).policy)
    yield sl.lq_game(system, Q, R, horizon, D=D, gamma=c)
    yield from (sl.kalman_filter(system, [y0, y1], mean=mu, cov=P), sl.kalman_smoother(scalar, [1, b], mean=0, cov=1))
    yield from (sl.riccati_formula(), system.moments(mu, P), sl.gaussian(0, cov=1).expect(0, sympy.Symbol("s")))
    yield sl.solve_mdp(sl.FiniteSystem([[[1, 0], [0, 1]], [[0, 1], [1, 0]]]), [1, 2], sl.Discounted(0.5))


def test_every_result_compiles(tmp_path):
    found = list(results())
    texts = [*map(sl.latex, found), *(sympy.latex(r) for r in found if not isinstance(r, np.ndarray | tuple))]
    assert all(text.count("{") == text.count("}") and "mathtt" not in text for text in texts)
    if not shutil.which("pdflatex"):
        pytest.skip("LaTeX is not installed")
    body = "\n".join(rf"\[{text}\]" for text in texts)
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{amsmath,amssymb}}\begin{{document}}{body}\end{{document}}"
    )
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "-draftmode", "all.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert not run.returncode, run.stdout[-600:]


def test_a_riccati_step_reads_as_in_a_book():
    assert sl.latex(sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(9))).splitlines()[1:-1] == [
        r"S_{t} &= Q + A^{T} S_{t+1} A - A^{T} S_{t+1} B K_{t} \\",
        r"K_{t} &= M_{1}^{-1} B^{T} S_{t+1} A \\",
        r"M_{1} &= R + B^{T} S_{t+1} B \\",
        r"\text{if} &\quad Q \text{ symmetric},\quad R \text{ symmetric},\quad M_{1} \succ 0",
    ]


def test_a_repeated_part_is_written_once():
    root = sqrt(a**2 * b + 4 * a * c + beta)
    text = sl.latex((root - a) / (root + b) + exp(root))
    assert text.count("4 a c") == 1 and text.count("c_{1}") == 4
    assert "c_" not in sl.latex((1 + a) * b + c / (1 + a))
    assert "c_{2} &=" in sl.latex(root * sympy.Symbol("c_1") + exp(root))


def test_a_name_shows_the_index_that_it_depends_on():
    k = sympy.Symbol("k", integer=True)
    part = a**k * b + c * k + beta * a
    assert "c_{1}(k) &=" in sl.latex(Sum(part / sqrt(1 + part**2), (k, 0, n)))


def test_shared_parts_are_never_written_out():
    nested = a
    for _ in range(12):
        nested = sympy.sin(nested, evaluate=False) * b + c * sympy.cos(nested, evaluate=False)
    assert len(sl.latex(nested).splitlines()) < 20


@pytest.mark.parametrize("width", [20, 60])
def test_names_change_no_value(width):
    covariance = sl.positive_definite("L", n)
    final = sl.gaussian(z, cov=covariance) * (sl.quadratic(sl.symmetric("Q", n), center=mu) + Rational(1, 3))
    game = sl.solve_lmg(sl.LinearSystem(A, B), 0, sl.FiniteHorizon(2, final=final))
    regulator = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(2, final=V))
    scalar = sl.lqr(sl.LinearSystem(a, b), c, 1, sl.FiniteHorizon(3)).S[0][0]
    for formula in (game.value[0](x), regulator.S[0], scalar):
        names = Abbreviator([formula], width)
        found = names.narrowed(*names.without_repeats({}))
        while found.has(*names.definitions):
            found = found.xreplace(names.definitions)
        assert same_formula(found, formula) and not same_formula(2 * found, formula)


def test_a_quotient_of_traces_stays_one():
    assert r"\frac{1}{\operatorname{tr}\left(Q \right)} \operatorname{tr}\left(A \right)" in sl.latex(
        sympy.Trace(A) / sympy.Trace(Q)
    )


def test_a_power_of_a_form_is_bracketed():
    square = sl.quadratic(2 * Q)(x) ** 2
    assert all(r"\left(x^{T} Q x\right)^{2}" in write(square) for write in (sl.latex, sympy.latex))
    assert str(square) == "(x.T*Q*x)**2"


@pytest.mark.parametrize("steps", [50, 5000])
def test_a_swollen_value_is_refused_at_once(steps):
    solution = sl.solve_lmg(sl.LinearSystem(a, 1), sl.gaussian(1, cov=1), sl.FiniteHorizon(steps))
    assert "long formula" in sl.latex(solution)
    with pytest.raises(sl.LimitError, match="recurrence"):
        sl.latex(solution.value[0])


def test_text_is_escaped():
    assert re.search(r"\\\$.*\\%", sl.latex({"$ and %": 1}))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"obj": "x**2"}, "obj is a str"),
        ({"obj": sl.AverageCost(), "name": "f"}, "name"),
        ({"obj": [a] * 500}, "limit"),
        ({"obj": a + 10**6000}, "digits"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(sl.InputError, match=words):
        sl.latex(**arguments)
