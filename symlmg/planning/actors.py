"""Policies in any of their forms, as functions of a state and the time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.probabilities import read_distributions
from symlmg.inputs.reading import is_function, read_array, read_indices
from symlmg.inputs.returned import read_batch
from symlmg.models.finite import FiniteSystem
from symlmg.models.protocols import HasController, HasPolicy, RandomPolicy, SensorPolicy
from symlmg.tabular.policy_tables import ActionPolicy, draw_actions

from .functions import adapted
from .simulators import Simulator

Actor = Callable[[Any, int], Any]


def read_policy(policy: Any, system: FiniteSystem | Simulator, rng: np.random.Generator, *, sample: bool) -> Actor:
    """On a finite system it takes a batch of states, and on a simulator one."""
    if isinstance(policy.controller if isinstance(policy, HasController) else policy, SensorPolicy):
        raise InputError(
            "policy acts on noisy readings; run it with simulate, or give its .policy, which sees the state."
        )
    policy = policy.policy if isinstance(policy, HasPolicy) else policy
    if not is_function(policy):
        table = read_array(policy, "policy")
        if table.ndim not in (1, 2):
            raise InputError(
                f"policy has shape {table.shape}; give one action for each state, or probabilities (states, actions)."
            )
        if isinstance(system, FiniteSystem):
            return _on_indices(table, system, rng, sample=sample)
        return _on_states(table, system, rng, sample=sample)
    act = (lambda x, t: policy.sample(x, t, rng)) if sample and isinstance(policy, RandomPolicy) else None
    act = act or adapted(policy, "policy", "x t", rng)
    if isinstance(system, Simulator) and isinstance(policy, ActionPolicy) and isinstance(policy.system, FiniteSystem):
        return lambda x, t: _labelled(system, act(system.index(x, "policy"), t), policy.system.actions)
    return act


def chosen_by(act: Actor, x: Array, t: int, system: FiniteSystem) -> Array:
    chosen = read_indices(act(x.copy(), t), "What policy returned", system.actions)
    return read_batch(chosen, "policy", len(x), 1)[:, 0].astype(int)


def known_chances(policy: Any, system: FiniteSystem, *, sample: bool) -> Actor | None:
    """The probabilities (states, actions) of a policy that ``read_policy`` took, unless only calling it tells them."""

    def as_drawn(chances: Array) -> Array:
        return chances if sample else chances.argmax(axis=1)[:, None] == np.arange(chances.shape[1])

    policy = policy.policy if isinstance(policy, HasPolicy) else policy
    if isinstance(policy, ActionPolicy) and isinstance(policy.system, FiniteSystem):
        if policy.system.actions != system.actions:
            return None
        if policy.steps is not None:
            return lambda x, t: as_drawn(policy.probabilities(x, t))
        table = policy.probabilities()
    elif is_function(policy):
        return None
    else:
        table = FLOAT.array(read_array(policy, "policy"))
    table = table[:, None] == np.arange(system.actions) if table.ndim == 1 else as_drawn(table)
    return lambda x, t: table[x]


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
