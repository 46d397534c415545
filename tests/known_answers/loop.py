"""Serves a known-answer problem, with any number of open episodes and share of logged actions."""

import numpy as np

from external_env import ExternalEnv, ExternalMultiAgentEnv
from tests.known_answers.problems import problems_of


class _Loop:
    """Steps its open episodes in turn. A ``mistake`` makes it a control, which must mislead."""

    def set_up(self, problems, open_episodes, logged_share, mistake, seed):
        self.problems, self.logged_share, self.mistake = problems, logged_share, mistake
        self.rules = {agent: problem.rule() for agent, problem in problems.items()}
        self.open_episodes, self.rng = open_episodes, np.random.default_rng(seed)
        return self

    def run(self):
        players = [self.play() for _ in range(self.open_episodes)]
        while True:
            for player in players:
                next(player)

    def play(self):
        while True:
            episode = self.start_episode()
            states = {agent: problem.start(self.rng) for agent, problem in self.problems.items()}
            for _ in range(max(problem.length for problem in self.problems.values())):
                if states:
                    states = self.step(episode, states)
                    yield
            self.end(episode, states)

    def step(self, episode, states):
        after = {}
        for agent, state in states.items():
            problem = self.problems[agent]
            observation = self.of(agent, problem.observe(state))
            if self.rng.random() < self.logged_share:
                action, logp = self.rules[agent](state, self.rng)
                logp = None if logp is None else self.of(agent, logp)
                self.log_action(episode, observation, self.of(agent, action), action_logp=logp)
            else:
                action = self.own(agent, self.get_action(episode, observation))
            after[agent] = problem.step(state, action, self.rng)
        self.pay(episode, after, states)
        return {agent: state for agent, (_, state) in after.items() if state is not None}


class OneAgent(_Loop, ExternalEnv):
    def of(self, agent, value):
        return value

    own = of

    def pay(self, episode, after, before):
        factors = {"withholds the later reward": before[None] != 1, "logs costs as rewards": -1}
        self.log_returns(episode, after[None][0] * factors.get(self.mistake, 1))

    def end(self, episode, states):
        problem = self.problems[None]
        last = problem.observe(states.get(None, problem.start(self.rng)))
        self.end_episode(
            episode, last, truncated=bool(states) and self.mistake != "never truncates"
        )


class TwoAgents(_Loop, ExternalMultiAgentEnv):
    def of(self, agent, value):
        return {agent: value}

    def own(self, agent, values):
        return values[agent]

    def pay(self, episode, after, before):
        done = {agent: state is None for agent, (_, state) in after.items()}
        self.log_returns(episode, {agent: reward for agent, (reward, _) in after.items()}, {}, done)

    def end(self, episode, states):
        last = {agent: self.problems[agent].observe(state) for agent, state in states.items()}
        self.end_episode(episode, last, truncated=True)


def serving(problem="arms", open_episodes=1, logged_share=0.0, mistake=None, seed=None):
    problems = problems_of(problem)
    first = next(iter(problems.values()))
    spaces = first.action_space, first.observation_space
    env = OneAgent(*spaces) if None in problems else TwoAgents(*spaces, agents=list(problems))
    return env.set_up(problems, open_episodes, logged_share, mistake, seed)
