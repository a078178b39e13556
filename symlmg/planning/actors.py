"""Policies in any of their forms, as functions of a state and the time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.reading import is_function, read_array
from symlmg.models.finite import FiniteSystem, read_distributions
from symlmg.tabular.policy_tables import ActionPolicy, draw_actions

from .functions import adapted
from .simulators import Simulator

Actor = Callable[[Any, int], Any]


def read_policy(policy: Any, system: FiniteSystem | Simulator, rng: np.random.Generator, *, sample: bool) -> Actor:
    """On a finite system it takes a batch of states, and on a simulator one."""
    if hasattr(getattr(policy, "controller", policy), "filter_gain"):
        raise InputError(
            "policy acts on noisy readings; run it with simulate, or give its .policy, which sees the state."
        )
    policy = getattr(policy, "policy", policy)
    if not is_function(policy):
        table = read_array(policy, "policy")
        if table.ndim not in (1, 2):
            raise InputError(
                f"policy has shape {table.shape}; give one action for each state, or probabilities (states, actions)."
            )
        if isinstance(system, FiniteSystem):
            return _on_indices(table, system, rng, sample=sample)
        return _on_states(table, system, rng, sample=sample)
    act = (lambda x, t: policy.sample(x, t, rng)) if sample and hasattr(policy, "sample") else None
    act = act or adapted(policy, "policy", "x t", rng)
    if isinstance(system, Simulator) and isinstance(policy, ActionPolicy) and isinstance(policy.system, FiniteSystem):
        return lambda x, t: _labelled(system, act(system.index(x, "policy"), t), policy.system.actions)
    return act


def _chosen(chances: Array, rng: np.random.Generator, *, sample: bool) -> Array:
    return draw_actions(chances, rng) if sample else chances.argmax(axis=1)


def _on_indices(table: Array, system: FiniteSystem, rng: np.random.Generator, *, sample: bool) -> Actor:
    if table.shape != (system.size, system.actions)[: table.ndim]:
        raise InputError(
            f"policy has shape {table.shape}; give one action for each of the {system.size} states, or probabilities "
            f"({system.size}, {system.actions})."
        )
    if table.ndim == 1:
        return lambda x, t: table[x]
    chances = FLOAT.array(read_distributions(table, "policy"))
    return lambda x, t: _chosen(chances[x], rng, sample=sample)


def _on_states(table: Array, simulator: Simulator, rng: np.random.Generator, *, sample: bool) -> Actor:
    if table.ndim == 1:
        actions = [int(action) if action % 1 == 0 else float(action) for action in table]
        return lambda x, t: simulator.entry(actions, x, "policy")
    chances = FLOAT.array(read_distributions(table, "policy"))

    def act(x: Any, t: int) -> Any:
        column = _chosen(simulator.entry(chances, x, "policy")[None], rng, sample=sample)[0]
        return _labelled(simulator, column, chances.shape[1])

    return act


def _labelled(simulator: Simulator, column: Any, columns: int) -> Any:
    """The action that a table's column stands for. Where the actions differ between states, it is its own label."""
    if simulator.listed is None or callable(simulator.listed):
        return int(column)
    if len(simulator.listed) != columns:
        raise InputError(f"policy is for {columns} actions, but there are {len(simulator.listed)}; give one for these.")
    return simulator.listed[int(column)]
