"""The linear systems of python-control and SciPy."""

import math
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.any_size import require_sized
from symlmg.inputs.reading import read_float

from .protocols import ForeignSystem


def foreign_matrices(system: Any, dt: Any, *, needs_sensors: bool) -> tuple[Array, Array | None, Array | None, bool]:
    """``A``, ``B``, ``C``, and whether they are to be sampled with the step ``dt``."""
    require_sized(system, "system")
    has_matrices = getattr(system, "A", None) is not None
    if not isinstance(system, ForeignSystem) or not (has_matrices or callable(getattr(system, "to_ss", None))):
        raise InputError(
            f"system is a {type(system).__name__}; give a LinearSystem(A, B), or a python-control or SciPy system."
        )
    step: Any = system.dt
    # SciPy marks continuous time by dt=None. python-control marks it by 0, and uses None for "either".
    is_continuous = step == 0 or (step is None and (dt is not None or type(system).__module__.startswith("scipy")))
    if is_continuous and dt is None:
        raise InputError("system is in continuous time; sample it with LinearSystem.from_system(system, dt).")
    if not is_continuous and dt is not None and step is not True and not math.isclose(read_float(dt, "dt"), step):
        raise InputError(f"dt is {dt}, but system is already discrete with step {step}; leave dt out.")
    return *_matrices(system, has_matrices, needs_sensors), is_continuous


def _matrices(system: Any, has_matrices: bool, needs_sensors: bool) -> tuple[Array, Array | None, Array | None]:
    system = system if has_matrices else system.to_ss()
    B, C = (matrix if np.size(matrix) else None for matrix in (system.B, system.C))
    if np.any(system.D) and needs_sensors:
        raise InputError("system has a feedthrough D; subtract D u from the readings, and set D to zero.")
    return system.A, B, None if np.any(system.D) else C
