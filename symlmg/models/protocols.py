"""What solvers and ``simulate`` ask of systems, policies and solutions. Users' own classes may offer the same."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from symlmg.fields import Array
from symlmg.inputs.types import Limits, Numbers, Seed, Symbolic
from symlmg.libraries import Duck


@runtime_checkable
class System(Protocol, metaclass=Duck):
    """Linear, nonlinear or finite dynamics."""

    def step(self, x: Numbers, u: Numbers | None, t: int | None = None, *, rng: Seed = None) -> Array: ...


@runtime_checkable
class FormulaSystem(Protocol, metaclass=Duck):
    """A ``NonlinearSystem``, told from others without loading SymPy."""

    def readings(self, x: Numbers, *, rng: Seed = None) -> Array: ...

    def values_of(self, parameters: Sequence[Symbolic]) -> Array: ...


@runtime_checkable
class NumberedSystem(Protocol, metaclass=Duck):
    """A finite system: ``size`` states and ``actions`` actions, each known by its index."""

    @property
    def size(self) -> int: ...

    @property
    def actions(self) -> int: ...


@runtime_checkable
class ForeignSystem(Protocol, metaclass=Duck):
    """A python-control or SciPy system."""

    @property
    def dt(self) -> float | None: ...


@runtime_checkable
class GymnasiumEnvironment(Protocol, metaclass=Duck):
    """A Gymnasium environment, with any wrappers."""

    @property
    def unwrapped(self) -> object: ...


@runtime_checkable
class Submitting(Protocol, metaclass=Duck):
    """An executor, or a Dask client."""

    def submit(self, function: Callable[..., object], /, *arguments: object) -> object: ...


@runtime_checkable
class DataFrame(Protocol, metaclass=Duck):
    """One of pandas, or of a library like it."""

    @property
    def columns(self) -> object: ...


@runtime_checkable
class RecordedRuns(Protocol, metaclass=Duck):
    """The result of ``simulate`` or of a planner."""

    @property
    def states(self) -> Array: ...

    @property
    def controls(self) -> Array: ...


class Policy(Protocol):
    """Controls ``(..., m)`` for states ``(..., n)`` at step ``t``."""

    def __call__(self, x: Array, t: int, /) -> Numbers: ...


@runtime_checkable
class ModalPolicy(Protocol, metaclass=Duck):
    """A policy that gives its likeliest control within limits."""

    def mode(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array: ...


@runtime_checkable
class Bounded(Protocol, metaclass=Duck):
    """A policy that tells the lower and upper bounds of its controls, within further limits."""

    def bounds(self, limits: Limits | None = None) -> Array: ...


@runtime_checkable
class RandomPolicy(Protocol, metaclass=Duck):
    """A policy, or an adversary, that can draw its controls."""

    def sample(self, x: Numbers, t: int | None = None, rng: Seed = None) -> Array: ...


@runtime_checkable
class SensorPolicy(Protocol, metaclass=Duck):
    """A controller that is given readings, and carries its own estimate of the state."""

    @property
    def filter_gain(self) -> object: ...

    @property
    def policy(self) -> object: ...


@runtime_checkable
class PolicyWithMemory(Protocol, metaclass=Duck):
    """A controller that remembers its earlier steps, so that runs at the same time each need one of their own."""

    def fresh(self) -> object: ...


@runtime_checkable
class HasPolicy(Protocol, metaclass=Duck):
    """A solution, which stands for its policy."""

    @property
    def policy(self) -> object: ...


@runtime_checkable
class HasController(Protocol, metaclass=Duck):
    """A solution with sensors, which stands for its controller."""

    @property
    def controller(self) -> object: ...


#: A system, or a function ``f(x, u)`` of batches.
Dynamics: TypeAlias = System | Callable[[Array, Array], Numbers]
#: Anything that can be run in a closed loop.
Controller: TypeAlias = Policy | SensorPolicy | HasPolicy | HasController
