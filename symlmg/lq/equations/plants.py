"""python-control and SciPy systems in place of bare matrices."""

from typing import Any, Protocol, cast, runtime_checkable

from symlmg.errors import InputError
from symlmg.libraries import Duck
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import ForeignSystem

from .time_domains import Time


@runtime_checkable
class _HasMatrices(Protocol, metaclass=Duck):
    A: Any


def plant_of(system: Any, time: Time) -> Any:
    """The state-space form of a system in this kind of time; None for anything that is no system."""
    plant: Any
    if isinstance(system, LinearSystem):
        if system.scaled_noise:
            raise InputError("system has scaled_noise, which this equation leaves out; use lqr.")
        plant, continuous = system, False
    elif isinstance(system, ForeignSystem):
        plant = system if isinstance(system, _HasMatrices) else cast(Any, system).to_ss()
        # SciPy marks continuous time by dt=None. python-control marks it by 0, and uses None for "either".
        either = system.dt is None and not type(system).__module__.startswith("scipy")
        continuous = time.continuous if either else not system.dt
    else:
        return None
    if continuous != time.continuous:
        solvers = "care, lyap or kalman_bucy" if continuous else "dare, dlyap or steady_kalman"
        raise InputError(f"The system is in {'continuous' if continuous else 'discrete'} time; use {solvers}.")
    return plant
