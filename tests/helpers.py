"""Oracles and outside cases that several test modules use."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def seeds(usual):
    """The seeds of a property: a few, or as many as SYMLMG_SEEDS says."""
    return range(int(os.environ.get("SYMLMG_SEEDS", usual)))


def outside(file):
    """The cases in a file of the folder SYMLMG_CASES; none if that is not set."""
    if "SYMLMG_CASES" not in os.environ:
        return []
    loaded = json.loads((Path(os.environ["SYMLMG_CASES"]) / file).read_text(encoding="utf-8"))
    return loaded["cases"] if isinstance(loaded, dict) else loaded


def report(name):
    """The input and the expected values of one reported case."""
    if not (cases := outside("reports.json")):
        pytest.skip("SYMLMG_CASES is not set")
    case = next(case for case in cases if case["id"] == name)
    return case["input"], case["expected"]


def close(found, expected, tolerance=1e-10):
    """Agreement relative to the largest expected entry, or to one if that is smaller."""
    found, expected = np.asarray(found, dtype=float), np.asarray(expected, dtype=float)
    scale = max(abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def gauss_hermite(function, mean, cov, order=40):
    """``E function(N(mean, cov))`` by a tensor rule."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.asarray(cov, dtype=float)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(range(order), repeat=len(variances))))
    points = np.asarray(mean, dtype=float) + nodes[grid] * np.sqrt(np.maximum(variances, 0)) @ axes.T
    return np.tensordot((weights / weights.sum())[grid].prod(axis=1), function(points), 1)


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
