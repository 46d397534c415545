"""Small tasks, each of which can be solved only if one feature works."""

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from external_env import ExternalEnv

BIT = gym.spaces.Discrete(2)


class _TwoPlayers:
    """In each of four moves, "copier" earns 1 for repeating its cue and "flipper" for not."""

    metadata = {"name": "cues"}  # noqa: RUF012
    render_mode = None

    def __init__(self):
        self.possible_agents = ["copier", "flipper"]

    def observation_space(self, agent):
        return BIT

    action_space = observation_space

    def _begin(self, seed):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._moves = list(self.possible_agents), 0
        self._draw()

    def _draw(self):
        self._cues = {agent: int(self._rng.integers(2)) for agent in self.possible_agents}

    def _score(self, agent, action):
        return float((action == self._cues[agent]) == (agent == "copier"))


class SimultaneousCues(_TwoPlayers, ParallelEnv):
    """The best return is 8, and chance gives 4."""

    def reset(self, seed=None, options=None):
        self._begin(seed)
        return self._cues, {}

    def step(self, actions):
        rewards = {agent: self._score(agent, action) for agent, action in actions.items()}
        self._moves += 1
        over = dict.fromkeys(self.agents, self._moves == 4)
        self.agents = [] if self._moves == 4 else self.agents
        self._draw()
        return self._cues, rewards, over, dict.fromkeys(over, False), {}


class CuesInTurns(_TwoPlayers, AECEnv):
    """As above, but a move is paid only while the other player is acting."""

    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.agent_selection, self._owed = "copier", 0.0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self._cues[agent]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        (self.agent_selection,) = set(self.agents) - {agent}
        self._moves += 1
        score = self._score(agent, action)
        self.rewards = {self.agent_selection: self._owed, agent: score * (self._moves == 8)}
        self._owed = score
        self.terminations = dict.fromkeys(self.agents, self._moves == 8)
        return self._draw()


class _Task(ExternalEnv):
    def __init__(self, action_space, observation_space, seed, **options):
        super().__init__(action_space, observation_space, **options)
        self.rng = np.random.default_rng(seed)

    def run(self):
        while True:
            self.play()


class Recall(_Task):
    """Pays 1 for repeating, two steps later, a cue that is shown once. Four episodes interleave."""

    def __init__(self, seed):
        super().__init__(BIT, gym.spaces.Box(-1, 1, (1,)), seed)

    def play(self):
        cues = {self.start_episode(): int(self.rng.integers(2)) for _ in range(4)}
        self.get_actions({episode: [2 * cue - 1] for episode, cue in cues.items()})
        for episode in cues:
            self.log_action(episode, [0], 0)
        for episode, action in self.get_actions({episode: [0] for episode in cues}).items():
            self.log_returns(episode, float(action == cues[episode]))
            self.end_episode(episode, [0])


class LateScores(_Task):
    """Six numbers to call odd or even, all scored after one more, idle step. Chance gives 3."""

    def __init__(self, seed, uses_step):
        super().__init__(BIT, gym.spaces.Discrete(17), seed, reward_window=6)
        self._uses_step = uses_step

    def play(self):
        episode = self.start_episode()
        scores = [self.get_action(episode, n) == n % 2 for n in self.rng.integers(16, size=6)]
        self.get_action(episode, 16)
        for step in self.rng.permutation(6):
            self.log_returns(episode, scores[step], step=step if self._uses_step else None)
        self.end_episode(episode, 0)


class MaskedArms(_Task):
    """Arm n pays n, and two of the four are ruled out. Chance gives 1.5, the best 2.33."""

    def __init__(self, seed):
        space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(4), observation=BIT)
        super().__init__(gym.spaces.Discrete(4), space, seed)

    def play(self):
        episode = self.start_episode()
        observation = {"action_mask": self.rng.permutation([0, 0, 1, 1]), "observation": 0}
        action = self.get_action(episode, observation)
        if not observation["action_mask"][action]:
            raise ValueError("a masked action was served")
        self.log_returns(episode, action)
        self.end_episode(episode, observation)


class Aim(gym.Env):
    """One shot in Box(0, 10) at a target that it observes. Chance gives about -3."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._target, {}

    def step(self, action):
        return self._target, -abs(5 + 4 * self._target - action).item(), True, False, {}
