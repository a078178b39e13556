"""The transition table of a Gymnasium environment, as its wrappers present it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from symlmg.errors import InputError
from symlmg.fields import Array

#: Gymnasium's wrappers that change no transition and no reward.
ONLOOKERS = {
    "OrderEnforcing",
    "PassiveEnvChecker",
    "TimeLimit",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "HumanRendering",
}


def _step_owner(wrapper: Any) -> str:
    """The name of Gymnasium's class whose ``step`` the wrapper runs; empty if the step is someone else's."""
    owner = next(kind for kind in type(wrapper).__mro__ if "step" in vars(kind))
    return owner.__name__ if owner.__module__.startswith("gymnasium.") else ""


def _wrappers(env: Any) -> Iterator[tuple[str, Any]]:
    """Those that map actions or rewards, from the outside in, each after the name of its kind."""
    while env is not getattr(env, "unwrapped", env):
        kind = _step_owner(env)
        if kind in ("ActionWrapper", "RewardWrapper") and type(env).__name__ != "StickyAction":
            yield kind, env
        elif kind not in ONLOOKERS | {"Wrapper"}:
            raise _unlisted(env)
        env = env.env


def own_time_limit(env: Any) -> int | None:
    """The shortest time limit that the user has set. The one that an environment is registered with only cuts off
    its runs, and is no part of its task.
    """
    limits, spec = [], getattr(getattr(env, "unwrapped", env), "spec", None)
    while env is not getattr(env, "unwrapped", env):
        if _step_owner(env) == "TimeLimit":
            limits.append(int(env._max_episode_steps))
        env = env.env
    if limits and spec is not None:
        from gymnasium import registry

        registered = getattr(registry.get(spec.id), "max_episode_steps", None)
        limits = [limit for limit in limits if limit != registered]
    return min(limits, default=None)


def _unlisted(wrapper: Any) -> InputError:
    return InputError(
        f"env is wrapped in {type(wrapper).__name__}, whose effect its table P does not list. Give env.unwrapped to "
        "solve the environment without it, or give env to cem or mcts."
    )


def _mapped(wrapper: Any, method: str, items: list[Any]) -> list[Any]:
    """A wrapper with a memory, or with chance in it, has no place in a table."""
    first, *others = (list(map(getattr(wrapper, method), items[::way]))[::way] for way in (1, -1, 1, -1))
    if any(other != first for other in others):
        raise _unlisted(wrapper)
    return first


def _labels(space: Any, listed: Any) -> list[Any]:
    """A ``Discrete`` space's members, or without one, the whole numbers up to the last listed."""
    if hasattr(space, "start") and np.ndim(getattr(space, "n", ())) == 0:
        return list(range(int(space.start), int(space.start + space.n)))
    return list(range(min(0, *listed), max(listed) + 1))


def _moves(env: Any) -> tuple[list[Array], int, int]:
    """Columns of state, action, chance, next state, reward and ending; and the numbers of states and of actions."""
    base = getattr(env, "unwrapped", env)
    table = getattr(base, "P", None)
    if not isinstance(table, Mapping) or getattr(base, "fickle_passenger", False):
        raise InputError("env has no table P of all its transitions; give it to cem or mcts directly.")
    wrappers = list(_wrappers(env))
    try:
        states = _labels(getattr(base, "observation_space", None), list(table))
        actions = _labels(getattr(env, "action_space", None), [a for row in table.values() for a in row])
        for kind, wrapper in wrappers:
            actions = _mapped(wrapper, "action", actions) if kind == "ActionWrapper" else actions
        index = {label: i for i, label in enumerate(states)}
        moves = [
            (index[s], a, float(chance), index[following], float(reward), bool(ends))
            for s, row in table.items()
            for a, label in enumerate(actions)
            for chance, following, reward, ends in row.get(int(label), ())
            if chance
        ]
        state, action, chance, following, reward, ends = map(np.array, zip(*moves))
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            "env.P must map each state and action of Discrete spaces to a list of (probability, next state, reward, "
            "terminated); correct it, or build a FiniteSystem directly."
        ) from None
    for kind, wrapper in reversed(wrappers):
        reward = np.array(_mapped(wrapper, "reward", reward.tolist()), float) if kind == "RewardWrapper" else reward
    return [state, action, chance, following, reward, ends], len(states), len(actions)


def read_environment(env: Any) -> tuple[list[Any], Array, Array]:
    """``P[action]``, ``cost[state, action]`` and the terminal states."""
    (state, action, chance, following, reward, ends), size, actions = _moves(env)
    # An episode may still go on, or be paid, in a state that another transition ends in.
    is_entered = np.isin(state, following[~ends]) | (following != state)
    going_on = np.isin(following, state[~ends | (is_entered & (reward != 0))])
    following = np.where(ends & going_on, size, following)
    size, terminal = max(size, following.max() + 1), np.unique(following[ends])
    live, cost = ~np.isin(state, terminal), np.full((size, actions), np.inf)
    cost[terminal] = cost[state[live], action[live]] = 0
    np.add.at(cost, (state[live], action[live]), -(chance * reward)[live])
    stay = sparse.coo_array((np.ones(len(terminal)), (terminal, terminal)), shape=(size, size))
    picks = [live & (action == a) for a in range(actions)]
    P = [sparse.coo_array((chance[i], (state[i], following[i])), shape=(size, size)) + stay for i in picks]
    return P, cost, terminal
