"""Run each suite in a fresh process with an empty kernel cache, on one core and on all, and print a table of ratios."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from functools import partial

SUITES = (
    "startup",
    "expectation",
    "evaluation",
    "riccati",
    "estimation",
    "nonlinear_filters",
    "games",
    "export",
    "trajectories",
    "rooms",
    "receding",
    "cortex",
    "search",
    "memory",
    "interfaces",
)
THREAD_SETTINGS = ("SYMLMG_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--cores", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--here", action="store_true", help="run in this process, with its settings")
    options = parser.parse_args()
    if options.here:
        for suite in options.suites:
            importlib.import_module(f"benchmarks.{suite}").run()
        return
    failed = False
    for cores in options.cores:
        # These two would hold OpenBLAS to an older processor's kernels.
        settings = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        settings |= dict.fromkeys(THREAD_SETTINGS, str(cores))
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        for suite in options.suites or SUITES:
            print(f"\n## {suite}, {cores} core{'s' * (cores > 1)}", flush=True)
            command = [sys.executable, "-m", "benchmarks", "--here", suite]
            with tempfile.TemporaryDirectory() as cache:
                pin = partial(os.sched_setaffinity, 0, allowed)
                done = subprocess.run(command, env=settings | {"SYMLMG_CACHE": cache}, preexec_fn=pin)
            failed |= done.returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
