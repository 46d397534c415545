"""Learns to dispatch jobs in a SimPy model, which owns its loop, and beats the rule it starts from.

Jobs arrive at random, and each must join the queue of a fast or of a slow machine. The rule sends
them to the two in turn. It is in charge for the first shifts, with its decisions logged; then the
policy takes over. Run it with ``python examples/dispatch.py``, after ``pip install simpy``.
"""

import itertools
import random
import statistics

import numpy as np
import simpy
from gymnasium import spaces

from external_env import ExternalEnv
from external_env.rllib import private_ray, recipe

JOBS_PER_MINUTE = 1.0
MACHINE_SPEEDS = (1.2, 0.4)  # Jobs per minute.
JOBS_PER_SHIFT = 50
TEST_SHIFTS = range(1_000_000, 1_000_040)


class Workshop:
    """One shift. SimPy runs it, and it calls ``dispatch(workshop)`` whenever a job arrives."""

    def __init__(self, seed, dispatch):
        self.minutes_spent = 0.0  # By all jobs together, waiting or being worked on.
        self._dispatch = dispatch
        self._rng = random.Random(seed)
        self._sim = simpy.Environment()
        self._machines = [simpy.Resource(self._sim) for _ in MACHINE_SPEEDS]
        self._counted_until = 0.0

    @property
    def loads(self):
        return [machine.count + len(machine.queue) for machine in self._machines]

    def run(self):
        self._sim.run(until=self._sim.process(self._arrivals()))
        return self

    def _arrivals(self):
        for _ in range(JOBS_PER_SHIFT):
            # Drawn first, so that every dispatcher meets the same jobs.
            work, gap = self._rng.expovariate(1), self._rng.expovariate(JOBS_PER_MINUTE)
            self._sim.process(self._job(self._dispatch(self), work))
            yield self._sim.timeout(gap)
            self._count_minutes()

    def _job(self, machine, work):
        with self._machines[machine].request() as turn:
            yield turn
            yield self._sim.timeout(work / MACHINE_SPEEDS[machine])
            self._count_minutes()

    def _count_minutes(self):
        self.minutes_spent += sum(self.loads) * (self._sim.now - self._counted_until)
        self._counted_until = self._sim.now


def in_turn():
    machines = itertools.cycle(range(len(MACHINE_SPEEDS)))
    return lambda workshop: next(machines)


class DispatchServing(ExternalEnv):
    """One episode for each shift. Its return is minus the minutes that a job spent, on average."""

    def __init__(self, config):
        super().__init__(spaces.Discrete(2), spaces.Box(0, JOBS_PER_SHIFT, (2,), np.float32))
        self.seeds = itertools.count(config.get("first_seed", 0))
        self.shifts_on_the_rule = config.get("shifts_on_the_rule", 0)

    def run(self):
        for shift, seed in enumerate(self.seeds):
            self.rule = in_turn() if shift < self.shifts_on_the_rule else None
            self.episode, self.charged = self.start_episode(), None
            workshop = Workshop(seed, self.dispatch).run()
            self.charge(workshop)
            self.end_episode(self.episode, workshop.loads, truncated=True)

    def dispatch(self, workshop):
        self.charge(workshop)
        if self.rule is None:
            return self.get_action(self.episode, workshop.loads)
        machine = self.rule(workshop)
        self.log_action(self.episode, workshop.loads, machine)
        return machine

    def charge(self, workshop):
        """Puts the minutes since the last decision, if there was one, on that decision."""
        if self.charged is not None:
            self.log_returns(self.episode, (self.charged - workshop.minutes_spent) / JOBS_PER_SHIFT)
        self.charged = workshop.minutes_spent


def compare(seed=0):
    """Minutes for each job under the rule and under the learned policy, on the same new shifts."""
    iterations = 12
    config = recipe("ppo", seed=seed).training(gamma=0.9)
    config.environment(DispatchServing, env_config={"shifts_on_the_rule": 20})
    config.evaluation(
        evaluation_interval=iterations,
        evaluation_duration=len(TEST_SHIFTS),
        evaluation_config={
            "explore": False,
            "env_config": {"first_seed": TEST_SHIFTS[0], "shifts_on_the_rule": 0},
        },
    )
    with private_ray():
        algo = config.debugging(log_level="ERROR").build_algo()
        for _ in range(iterations):
            result = algo.train()
            print(f"training: {-result['env_runners']['episode_return_mean']:.2f} minutes a job")
        algo.stop()
    rule = statistics.mean(Workshop(s, in_turn()).run().minutes_spent for s in TEST_SHIFTS)
    return rule / JOBS_PER_SHIFT, -result["evaluation"]["env_runners"]["episode_return_mean"]


if __name__ == "__main__":
    rule, policy = compare()
    print(f"minutes a job: {rule:.2f} with the rule, {policy:.2f} with the learned policy")
