"""Systems with finitely many states and actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind, kind_of
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.probabilities import read_transitions
from symlmg.inputs.reading import read_count, read_indices, read_rng
from symlmg.inputs.types import Numbers, Seed

from .composition import same
from .gymnasium_tables import own_time_limit, read_environment
from .protocols import GymnasiumEnvironment
from .records import Model


class Tabular(Model, ABC):
    """What the tabular solvers need of a system. A matrix here is a NumPy array or a sparse one in CSR form."""

    time_limit: int | None = None

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of states."""

    @property
    @abstractmethod
    def actions(self) -> int: ...

    def remembered(self, name: str, key: Any, make: Callable[[], Any]) -> Any:
        """The last result under this name, if its key is the same, so that solves can share a passive chain."""
        last = vars(self).get("_last_" + name)
        if last is None or not same(last[0], key):
            last = vars(self)["_last_" + name] = key, make()
        return last[1]

    @abstractmethod
    def action_values(self, value: Array, field: Field = FLOAT) -> Array:
        """``E value(next)`` for each state and action."""

    @abstractmethod
    def chain(self, policy: Array, field: Field = FLOAT) -> Any:
        """The transition matrix under action probabilities (states, actions)."""

    def operator(self, policy: Array, field: Field = FLOAT) -> Any:
        """The chain, perhaps left as a product of sparse factors."""
        return self.chain(policy, field)

    @abstractmethod
    def chosen(self, actions: Array, states: Array | None = None) -> Any:
        """The float operator under one action for each state, or for each of these states."""

    @property
    def unavailable(self) -> Array | None:
        """The mask (states, actions) of the actions that have no transitions, if there are any."""
        return None

    def require_available(self, used: Array, remedy: str) -> None:
        """Refuse an action with no transitions among those ``used``, a mask (..., states, actions)."""
        if self.unavailable is not None and (wrong := used & self.unavailable).any():
            state, action = np.argwhere(wrong)[0, -2:]
            raise _empty_row(state, action, remedy)


def _empty_row(state: int, action: int, remedy: str) -> InputError:
    return InputError(
        f"Row {state} of P[{action}] is empty, so action {action} leads nowhere from state {state}. Give it "
        f"probabilities that sum to one, or {remedy}."
    )


