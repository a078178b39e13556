"""Time and peak resident memory of whole processes, interpreter included."""

import subprocess
import sys
from pathlib import Path

SOLVE = """
rng = np.random.default_rng(0)
A, B = np.eye(12) + 0.1 * np.eye(12, k=3), np.eye(12)[:, 9:]
cost = sum(sl.gaussian(rng.normal(size={seen}), cov=0.25, on=range({seen}), dim=12) for _ in range(100))
solution = sl.solve_lmg(sl.LinearSystem(A, B), cost + sl.quadratic(np.eye(12)), sl.FiniteHorizon({steps}))
[solution.value[t](np.zeros(12)) for t in (0, {steps} // 2)]
"""
POINTS = """
f = sum(sl.gaussian([i / 50, 0], cov=1) for i in range(50))
f(np.ones((10_000_000, 2)))
"""
CAR = f"""
import contextlib, io, runpy, tempfile
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
    runpy.run_path({str(Path(__file__).parent.parent / "examples" / "car_on_a_hill.py")!r})
"""
JOBS = {
    "12 states, 100 obstacles on 3, 1,000 steps": SOLVE.format(seen=3, steps=1000),
    "12 states, 100 obstacles on 3, 2,000 steps": SOLVE.format(seen=3, steps=2000),
    "12 states, 100 dense bumps, 1,000 steps": SOLVE.format(seen=12, steps=1000),
    "1e7 points (240 MB of input and output)": POINTS,
    "the car example: three solves on 400 x 400": CAR,
}
FRAME = """
import time, numpy as np, symlmg as sl
start = time.perf_counter()
{job}
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(f"{{time.perf_counter() - start:.2f}} s, peak {{int(peak) / 1024:.0f}} MB")
"""


def run() -> None:
    for name, job in JOBS.items():
        print(f"{name:<48}", end="", flush=True)
        subprocess.run([sys.executable, "-c", FRAME.format(job=job)], check=True)
