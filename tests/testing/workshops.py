"""More model-written loops, and copies with one mistake each."""

import math
from collections import deque

import gymnasium as gym
import numpy as np
import simpy
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from external_env import ExternalEnv, ExternalMultiAgentEnv


def box(low, high, size):
    return Box(low, high, (size,), np.float32)


class Shower(ExternalEnv):
    """A mixing valve with a rate limit, four steps of dead time and a pipe that warms slowly."""

    def __init__(self, seed=0, bug=None):
        super().__init__(box(-1, 1, 1), box(0, 70, 3))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            target, water, valve = self.rng.uniform(35, 41), self.rng.uniform(15, 25), 0.5
            pipe = deque([water] * 4)
            for _ in range(60):
                action = self.get_action(episode, [water, target, valve])
                turn = int(action[0]) if self.bug == "int_cast" else float(action[0])
                valve = min(1.0, max(0.0, valve + 0.1 * turn))
                pipe.append(12 + 48 * valve)
                water += 0.4 * (pipe.popleft() - water)
                cost = abs(water - target) / 10
                self.log_returns(episode, cost if self.bug == "sign" else -cost)
            self.end_episode(episode, [water, target, valve], truncated=True)


class Warehouse(ExternalEnv):
    """Orders arrive after three days, and demand that finds no stock is lost."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(5), box(0, 60, 4))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            stock, pipeline, total = int(self.rng.integers(5, 20)), deque([0, 0, 0]), 0.0
            for _ in range(40):
                order = 3 * int(self.get_action(episode, [stock, *pipeline]))
                stock = min(60, stock + pipeline.popleft())
                pipeline.append(order)
                sold = min(stock, int(self.rng.poisson(5)))
                stock -= sold
                profit = 0.3 * sold - 0.1 * order - 0.01 * stock
                total += profit
                self.log_returns(episode, total if self.bug == "running_total" else profit)
            self.end_episode(episode, [stock, *pipeline], truncated=self.bug != "terminated")


class Kiln(ExternalEnv):
    """Two burners heat a heavy kiln, whose thermometer reports on every fourth step."""

    def __init__(self, seed=0, bug=None):
        super().__init__(MultiBinary(2), box(0, 400, 3))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def read(self, heat):
        reading = heat + self.rng.normal(0, 0.3)
        return reading + 273.15 if self.bug == "kelvin" else reading

    def run(self):
        while True:
            episode = self.start_episode()
            heat, target = self.rng.uniform(100, 180), self.rng.uniform(150, 220)
            reading, flame = self.read(heat), 0.0
            for step in range(1, 81):
                burners = self.get_action(episode, [reading, target, (step - 1) % 4])
                large = burners[0] if self.bug == "same_index" else burners[1]
                flame += 0.3 * (4.0 * burners[0] + 8.0 * large - flame)
                heat += flame - 0.04 * (heat - 20)
                if step % 4 == 0:
                    reading = self.read(heat)
                self.log_returns(episode, -abs(heat - target) / 50)
            self.end_episode(episode, [reading, target, 0], truncated=True)


class Nim(ExternalMultiAgentEnv):
    """Two players take one to three stones in turn, and whoever takes the last one wins."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(3), Discrete(22), agents=["first", "second"])
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            stones, mover, other = int(self.rng.integers(10, 22)), "first", "second"
            while True:
                take = 1 + int(self.get_action(episode, {mover: stones})[mover])
                stones = max(0, stones - take)
                if stones == 0:
                    break
                mover, other = other, mover
            rewards = {mover: 1.0, other: -1.0}
            if self.bug == "fixed_winner":
                rewards = {"first": 1.0, "second": -1.0}
            self.log_returns(episode, rewards, None, {"__all__": True})
            self.end_episode(episode, {mover: 0, other: 0})


