"""Systems with finitely many states and actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import InputError
from ..fields import FLOAT, Array, Field, Kind, exact_field, kind_of
from ..fields.choice import require_numbers
from ..fields.matrices import ROUNDING
from ..fields.reading import read_array
from .composition import same
from .records import Model


class Tabular(Model, ABC):
    """What the tabular solvers need of a system. A matrix here is a NumPy array or a sparse one in CSR form."""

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
    def chosen(self, actions: Array) -> Any:
        """The float operator under one action for each state."""


def check_distributions(sums: Array, least: Any, name: str) -> None:
    """Refuse rows, whose ``sums`` are given, that are not probabilities."""
    if kind_of(sums) == Kind.SYMBOLIC:
        wrong = exact_field().array(sums) != 1
    else:
        wrong = ~(abs(FLOAT.array(sums) - 1) <= ROUNDING)
    if wrong.any():
        index = np.argwhere(wrong)[0].tolist()
        raise InputError(f"Row {index} of {name} sums to {sums[tuple(index)]}; each row must sum to one.")
    if least < -(ROUNDING**2):
        raise InputError(f"{name} holds the negative probability {least}; correct it.")


def read_distributions(value: Any, name: str) -> Array:
    """An array whose last axis holds probabilities. Rounding in floats is normalised away."""
    array = read_array(value, name)
    if not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}; give rows of probabilities.")
    numbers = array if array.dtype != object else [p for p in array.flat if not getattr(p, "free_symbols", None)]
    sums = np.asarray(array.sum(axis=-1))
    check_distributions(sums, np.min(numbers, initial=0), name)
    if array.dtype == float and (abs(sums - 1).max() > 1e-14 or array.min() < 0):
        array = np.maximum(array, 0) / sums[..., None]
    return array


def in_field(probabilities: Array, field: Field) -> Array:
    """Probabilities whose rows sum to one in a field that sees the rounding of floats."""
    elements = field.array(probabilities)
    return elements if field is FLOAT else elements / elements.sum(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False, repr=False)
class FiniteSystem(Tabular):
    """``P[action][state, next]``: a 3-D array, or a list of sparse matrices. One matrix alone is a Markov chain."""

    P: Any

    def __post_init__(self) -> None:
        P = [self.P] if sparse.issparse(self.P) else self.P
        if isinstance(P, list | tuple) and any(map(sparse.issparse, P)):
            P = tuple(_read_sparse(matrix, f"P[{action}]") for action, matrix in enumerate(P))
            shapes = {matrix.shape for matrix in P}
        else:
            P = read_distributions(P, "P")
            P = P[None] if P.ndim == 2 else P
            shapes = {P.shape[1:]}
        if len(shapes) > 1 or len(shape := next(iter(shapes))) != 2 or shape[0] != shape[1]:
            raise InputError(f"P holds matrices of shape {sorted(shapes)}; give a square P[action][state, next].")
        self._set(P=P)
        super().__post_init__()

    def _shown(self) -> list[tuple[str, Any]]:
        return [("states", self.size), ("actions", self.actions)]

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
    def stacked(self) -> Any:
        """The float transition matrices of all actions, one below the other."""
        if isinstance(self.P, tuple):
            return self.P[0] if self.actions == 1 else sparse.vstack(self.P, format="csr")
        require_numbers("This", self)
        return FLOAT.array(self.P).reshape(-1, self.size)

    @cached_property
    def padded(self) -> tuple[Array, Array] | None:
        """The columns and the chances of the sparse ``stacked`` in rows of one length, if that at most doubles them."""
        if not sparse.issparse(rows := self.stacked):
            return None
        lengths = np.diff(rows.indptr)
        width = int(lengths.max())
        if width * len(lengths) == rows.nnz:
            return rows.indices.reshape(-1, width), rows.data.reshape(-1, width)
        if width * len(lengths) > 2 * rows.nnz:
            return None
        used = np.arange(width) < lengths[:, None]
        columns, chances = np.zeros(used.shape, rows.indices.dtype), np.zeros(used.shape)
        columns[used], chances[used] = rows.indices, rows.data
        return columns, chances

    def _elements(self, field: Field) -> Array:
        return in_field(np.array([p.toarray() for p in self.P]) if isinstance(self.P, tuple) else self.P, field)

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

    def chosen(self, actions: Array) -> Any:
        return self.stacked[actions * self.size + np.arange(self.size)]

    @cached_property
    def sampler(self) -> tuple[Array, Array, Array]:
        """Row starts, next states and running sums of probability, over the rows of ``stacked``."""
        rows = sparse.csr_array(self.stacked)
        return (rows.indptr.astype(np.int64), rows.indices.astype(np.int64), np.concatenate([[0], rows.data.cumsum()]))

    def step(self, x: Any, u: Any, t: int | None = None, *, rng: Any = None) -> Array:
        """Random next states for states ``x`` and actions ``u``."""
        row = read_indices(u, "u", self.actions) * self.size + read_indices(x, "x", self.size)
        starts, targets, running = self.sampler
        low, high = running[starts[row]], running[starts[row + 1]]
        found = np.searchsorted(running, low + (high - low) * np.random.default_rng(rng).random(row.shape), "right")
        return targets[np.minimum(found, starts[row + 1]) - 1]

    @classmethod
    def from_gymnasium(cls, env: Any) -> tuple["FiniteSystem", Array, Array]:
        """The system, ``cost[state, action]`` and the terminal states of an environment that lists its transitions.

        Rewards are negated. A transition that ends an episode in a state from which others go on leads to one
        extra, last state instead.
        """
        table = getattr(getattr(env, "unwrapped", env), "P", None)
        if not isinstance(table, dict):
            raise InputError("env has no table P of transitions; give it to cem or mcts directly.")
        moves = [(s, a, *move) for s, row in table.items() for a, listed in row.items() for move in listed]
        state, action, chance, following, reward, ends = map(np.array, zip(*moves))
        going_on = np.isin(following, state[~ends])
        following = np.where(ends & going_on, len(table), following)
        size, terminal = max(len(table), following.max() + 1), np.unique(following[ends])
        live, cost = ~np.isin(state, terminal), np.zeros((size, action.max() + 1))
        np.add.at(cost, (state[live], action[live]), -(chance * reward)[live])
        stay = sparse.coo_array((np.ones(len(terminal)), (terminal, terminal)), shape=(size, size))
        picks = [live & (action == a) for a in range(cost.shape[1])]
        P = [sparse.coo_array((chance[i], (state[i], following[i])), shape=(size, size)) + stay for i in picks]
        return cls(P), cost, terminal


def _read_sparse(matrix: Any, name: str) -> Any:
    matrix = sparse.csr_array(matrix, dtype=float, copy=True)
    matrix.sum_duplicates()
    sums = matrix.sum(axis=1)
    check_distributions(sums, matrix.data.min(initial=0), name)
    matrix.data = np.maximum(matrix.data, 0) / np.repeat(sums, np.diff(matrix.indptr))
    matrix.eliminate_zeros()
    return matrix


def read_indices(value: Any, name: str, count: int) -> Array:
    array = read_array(value, name, copy=False)
    if array.dtype == object or (array.dtype == float and (array % 1).any()) or ((array < 0) | (array >= count)).any():
        raise InputError(f"{name} must hold whole numbers from 0 to {count - 1}.")
    return array.astype(np.int64, copy=False)
