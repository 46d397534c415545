"""Ways to spoil a run of the learning suite, each with the finding that it must get."""

import time
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from tests.learning.problems import PROBLEMS, OneAgent, in_other_units


@dataclass(frozen=True)
class Spoil:
    finding: str
    problems: tuple[str, ...]
    settings: dict = field(default_factory=dict)
    loop: dict = field(default_factory=dict)
    """The arguments of ``Spoiled``, and of ``in_other_units``."""
    steps: int = 15_000


SPOILS = {
    "lr is 1e-8": Spoil("return-flat", ("CartPole", "Heating"), {"lr": 1e-8}),
    "the actions are ignored": Spoil(
        "return-flat", ("Inventory", "Dosing"), loop={"ignored_after": 0}
    ),
    "the actuator fails late": Spoil(
        "return-collapsed", ("CartPole", "Dosing"), loop={"ignored_after": 14_000}, steps=20_000
    ),
    "no reward is logged": Spoil(
        "rewards-constant", ("CartPole", "Battery"), loop={"reward_factor": 0}, steps=8000
    ),
    "vf_loss_coeff is 0": Spoil(
        "critic-explains-nothing", ("CartPole", "Heating"), {"vf_loss_coeff": 0.0}
    ),
    "DQN has no discount and no lag in its target": Spoil(
        "values-diverge",
        ("CartPole", "Inventory"),
        {
            "algo": "dqn",
            "gamma": 1.0,
            "lr": 0.02,
            "target_network_update_freq": 1,
            "double_q": False,
        },
        steps=8000,
    ),
    "the policy is too sure of itself": Spoil(
        "entropy-gone", ("Inventory", "Acrobot"), {"lr": 0.02, "clip_param": 10.0}
    ),
    "only the cost of the action is logged": Spoil(
        "actions-at-bound", ("Heating", "Dosing"), loop={"pays_cost_only": True}
    ),
    "lr is 0.03": Spoil("updates-too-large", ("Battery", "Heating"), {"lr": 0.03}, steps=8000),
    "large observations are not normalised": Spoil(
        "observations-unscaled", ("Heating", "Inventory"), {"normalize": False}, steps=8000
    ),
    "large or small rewards are not scaled": Spoil(
        "rewards-unscaled", ("Heating", "Dosing"), {"scale_rewards": False}, steps=8000
    ),
    "gamma is 0.8 and the reward comes at the end": Spoil(
        "horizon-too-short", ("Inventory", "Battery"), {"gamma": 0.8}, {"pays_at_end": True}, 8000
    ),
    "a rule takes nine actions in ten": Spoil(
        "few-own-actions", ("CartPole", "Dosing"), loop={"logged_share": 0.9}, steps=8000
    ),
    "a step takes 8 ms": Spoil(
        "trainer-waits", ("CartPole", "Heating"), loop={"step_s": 0.008}, steps=6000
    ),
}


class Spoiled(gym.Wrapper):
    def __init__(
        self,
        env,
        ignored_after=None,
        pays_at_end=False,
        logged_share=0,
        step_s=0,
        pays_cost_only=False,
    ):
        super().__init__(env)
        self.ignored_after, self.pays_at_end, self.step_s = ignored_after, pays_at_end, step_s
        self.steps, self.owed, self.pays_cost_only = 0, 0.0, pays_cost_only
        if logged_share:
            env.unwrapped.rule = lambda: (
                self.action_space.sample() if self.np_random.random() < logged_share else None
            )

    def step(self, action):
        self.steps += 1
        if self.step_s:
            time.sleep(self.step_s)
        if self.ignored_after is not None and self.steps > self.ignored_after:
            action = self.action_space.sample()
        observation, reward, *endings, info = self.env.step(action)
        if self.pays_cost_only:
            reward = -float(action[0])
        if self.pays_at_end:
            self.owed += reward
            reward, self.owed = (self.owed, 0.0) if np.any(endings) else (0.0, self.owed)
        return observation, reward, *endings, info


def serving(problem="CartPole", reward_factor=1, seed=None, **options):
    simulator = Spoiled(in_other_units(PROBLEMS[problem].make(), reward_factor, 1), **options)
    simulator.action_space.seed(seed)
    return OneAgent(simulator, seed)
