"""Exported code. Both sides' C is built with the same flags and called in a loop from C."""

import ctypes
import runpy
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import casadi
import numpy as np
import sympy

import symlmg as sl

from .evaluation import dense
from .harness import compare, measure, once, ours, report, single

FLAGS = ("-O2",), ("-O3", "-march=native")
MINE = """#include "mine.h"
void run(const double *x, double *out, int count, int n) {
    for (int i = 0; i < count; ++i) out[i] = mine_value(x + i * n);
}"""
THEIRS = """int theirs(const double **, double **, long long *, double *, int);
void run(const double *x, double *out, int count, int n) {
    for (int i = 0; i < count; ++i) { const double *in = x + i * n; double *to = out + i; theirs(&in, &to, 0, 0, 0); }
}"""


def built(source: Path, loop: str, flags: tuple[str, ...], points: Any) -> Any:
    driver, library = source.with_name("loop.c"), source.with_suffix(f".{len(flags)}.so")
    driver.write_text(loop)
    subprocess.run(["gcc", *flags, "-fPIC", "-shared", source, driver, "-o", library, "-lm"], check=True)
    run, out = ctypes.CDLL(str(library)).run, np.empty(len(points))

    def call() -> Any:
        run(points.ctypes, out.ctypes, *points.shape)
        return out

    return call


def in_numpy(label: str, f: Any, rng: Any, target: float = 2) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        value = runpy.run_path(str(sl.export(f, Path(scratch, "mine.py")).files[0]))["value"]
    symbols = sympy.symbols(f"x:{f.dim}")
    peer = sympy.lambdify(symbols, f.to_sympy(symbols), cse=True)
    for count in (1000, 200_000):
        batch = rng.normal(size=(count, f.dim))
        mine, columns = ours(partial(value, batch)), np.ascontiguousarray(batch.T)
        compare(f"NumPy, {label}, {count:,} points", mine, "sympy.lambdify", partial(peer, *columns), target)


def run() -> None:
    rng = np.random.default_rng(0)
    for n in (2, 6, 12):
        with tempfile.TemporaryDirectory() as scratch:
            folder, (f, data) = Path(scratch), dense(n, 50, rng)
            x, total = casadi.SX.sym("x", n), 0
            for center, P, Q, q, c in zip(*data):
                # Each symmetric form is summed over its upper triangle only.
                d = x - center
                exponent, factor = (
                    casadi.dot(d, casadi.sparsify(casadi.DM(np.triu(M) - np.diag(np.diag(M)) / 2)) @ d + v)
                    for M, v in ((-P, 0), (Q, q))
                )
                total += casadi.exp(exponent) * (factor + c)
            generator = casadi.CodeGenerator("theirs.c")
            generator.add(casadi.Function("theirs", [x], [total], {"cse": True}))
            generator.generate(f"{folder}/")
            sl.export(f, folder / "mine.c")
            points = rng.normal(size=(1000, n))
            for flags in FLAGS:
                mine = measure(built(folder / "mine.c", MINE, flags, points))
                compare(
                    f"C, n={n}, 50 terms, {' '.join(flags)}",
                    mine,
                    "CasADi",
                    built(folder / "theirs.c", THEIRS, flags, points),
                    2,
                )
        in_numpy(f"n={n}, 50 terms", f, rng, 3)
    centers = rng.normal(size=(50, 2))
    bumps = [sl.gaussian(center, cov=0.5) for center in centers]
    in_numpy("plain bumps, n=2", sum(bumps), rng)
    in_numpy("far apart, n=2", sum(sl.gaussian(100 * center, cov=0.5) for center in centers), rng)
    in_numpy("rank 2 of n=6", sum(bump.affine(rng.normal(size=(2, 6))) for bump in bumps), rng)
    cost = sum(sl.gaussian(center, cov=0.25, on=[0, 1], dim=4) for center in rng.normal(size=(100, 2)))
    value = sl.solve_lmg(
        sl.LinearSystem(np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(4)[:, 2:]), cost, sl.FiniteHorizon(100)
    ).value[0]
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("large.c", "large.py"):
            seconds = once(lambda name=name: sl.export(value, Path(scratch, name)))[1]
            report(f"exporting 10,000 terms as {name}", single(seconds), "one second", single(1), 1)
