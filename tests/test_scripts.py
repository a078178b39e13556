"""Every derivation, example and snippet of the manual runs, and prints what it should."""

import doctest
import re
import runpy

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

from .helpers import ROOT

#: What each example must print, as patterns, and a test of the numbers that they capture.
CLAIMS = {
    "quickstart": ("ok=(True)", lambda ok: ok),
    "mixture": (
        r"controlled (\S+), passive (\S+)\n.*: (\d+)%.*ok=True",
        lambda a, b, share: a < 2 * b < 0 and share > 93,
    ),
    "obstacles": (
        r"approach (\S+) .*approach (\S+) .*approach (\S+) ",
        lambda a, b, c: a < 0.3 and 0.5 < b < 0.8 and c > 1.2,
    ),
    "room": (r"wall: (\d+), final distance (\S+)\n.*ok=True", lambda hits, miss: hits == 0 and miss < 0.2),
    "doorway": (r"wall: (\d+) of .* goal (\S+) m", lambda hits, miss: hits == 0 and miss < 0.2),
    "fitts_law": (r"a = (\S+), b = (\S+)", lambda a, b: abs(a) < 0.1 and abs(b - 0.1) < 0.02),
    "car_on_a_hill": (r"cost (9.468),.*cost (8.944),.*gap in value: (\S+)", lambda a, b, gap: gap < 1e-6),
    "cart_pole": (r"heavier pole (\S+)", lambda angle: abs(angle) < 0.05),
    "drone": (
        r"ends (\S+) .*iLQR.* wind (\S+) .*plan.* wind (\S+) ",
        lambda miss, blind, aware: miss < 0.1 and aware < blind,
    ),
    "forest": (
        r"cost (\S+), simulated (\S+) .*obstacle (\S+),",
        lambda exact, found, gap: abs(exact - found) < 0.05 and gap > 0.5,
    ),
    "conjectures": (
        r"differentiation survived.*squaring is false: f = .* with variance (1) ",
        lambda variance: variance,
    ),
    "tune_and_deploy": (r"in C.*? (\d+)% of", lambda share: share >= 95),
    "pedestrian": (r"risk (\S+)%.*\n(\S+)% of", lambda risk, found: 0.5 < risk < 1 and 0.5 < found < 1),
    "learn_from_recordings": (r"fitted (\S+), passive (\S+)\n$", lambda fitted, passive: fitted < passive / 3),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("script", sorted(ROOT.glob("derivations/*.py")), ids=lambda path: path.stem)
def test_derivation(script, capsys):
    runpy.run_path(str(script))
    assert capsys.readouterr().out


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    (pattern, holds), printed = CLAIMS[script.stem], capsys.readouterr().out
    assert holds(*(text == "True" or float(text) for text in re.search(pattern, printed, re.DOTALL).groups())), printed


def test_notebook():
    notebook = nbformat.read(ROOT / "examples/derive_for_a_paper.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=120)
    assert (
        sum("text/latex" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
        >= 5
    )


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.stem)
def test_manual(page):
    scope, text = {}, page.read_text(encoding="utf-8")
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, scope)
        else:
            test = doctest.DocTestParser().get_doctest(code, scope, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(test, clear_globs=False).failed
            scope = test.globs
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