class Chargers(ExternalMultiAgentEnv):
    """Cars arrive, draw power at a price that rises with the load, and leave at a deadline."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(3), box(0, 12, 2))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            cars, gone = {}, {}
            for step in range(30):
                if not cars or (len(cars) < 3 and self.rng.random() < 0.4):
                    cars[f"car{step}"] = [self.rng.uniform(3, 10), int(self.rng.integers(4, 10))]
                actions = self.get_action(episode, {**gone, **cars})
                load = sum(int(actions[name]) for name in cars)
                rewards = {}
                for name, car in cars.items():
                    power = int(actions[next(iter(cars)) if self.bug == "one_action" else name])
                    car[0], car[1] = max(0.0, car[0] - power), car[1] - 1
                    rewards[name] = -0.05 * power * load - (car[0] if car[1] == 0 else 0.0)
                gone = {name: cars.pop(name) for name in list(cars) if cars[name][1] == 0}
                done = {} if self.bug == "no_done" else dict.fromkeys(gone, True)
                self.log_returns(episode, rewards, None, done)
                if self.bug == "no_done":
                    gone = {}
            self.end_episode(episode, {**gone, **cars}, truncated=True)


class Autoscaler(ExternalEnv):
    """Three services are scaled in one batch, and a change takes effect a step later."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(3), box(0, 10, 3))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            services = {
                self.start_episode(): [self.rng.uniform(2, 8), int(self.rng.integers(2, 8)), 1]
                for _ in range(3)
            }
            ids = list(services)
            for _ in range(30):
                actions = self.get_actions(services)
                for index, (episode, (load, replicas, pending)) in enumerate(services.items()):
                    source = ids[index - 1] if self.bug == "crossed_actions" else episode
                    replicas = min(10, max(1, replicas + pending - 1))
                    load = min(10.0, max(0.0, load + self.rng.normal(0, 0.4)))
                    services[episode] = [load, replicas, int(actions[source])]
                    reward = -0.1 * replicas - max(0.0, load - replicas)
                    credited = ids[index - 1] if self.bug == "crossed_rewards" else episode
                    self.log_returns(credited, reward)
            for episode, service in services.items():
                self.end_episode(episode, service, truncated=True)


class Tank(ExternalEnv):
    """A pump holds a level; on a third of the steps a noisy operator acts and is logged."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(3), box(0, 10, 1))
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            level = self.rng.uniform(2, 8)
            for _ in range(50):
                manual = self.rng.random() < 1 / 3
                if manual:
                    odds = [0.1, 0.1, 0.8] if level < 5 else [0.8, 0.1, 0.1]
                    pump = int(self.rng.choice(3, p=odds))
                    logp = math.log(odds[pump])
                    if self.bug == "logp_of_best":
                        logp = math.log(max(odds))
                    if self.bug != "log_after":
                        self.log_action(episode, [level], pump, action_logp=logp)
                else:
                    pump = int(self.get_action(episode, [level]))
                level = min(10.0, max(0.0, level + 0.5 * pump - 0.22 * math.sqrt(level)))
                if manual and self.bug == "log_after":
                    self.log_action(episode, [level], pump, action_logp=logp)
                self.log_returns(episode, -abs(level - 5))
            self.end_episode(episode, [level], truncated=True)


class GymLoop(ExternalEnv):
    """The plain loop around a gymnasium simulator."""

    name, limit = "", 0

    def __init__(self, seed=0, bug=None):
        self.simulator = gym.make(self.name, max_episode_steps=self.limit)
        self.simulator.reset(seed=seed)
        self.seed_value, self.bug = seed, bug
        super().__init__(self.simulator.action_space, self.simulator.observation_space)

    def run(self):
        while True:
            episode = self.start_episode()
            seed = self.seed_value if self.bug == "reseed" else None
            observation, _ = self.simulator.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                action = self.get_action(episode, observation)
                if self.bug == "double_step":
                    self.simulator.step(action)
                before = observation
                observation, reward, terminated, truncated, _ = self.simulator.step(action)
                if self.bug == "no_last_reward" and terminated:
                    break
                self.log_returns(episode, reward)
            last = before if self.bug == "stale_last" else observation
            cut = terminated if self.bug == "flag_inverted" else not terminated
            self.end_episode(episode, last, truncated=cut)


class Pendulum(GymLoop):
    """Gymnasium's pendulum, cut off after 80 steps."""

    name, limit = "Pendulum-v1", 80


