"""Planning on Gymnasium environments, against what the environments themselves then do."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import symlmg as sl

from ..helpers import close

QUICK = {"samples": 16, "iterations": 3, "rng": 0}


class Dial(gym.Env):
    """The state moves by the sum of the action. Each step costs the distance from zero, and one more than the last."""

    observation_space = spaces.Discrete(41, start=-20)

    def __init__(self, space, state=3):
        self.action_space, self.state, self.wear = space, state, 0

    def step(self, action):
        assert action in self.action_space and self.render_mode is None
        self.state, self.wear = self.state + int(np.sum(action)), self.wear + 1
        return self.state, -abs(self.state) - self.wear, False, False, {}


def limited(env, steps):
    env = wrappers.TimeLimit(env, steps)
    env._elapsed_steps = 0
    return env


def started(name, *wrapping):
    env = gym.make(name)
    for wrap in wrapping:
        env = wrap(env)
    return env, env.reset(seed=1)[0]


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Discrete(3, start=-1), -1),
        (spaces.MultiDiscrete([2, 3], start=[-1, -2]), [-1, -2]),
        (spaces.MultiBinary(2), [0, 0]),
        (spaces.Box(-2, 1, (1,), int), [-2]),
    ],
)
def test_actions_keep_their_labels(space, best):
    env = Dial(space)
    assert np.array_equal(sl.mcts(env, None, sl.FiniteHorizon(2), None, simulations=200, rng=0).action, best)
    assert (env.state, env.wear) == (3, 0)


def test_tables_follow_the_offsets_of_the_spaces():
    env, horizon = Dial(spaces.Discrete(3, start=-1)), sl.FiniteHorizon(4)
    actions = -np.sign(np.arange(-20, 21))
    for policy in (actions, np.eye(3)[actions + 1], lambda state: -np.sign(state)):
        close(sl.evaluate_policy(env, None, horizon, policy, None, episodes=2).value, 3 + 10)
    with pytest.raises(sl.InputError, match="not in the environment"):
        sl.mcts(env, None, horizon, None, actions=3)


def test_a_time_limit_ends_the_episode_in_progress():
    env = limited(Dial(spaces.Discrete(1)), 3)
    env.step(0)
    close(sl.evaluate_policy(env, None, sl.Discounted(0.5), lambda x: 0, None, episodes=2).value, 5 + 6 / 2)
    close(sl.mcts(env, None, sl.FiniteHorizon(9), None, simulations=5).cost, 5 + 6)
    with pytest.raises(sl.InputError, match="no long-run average"):
        sl.evaluate_policy(env, None, sl.AverageCost(), lambda x: 0, None)


def test_cem_plans_through_the_wrappers():
    env, _ = started(
        "Pendulum-v1",
        lambda env: wrappers.RescaleAction(env, np.float32(0), np.float32(1)),
        lambda env: wrappers.TransformReward(env, lambda reward: 3 * reward - 1),
        lambda env: wrappers.TimeLimit(env, 4),
    )
    horizon = sl.FiniteHorizon(7, final=lambda x: x[:, 1] ** 2, discount=0.9)
    result = sl.cem(env, None, horizon, None, limits=(-5, 0.8), R=2, **QUICK)
    assert result.controls.min() >= 0 and result.controls.max() <= 0.8
    paid = sum(0.9**t * (u @ u - env.step(u)[1]) for t, u in enumerate(result.controls[:4]))
    close(result.cost, paid + 0.9**4 * env.unwrapped.state[1] ** 2)


class Doubled(gym.Wrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return 2 * observation, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return 2 * observation, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformObservation(env, lambda seen: -seen, None),
        lambda env: wrappers.FrameStackObservation(env, 2),
        wrappers.NormalizeObservation,
        wrappers.TimeAwareObservation,
        Doubled,
    ],
)
def test_a_policy_is_shown_what_the_wrappers_show(wrap):
    (env, observation), seen = started("Pendulum-v1", wrap), []

    def policy(observation):
        seen.append(observation)
        return np.tanh([observation.sum()])

    found, paid = sl.evaluate_policy(env, None, sl.FiniteHorizon(5), policy, None, episodes=2), 0
    for t in range(5):
        close(seen[t], observation)
        observation, reward, *_ = env.step(policy(observation))
        paid -= reward
    close(found.value, paid)


def test_random_environments_keep_their_own_future():
    env, _ = started("FrozenLake-v1")
    before = env.np_random.bit_generator.state
    first, second = (sl.mcts(env, None, sl.Discounted(0.9), 14, simulations=50, rng=3) for _ in range(2))
    assert env.np_random.bit_generator.state == before and env.unwrapped.s == 0
    assert first.costs.tolist() == second.costs.tolist() and -1 < first.cost < 0


def test_what_draws_is_left_behind():
    env = Dial(spaces.Discrete(3, start=-1))
    env.render_mode, env.viewer = "human", threading.Lock()
    assert sl.mcts(env, None, sl.FiniteHorizon(2), None, simulations=50).action == -1
    assert env.render_mode == "human" and env.viewer is not None
    env.robot = threading.Lock()
    with pytest.raises(sl.InputError, match="robot cannot be copied"):
        sl.mcts(env, None, sl.FiniteHorizon(2), None)


def test_an_observation_is_not_taken_for_a_state():
    env, observation = started("Pendulum-v1")
    with pytest.raises(sl.InputError, match="not an observation"):
        sl.cem(env, None, sl.FiniteHorizon(2), observation, **QUICK)
    with pytest.raises(sl.InputError, match="reset"):
        sl.cem(gym.make("Pendulum-v1"), None, sl.FiniteHorizon(2), None, **QUICK)


def test_a_time_limit_that_was_never_reset_is_refused():
    env, _ = started("CartPole-v1")
    with pytest.raises(sl.InputError, match="reset"):
        sl.mcts(wrappers.TimeLimit(env, 5), None, sl.FiniteHorizon(3), None)
