"""A Gymnasium environment as a simulator. Each episode runs on a copy of its own, through all the wrappers."""

import copy
import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_count, read_floats

from .copies import Copier, is_one_of, is_stock

MOST_ACTIONS = 1_000_000


class Environment:
    """The state is the bare environment's ``state`` or ``s``. Rewards become costs, and a time limit ends a run."""

    def __init__(self, env: Any, rng: np.random.Generator) -> None:
        if hasattr(env, "num_envs"):
            raise InputError("system is a vector of environments; give one of them.")
        self.copier = Copier(env, rng)
        self.layers = layers = self.copier.layers
        self.space, self.attribute = layers[0].action_space, _state_attribute(layers[-1])
        self.state = getattr(layers[-1], self.attribute)
        #: What the outermost wrapper showed after the last step, and whether that step met a time limit.
        self.observation, self.truncated = None, False
        for layer in layers:
            if is_one_of(layer, "TimeLimit") and layer._elapsed_steps >= layer._max_episode_steps:
                raise InputError("The environment has reached its time limit; call its reset() first.")

    @cached_property
    def limits(self) -> Array | None:
        """Those of continuous actions, flattened."""
        if is_one_of(self.space, "Box") and self.space.dtype.kind == "f":
            return np.array([self.space.low.ravel(), self.space.high.ravel()], dtype=float)
        return None

    @cached_property
    def actions(self) -> Any:
        """All the actions, under the environment's own labels; None if they cannot be listed."""
        space = self.space
        if is_one_of(space, "Discrete"):
            return range(int(space.start), int(space.start + space.n))
        if is_one_of(space, "MultiDiscrete"):
            firsts, counts = space.start.ravel(), space.nvec.ravel()
        elif is_one_of(space, "MultiBinary"):
            firsts, counts = np.zeros(math.prod(space.shape)), np.full(math.prod(space.shape), 2)
        elif is_one_of(space, "Box") and self.limits is None:
            firsts, counts = space.low.ravel(), space.high.ravel() + 1.0 - space.low.ravel()
        else:
            return None
        read_count(math.prod(map(int, counts)), "The number of the environment's actions", most=MOST_ACTIONS)
        ranges = (range(int(first), int(first + count)) for first, count in zip(firsts, counts))
        return [np.array(action, space.dtype).reshape(space.shape) for action in itertools.product(*ranges)]

    def read_state(self, state: Any) -> Any:
        own, space = self.state, self.layers[-1].observation_space
        if isinstance(own, int | np.integer):
            state = read_count(state, "The first state", least=-(2**63))
            if is_one_of(space, "Discrete") and own in space and state not in space:
                raise InputError(f"The first state is {state}, which is not in the environment's {space}.")
        elif isinstance(own, np.ndarray | tuple | list) and all(map(np.isscalar, own)):
            given = read_floats(state, "The first state")
            if given.shape != np.shape(own):
                raise InputError(
                    f"The first state has shape {given.shape}; give the environment's {self.attribute}, of shape "
                    f"{np.shape(own)}, and not an observation."
                )
            keeps_type = isinstance(state, np.ndarray) or not isinstance(own, np.ndarray)
            return state if keeps_type else np.array(state, np.result_type(own, np.array(state)))
        return state

    def read_action(self, action: Any, *, bounded: bool = False) -> Any:
        """In the form that ``step`` takes. What a continuous action does past its bounds is up to the environment."""
        space = self.space
        if space.shape is None or (type(action) is int and type(self.actions) is range and action in self.actions):
            return action
        array = read_floats(action, "An action")
        if np.squeeze(array).shape in (np.squeeze(np.empty(space.shape)).shape, (math.prod(space.shape),)):
            array = array.reshape(space.shape)
            if self.limits is not None and (not bounded or array.astype(space.dtype) in space):
                return array.astype(np.float32 if getattr(action, "dtype", None) == np.float32 else float)
            if self.limits is None and (array.astype(space.dtype) == array).all():
                whole = array.astype(space.dtype) if space.shape else int(array)
                if whole in space:
                    return whole
        raise InputError(f"The action {action} is not in the environment's {space}; give one that is.")

    def _placed(self, state: Any) -> list[Any]:
        layers = self.copier()
        setattr(layers[-1], self.attribute, copy.deepcopy(state))
        if hasattr(layers[-1], "steps_beyond_terminated"):
            layers[-1].steps_beyond_terminated = None
        return layers

    def step(self, state: Any, action: Any, t: int) -> tuple[Any, float, bool]:
        """Step zero begins an episode in ``state``, and each later one continues it."""
        if t == 0:
            self.layers = self._placed(state)
        self.observation, reward, ended, self.truncated, _ = self.layers[0].step(self.read_action(action))
        return copy.copy(getattr(self.layers[-1], self.attribute)), -reward, ended or self.truncated

    def first_observation(self, state: Any) -> Any:
        """What the wrappers show in this state; None if they leave observations as they are."""
        *wrappers, bare = self._placed(state)
        observation, changed = _bare_observation(bare, state), False
        for layer in reversed(wrappers):
            shown = self._shown_by(layer, observation, state)
            changed |= shown is not observation or is_one_of(layer, "ObservationWrapper")
            # A whole number may come through unchanged by chance, and is its own state anyway.
            changed |= not is_stock(layer) and observation is state
            observation = shown
        return observation if changed else None

    def _shown_by(self, layer: Any, observation: Any, state: Any) -> Any:
        stacks = is_one_of(layer, "FrameStackObservation")
        if is_one_of(layer, "DelayObservation") or (stacks and not np.array_equal(state, self.state)):
            raise InputError(
                f"What {type(layer).__name__} shows at first depends on a past that is not known; remove that wrapper."
            )
        if stacks:
            return np.stack(layer.obs_queue)
        if is_one_of(layer, "ObservationWrapper"):
            if hasattr(layer, "update_running_mean"):
                layer.update_running_mean = False
            return layer.observation(observation)
        if is_stock(layer) or is_one_of(layer, "ActionWrapper", "RewardWrapper"):
            return observation
        # Only a step tells what any other wrapper does to an observation.
        step = layer.env.step
        layer.env.step = lambda action: (observation, *step(action)[1:])
        return layer.step(layer.action_space.sample())[0]


def _state_attribute(bare: Any) -> str:
    for name in ("state", "s"):
        if getattr(bare, name, None) is not None:
            return name
    raise InputError(
        "The environment has no state or s attribute to set; call its reset() first, or wrap it in an object with "
        "step(state, action)."
    )


def _bare_observation(bare: Any, state: Any) -> Any:
    for name in ("_get_obs", "_get_ob"):
        if hasattr(bare, name):
            return getattr(bare, name)()
    space: Any = getattr(bare, "observation_space", None)
    return np.array(state, space.dtype) if is_one_of(space, "Box") else state