class MountainCar(GymLoop):
    """Gymnasium's underpowered car, cut off after 120 steps."""

    name, limit = "MountainCar-v0", 120


class Taxi(GymLoop):
    """Gymnasium's taxi, cut off after 60 steps."""

    name, limit = "Taxi-v3", 60


class Blackjack(GymLoop):
    """Gymnasium's blackjack, with a tuple observation and a reward at the end."""

    name, limit = "Blackjack-v1", 30


class Dispatcher(ExternalEnv):
    """A SimPy shop sends each job to a fast or a slow machine, and pays for jobs in the shop."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(2), box(0, 50, 2))
        self.rng, self.bug = np.random.default_rng(seed), bug

    @staticmethod
    def job(clock, machine, duration):
        with machine.request() as turn:
            yield turn
            yield clock.timeout(duration)

    def run(self):
        while True:
            episode = self.start_episode()
            clock = simpy.Environment()
            machines = [simpy.Resource(clock), simpy.Resource(clock)]
            queues, previous = [0, 0], 0
            for _ in range(40):
                choice = int(self.get_action(episode, queues))
                if self.bug == "previous_action":
                    choice, previous = previous, choice
                duration = self.rng.exponential() * (1.2, 2.5)[choice]
                clock.process(self.job(clock, machines[choice], duration))
                clock.run(until=clock.now + 0.01 + self.rng.exponential())
                now = [machine.count + len(machine.queue) for machine in machines]
                if self.bug != "never_updated":
                    queues = now
                self.log_returns(episode, -0.1 * sum(now))
            self.end_episode(episode, queues, truncated=True)


class SpeakerListener(ExternalMultiAgentEnv):
    """MPE2's speaker, who knows the goal, and listener, who can move."""

    def __init__(self, seed=0, bug=None):
        from mpe2 import simple_speaker_listener_v4

        self.simulator = simple_speaker_listener_v4.parallel_env(max_cycles=20)
        self.rng, self.bug = np.random.default_rng(seed), bug
        agents = self.simulator.possible_agents
        super().__init__(
            {agent: self.simulator.action_space(agent) for agent in agents},
            {agent: self.simulator.observation_space(agent) for agent in agents},
        )

    def run(self):
        while True:
            episode = self.start_episode()
            observations, _ = self.simulator.reset(seed=int(self.rng.integers(2**31)))
            while self.simulator.agents:
                actions = self.get_action(episode, observations)
                observations, rewards, done, cut, _ = self.simulator.step(actions)
                if self.bug == "one_rewarded":
                    rewards = {"listener_0": rewards["listener_0"]}
                self.log_returns(episode, dict(rewards), None, done, truncated_dict=cut)
            self.end_episode(episode, observations, truncated=True)


class Coupons(ExternalEnv):
    """Each visitor gets one of three coupons, and a purchase is known up to three visits later."""

    def __init__(self, seed=0, bug=None):
        super().__init__(Discrete(3), Discrete(3), reward_window=4)
        self.rng, self.bug = np.random.default_rng(seed), bug

    def run(self):
        while True:
            episode = self.start_episode()
            due = {}
            for step in range(25):
                segment = int(self.rng.integers(3))
                coupon = int(self.get_action(episode, segment))
                bought = self.rng.random() < (0.8 if coupon == segment else 0.1)
                known = min(24, step + int(self.rng.integers(1, 4)))
                if bought:
                    due.setdefault(known, []).append(step)
                for visit in due.pop(step, []):
                    self.log_returns(episode, 1.0, step=None if self.bug == "no_step" else visit)
            self.end_episode(episode, int(self.rng.integers(3)), truncated=True)