def in_field(probabilities: Array, field: Field) -> Array:
    """Probabilities whose rows sum to one in a field that sees the rounding of floats."""
    elements = field.array(probabilities)
    return elements if field is FLOAT else elements / elements.sum(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class FiniteSystem(Tabular):
    """``P[action][state, next]``: a 3-D array, or a list of sparse matrices. One matrix alone is a Markov chain.

    A row of zeros is an action that the state does not have. A problem must forbid it, by an infinite cost or by no
    passive probability, unless the state is terminal.

    ``time_limit`` ends every episode after that many steps. ``mcts`` and ``evaluate_policy`` stop there, and the other
    solvers refuse a criterion that looks past it where their policy may still be running.

    >>> import symlmg as sl
    >>> machine = sl.FiniteSystem([[[0.9, 0.1], [0, 1]], [[1, 0], [1, 0]]])
    >>> machine.size, machine.actions, int(machine.step(1, 1))
    (2, 2, 0)
    """

    P: Any
    time_limit: int | None = None

    def __init__(self, P: Numbers, *, time_limit: int | None = None) -> None:
        limit = None if time_limit is None else read_count(time_limit, "time_limit", least=1)
        self._set(P=read_transitions(P), time_limit=limit)
        self.__post_init__()

    def _shown(self) -> list[tuple[str, Any]]:
        return [("states", self.size), ("actions", self.actions), ("time_limit", self.time_limit)]

    @cached_property
    def kind(self) -> Kind:
        return Kind.FLOAT if isinstance(self.P, tuple) else kind_of(self.P)

    @property
    def size(self) -> int:
        return self.P[0].shape[0]

    @property
    def actions(self) -> int:
        return len(self.P)

    @cached_property
    def unavailable(self) -> Array | None:
        if isinstance(self.P, tuple):
            empty = np.array([np.diff(matrix.indptr) == 0 for matrix in self.P])
        else:
            empty = self.P.sum(axis=-1) == 0
        return empty.T if empty.any() else None

    @cached_property
    def _filled(self) -> Any:
        """``P``, with each unavailable action staying where it is, so that every row holds probabilities."""
        if (empty := self.unavailable) is None:
            return self.P
        if isinstance(self.P, tuple):
            return tuple(matrix + sparse.diags_array(stays * 1.0) for matrix, stays in zip(self.P, empty.T))
        return self.P + empty.T[..., None] * np.eye(self.size, dtype=int)

    @cached_property
    def stacked(self) -> Any:
        """The float transition matrices of all actions, one below the other."""
        if isinstance(self.P, tuple):
            return self._filled[0] if self.actions == 1 else sparse.vstack(self._filled, format="csr")
        require_numbers("This", self)
        return FLOAT.array(self._filled).reshape(-1, self.size)

    @cached_property
    def padded(self) -> tuple[Array, Array] | None:
        """The sparse columns and chances for each state and then each action, in rows of one length; if that at
        most doubles them. A dense table has none.
        """
        if not isinstance(self.P, tuple):
            return None
        rows = self.stacked[np.arange(self.actions * self.size).reshape(self.actions, -1).T.ravel()]
        lengths = np.diff(rows.indptr)
        width = int(lengths.max())
        if width * len(lengths) > 2 * rows.nnz:
            return None
        used = np.arange(width) < lengths[:, None]
        columns, chances = np.zeros(used.shape, np.int32), np.zeros(used.shape)
        columns[used], chances[used] = rows.indices, rows.data
        return columns, chances

    def _elements(self, field: Field) -> Array:
        P = self._filled
        return in_field(np.array([matrix.toarray() for matrix in P]) if isinstance(P, tuple) else P, field)

    def action_values(self, value: Array, field: Field = FLOAT) -> Array:
        flat = self.stacked @ value if field is FLOAT else self._elements(field) @ value
        return flat.reshape(self.actions, self.size).T

    def chain(self, policy: Array, field: Field = FLOAT) -> Any:
        if field is not FLOAT:
            return (policy.T[..., None] * self._elements(field)).sum(axis=0)
        if self.actions == 1:
            return self.stacked
        if not sparse.issparse(self.stacked):
            return np.einsum("sa,asn->sn", policy, self.stacked.reshape(self.actions, self.size, -1))
        states, actions = np.nonzero(policy)
        entries = (policy[states, actions], (states, actions * self.size + states))
        return sparse.csr_array(entries, shape=self.stacked.shape[::-1]) @ self.stacked

    def chosen(self, actions: Array, states: Array | None = None) -> Any:
        return self.stacked[actions * self.size + (np.arange(self.size) if states is None else states)]

    @cached_property
    def sampler(self) -> tuple[Array, Array, Array]:
        """Row starts, next states and running sums of probability, over the rows of ``stacked``."""
        rows = sparse.csr_array(self.stacked)
        return (rows.indptr.astype(np.int64), rows.indices.astype(np.int64), np.concatenate([[0], rows.data.cumsum()]))

    def step(self, x: Numbers, u: Numbers | None, t: int | None = None, *, rng: Seed = None) -> Array:
        """Random next states for states ``x`` and actions ``u``."""
        x, u = read_indices(x, "x", self.size), read_indices(u, "u", self.actions)
        if t is not None:
            read_count(t, "t")
        try:
            x, u = np.broadcast_arrays(x, u)
        except ValueError:
            raise InputError(f"x has shape {x.shape} and u has {u.shape}; give one action for each state.") from None
        if self.unavailable is not None and (wrong := self.unavailable[x, u]).any():
            raise _empty_row(x[wrong][0], u[wrong][0], "use a policy that never takes it")
        row = u * self.size + x
        starts, targets, running = self.sampler
        low, high = running[starts[row]], running[starts[row + 1]]
        found = np.searchsorted(running, low + (high - low) * read_rng(rng).random(row.shape), "right")
        return targets[np.minimum(found, starts[row + 1]) - 1]

    @classmethod
    def from_gymnasium(cls, env: GymnasiumEnvironment) -> tuple["FiniteSystem", Array, Array]:
        """The system, ``cost[state, action]`` and the terminal states of an environment that lists its transitions.

        Rewards are negated. A transition that ends an episode in a state from which others go on leads to one
        extra, last state instead. States and actions are numbered from zero, so an index is the environment's label
        less its space's ``start``. An action that a state does not list is forbidden there.

        Wrappers that map actions or rewards are applied, and others that change a step are refused. A time limit that
        you set becomes the system's ``time_limit``. The one that an environment is registered with is no part of its
        task; ``FiniteHorizon(env.spec.max_episode_steps)`` counts it.

        >>> import gymnasium, symlmg as sl
        >>> system, cost, terminal = sl.FiniteSystem.from_gymnasium(gymnasium.make("FrozenLake-v1"))
        >>> float(sl.solve_mdp(system, cost, sl.FirstExit(terminal)).value[0].round(4))
        -0.8235
        """
        P, cost, terminal = read_environment(env)
        return cls(P, time_limit=own_time_limit(env)), cost, terminal
