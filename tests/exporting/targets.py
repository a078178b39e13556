"""Export an object, build it, and call it, whatever the target."""

import ctypes
import re
import runpy
import subprocess

import numpy as np

import symlmg as sl

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
TARGETS = ["numpy", "jax", "c", "c32"]
TOLERANCE = {"numpy": 1e-11, "jax": 1e-11, "c": 1e-11, "c32": 2e-4}


def build(obj, folder, target, optimise="-O1", **options):
    """``call(function, *arguments)`` on one point, giving all outputs as one flat array with any status last."""
    if target in ("numpy", "jax"):
        sl.export(obj, folder / "made.py", backend=target, **options)
        module = runpy.run_path(str(folder / "made.py"))

        def call(name, *arguments):
            results = module[name](*arguments)
            return np.hstack([np.ravel(part) for part in (results if isinstance(results, tuple) else [results])])

        return call

    folder = folder / str(len(list(folder.iterdir())))
    real, dtype = (ctypes.c_float, "float32") if target == "c32" else (ctypes.c_double, "float64")
    source, header, test = sl.export(obj, folder / "made.c", dtype=dtype, self_test=True, **options).files
    subprocess.run(["gcc", *STRICT, optimise, "-fPIC", "-shared", source, "-o", folder / "made.so", "-lm"], check=True)
    subprocess.run(["gcc", *STRICT, test, folder / "made.so", "-o", folder / "test", "-lm"], check=True)
    subprocess.run([folder / "test"], check=True)
    library = ctypes.CDLL(str(folder / "made.so"))

    def call_c(name, *arguments):
        kind, listed = re.search(rf"(\w+) made_{name}\((.*)\);", header.read_text()).groups()
        declared = [item for item in listed.split(", ") if item != "void"]
        function = library[f"made_{name}"]
        function.restype = {"void": None, "int": ctypes.c_int}.get(kind, real)
        arrays = [np.array(value, dtype) for value in arguments] + [
            np.full(500, 1e30, dtype) for _ in declared[len(arguments) :]
        ]
        result = function(
            *(a.ctypes if "*" in d else int(a) if d.startswith("int") else real(a) for a, d in zip(arrays, declared))
        )
        return np.hstack([*(out[out != out[-1]] for out in arrays[len(arguments) :]), [] if result is None else result])

    return call_c