class Battery(ExternalEnv):
    """A lossy battery trades through one day of prices, and is worth nothing afterwards."""

    def __init__(self, seed=0, bug=None):
        space = Dict(charge=box(0, 1, 1), price=box(0, 3, 1), hour=Discrete(25))
        super().__init__(box(-1, 1, 1), space)
        self.rng, self.bug = np.random.default_rng(seed), bug

    def observe(self, charge, hour):
        price = 1.2 + 0.7 * math.sin(hour * math.pi / 12) + self.rng.uniform(-0.3, 0.3)
        return {"charge": [charge], "price": [price], "hour": hour}

    def run(self):
        while True:
            episode = self.start_episode()
            charge, earned = self.rng.uniform(0.2, 0.8), 0.0
            for hour in range(24):
                observation = self.observe(charge, hour)
                power = 0.25 * float(self.get_action(episode, observation)[0])
                if self.bug == "reward_first":
                    self.log_returns(episode, earned)
                flow = min(1.0, max(0.0, charge + power)) - charge
                charge = min(1.0, max(0.0, charge + flow))
                earned = -observation["price"][0] * flow * (1.05 if flow > 0 else 0.95)
                if self.bug != "reward_first":
                    self.log_returns(episode, earned)
            self.end_episode(episode, self.observe(charge, 24))


def variant(loop, bug=None):
    def factory(seed=0):
        return loop(seed=seed, bug=bug)

    return factory


LOOPS = [
    Shower, Warehouse, Kiln, Nim, Chargers, Autoscaler, Tank, Pendulum, MountainCar, Taxi,
    Blackjack, Dispatcher, SpeakerListener, Coupons, Battery,
]  # fmt: skip

MISTAKES = [
    (Shower, "int_cast", "A continuous action in [-1, 1] is cast to int.", True),
    (Shower, "sign", "A cost is logged as the reward.", False),
    (Warehouse, "running_total", "The running total is logged as each step's reward.", True),
    (Warehouse, "terminated", "A time limit that is not observed ends as terminated.", True),
    (Kiln, "kelvin", "The reading is in kelvin, and the space in Celsius.", True),
    (Kiln, "same_index", "Both burners read the action's first element.", True),
    (Nim, "fixed_winner", "The first player is paid whoever wins.", True),
    (Chargers, "one_action", "Every car gets the first car's action.", True),
    (Chargers, "no_done", "Cars that leave are never marked as done.", True),
    (Autoscaler, "crossed_actions", "Each service gets its neighbour's action.", True),
    (Autoscaler, "crossed_rewards", "Each reward goes to the neighbour's episode.", True),
    (Tank, "logp_of_best", "The logged probability is that of the likeliest action.", True),
    (Tank, "log_after", "A logged action comes with the observation after it.", True),
    (Pendulum, "stale_last", "The episode ends with the observation before the last.", True),
    (Pendulum, "double_step", "The simulator steps twice, and one reward is dropped.", False),
    (MountainCar, "reseed", "Every episode is reset with the same seed.", True),
    (Taxi, "flag_inverted", "The terminated flag is passed as truncated.", True),
    (Blackjack, "no_last_reward", "The loop breaks before it logs the last reward.", True),
    (Blackjack, "flag_inverted", "The terminated flag is passed as truncated.", False),
    (Dispatcher, "previous_action", "Each job is routed by the previous job's action.", False),
    (Dispatcher, "never_updated", "The observation is never updated.", True),
    (SpeakerListener, "one_rewarded", "The speaker's reward is never logged.", True),
    (Coupons, "no_step", "A late reward is logged without its step.", False),
    (Battery, "reward_first", "Each reward is logged one action late.", True),
    (Taxi, "reseed", "Every episode is reset with the same seed.", True),
]

CORRECT = {loop.__name__: variant(loop) for loop in LOOPS}
WRONG = {
    f"{loop.__name__}.{bug}": (variant(loop, bug), description, is_visible)
    for loop, bug, description, is_visible in MISTAKES
}
