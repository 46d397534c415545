"""Model-written loops that no rule has been fitted to: 15 correct, and 25 with one mistake each.

`CORRECT` maps a name to a factory. `WRONG` maps a name to (factory, description, is_visible).
`is_visible` is model-labelled, before any check was run: whether the mistake could in principle
be seen from the calls alone, including by replays with the same seed and other actions.
"""

import itertools
import math
from collections import deque

import gymnasium as gym
import numpy as np
import simpy
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from mpe2 import simple_speaker_listener_v4

from external_env import ExternalEnv, ExternalMultiAgentEnv


class Kiln(ExternalEnv):
    """A kiln with thermal inertia, whose thermocouple lags and is read every third step."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Box(0, 1, (1,)), Box(0, 400, (2,)))

    def observe(self, reading, target):
        if self.mistake == "kelvin":
            reading += 273.15
        return [reading, target]

    def run(self):
        while True:
            episode = self.start_episode()
            element = core = probe = reading = self.rng.uniform(20, 60)
            target = self.rng.uniform(120, 220)
            for t in range(60):
                power = float(self.get_action(episode, self.observe(reading, target))[0])
                element += 0.3 * (20 + 340 * min(max(power, 0), 1) - element)
                core += 0.12 * (element - core)
                probe += 0.5 * (core - probe)
                if t % 3 == 2:
                    reading = round(probe + self.rng.uniform(-1, 1))
                cost = abs(core - target) / 100
                self.log_returns(episode, cost if self.mistake == "sign" else -cost)
            self.end_episode(episode, self.observe(reading, target), truncated=True)


class Tank(ExternalEnv):
    """A tank fed through a pipe with four steps of dead time, by a rate-limited valve."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Box(-1, 1, (1,)), Box(0, 2, (2,)))

    def run(self):
        while True:
            episode = self.start_episode()
            level, valve, pipe = self.rng.uniform(0.5, 1.3), 0.4, deque([0.4] * 4)
            for _ in range(70):
                asked_at = [level, valve]
                command = float(self.get_action(episode, asked_at)[0])
                opening = (min(max(command, -1), 1) + 1) / 2
                if self.mistake == "int":
                    opening = int(opening)
                valve += min(max(opening - valve, -0.2), 0.2)
                pipe.append(valve)
                flow = 0.15 * pipe.popleft() - self.rng.uniform(0.05, 0.07) * math.sqrt(level)
                level = min(max(level + flow, 0), 2)
                overflowed = level >= 2
                self.log_returns(episode, -20.0 if overflowed else 1 - abs(level - 1))
                if overflowed:
                    break
            last = asked_at if self.mistake == "old_last" else [level, valve]
            self.end_episode(episode, last, truncated=not overflowed)


class Warehouse(ExternalEnv):
    """A store with Poisson demand, lost sales and a lead time of three days."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Discrete(7), Dict(stock=Box(0, 40, (1,)), due=Box(0, 6, (3,))))

    def run(self):
        while True:
            episode = self.start_episode()
            stock, due, total = int(self.rng.integers(5, 15)), deque([0, 0, 0]), 0.0
            for _ in range(40):
                order = int(self.get_action(episode, {"stock": [stock], "due": list(due)}))
                stock = min(stock + due.popleft(), 40)
                due.append(order)
                sold = min(stock, int(self.rng.poisson(3)))
                stock -= sold
                profit = 2.0 * sold - 0.8 * order - 0.05 * stock
                total += profit
                self.log_returns(episode, total if self.mistake == "total" else profit)
            if self.mistake == "summary":
                self.log_returns(episode, total)
            self.end_episode(episode, {"stock": [stock], "due": list(due)}, truncated=True)


class ConnectThree(ExternalMultiAgentEnv):
    """Three in a row on an upright 4 x 4 board. Playing a full column passes the turn."""

    LINES = tuple(
        [(r + k * dr) * 4 + c + k * dc for k in range(3)]
        for r, c in itertools.product(range(4), repeat=2)
        for dr, dc in ((0, 1), (1, 0), (1, 1), (1, -1))
        if r + 2 * dr < 4 and 0 <= c + 2 * dc < 4
    )

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Discrete(4), Box(-1, 1, (16,)), agents=["red", "blue"])

    def run(self):
        signs = {"red": 1, "blue": -1}
        while True:
            episode = self.start_episode()
            board = [0] * 16
            mover, other = ("red", "blue") if self.rng.random() < 0.5 else ("blue", "red")
            for _ in range(30):
                sign = signs[mover]
                column = int(self.get_action(episode, {mover: [sign * x for x in board]})[mover])
                free = [cell for cell in range(column, 16, 4) if not board[cell]]
                if free:
                    board[free[0]] = sign
                won = any(all(board[cell] == sign for cell in line) for line in self.LINES)
                if won:
                    rewards = {mover: 1.0, other: -1.0}
                    if self.mistake == "no_loss":
                        del rewards[other]
                    self.log_returns(episode, rewards)
                over = won or all(board)
                if over:
                    break
                mover, other = other, mover
            last = {agent: [s * x for x in board] for agent, s in signs.items()}
            self.end_episode(episode, last, truncated=not over)


class Acrobot(ExternalEnv):
    """Gymnasium's Acrobot, started with some swing and cut off after 80 steps."""

    def __init__(self, seed=0, mistake=None):
        self.sim, self.mistake = gym.make("Acrobot-v1", max_episode_steps=80), mistake
        self.sim.reset(seed=seed)
        super().__init__(self.sim.action_space, self.sim.observation_space)

    def run(self):
        while True:
            episode = self.start_episode()
            observation, _ = self.sim.reset(options={"low": -1.5, "high": 1.5})
            terminated = truncated = False
            while not (terminated or truncated):
                action = self.get_action(episode, observation)
                following, reward, terminated, truncated, _ = self.sim.step(int(action))
                self.log_returns(episode, reward)
                if self.mistake != "frozen":
                    observation = following
            cut_off = not terminated and self.mistake != "timeout"
            self.end_episode(episode, following, truncated=cut_off)


class Pendulum(ExternalEnv):
    """Gymnasium's Pendulum, with each torque held for two frames."""

    def __init__(self, seed=0, mistake=None):
        self.sim, self.mistake = gym.make("Pendulum-v1").unwrapped, mistake
        self.seed_value = seed
        self.sim.reset(seed=seed)
        super().__init__(self.sim.action_space, self.sim.observation_space)

    def run(self):
        while True:
            episode = self.start_episode()
            seed = self.seed_value if self.mistake == "reseed" else None
            observation, _ = self.sim.reset(seed=seed)
            owed = None
            for _ in range(50):
                torque = self.get_action(episode, observation)
                if owed is not None:
                    self.log_returns(episode, owed)
                total = 0.0
                for _ in range(2):
                    observation, reward, *_ = self.sim.step(torque)
                    total += reward
                if self.mistake == "late":
                    owed = total
                else:
                    self.log_returns(episode, total)
            self.end_episode(episode, observation, truncated=True)


class Lake(ExternalEnv):
    """Gymnasium's slippery FrozenLake, with a penalty for falling into a hole."""

    def __init__(self, seed=0, mistake=None):
        self.sim, self.mistake = gym.make("FrozenLake-v1", max_episode_steps=40), mistake
        self.sim.reset(seed=seed)
        super().__init__(self.sim.action_space, self.sim.observation_space)

    def run(self):
        while True:
            episode = self.start_episode()
            cell, _ = self.sim.reset()
            while True:
                action = int(self.get_action(episode, cell))
                cell, reward, terminated, truncated, _ = self.sim.step(action)
                if self.mistake == "break" and (terminated or truncated):
                    break
                self.log_returns(episode, -0.2 if terminated and not reward else reward)
                if terminated or truncated:
                    break
            cut_off = terminated if self.mistake == "flags" else not terminated
            self.end_episode(episode, cell, truncated=cut_off)


class Cliff(ExternalEnv):
    """Gymnasium's CliffWalking, where a known random rule takes a third of the steps."""

    ODDS = (0.5, 0.3, 0.1, 0.1)

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        self.sim = gym.make("CliffWalking-v1", max_episode_steps=50)
        self.sim.reset(seed=seed)
        super().__init__(self.sim.action_space, self.sim.observation_space)

    def run(self):
        while True:
            episode = self.start_episode()
            cell, _ = self.sim.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                by_rule = self.rng.random() < 1 / 3
                if by_rule:
                    action = int(self.rng.choice(4, p=self.ODDS))
                else:
                    action = int(self.get_action(episode, cell))
                following, reward, terminated, truncated, _ = self.sim.step(action)
                if by_rule and self.mistake != "unlogged":
                    seen = following if self.mistake == "after" else cell
                    self.log_action(episode, seen, action, action_logp=math.log(self.ODDS[action]))
                self.log_returns(episode, reward)
                cell = following
            self.end_episode(episode, cell, truncated=not terminated)


class Router(ExternalEnv):
    """A SimPy balancer for three unequal servers. A job's delay is logged when it finishes."""

    JOBS = 40

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Discrete(3), Box(0, self.JOBS, (4,)), reward_window=self.JOBS)

    def job(self, episode, clock, server, work, number):
        arrived = clock.now
        with server.request() as turn:
            yield turn
            yield clock.timeout(work)
        step = None if self.mistake == "no_step" else number
        self.log_returns(episode, arrived - clock.now, step=step)

    def arrivals(self, episode, clock, servers):
        for number in range(self.JOBS):
            yield clock.timeout(self.rng.exponential(0.5))
            loads = [server.count + len(server.queue) for server in servers]
            choice = int(self.get_action(episode, [*loads, self.JOBS - number]))
            work = self.rng.uniform(0.5, 1.5) / (0.5, 1.0, 1.5)[choice]
            clock.process(self.job(episode, clock, servers[choice], work, number))

    def run(self):
        while True:
            episode, clock = self.start_episode(), simpy.Environment()
            servers = [simpy.Resource(clock) for _ in range(3)]
            clock.process(self.arrivals(episode, clock, servers))
            clock.run()
            self.end_episode(episode, [0, 0, 0, 0])


class SpeakerListener(ExternalMultiAgentEnv):
    """MPE2's speaker and listener, who have different spaces and act at the same time."""

    def __init__(self, seed=0, mistake=None):
        self.sim, self.mistake = simple_speaker_listener_v4.parallel_env(max_cycles=20), mistake
        self.sim.reset(seed=seed)
        names = self.sim.possible_agents
        super().__init__(
            {name: self.sim.action_space(name) for name in names},
            {name: self.sim.observation_space(name) for name in names},
        )

    def run(self):
        while True:
            episode = self.start_episode()
            observations, _ = self.sim.reset()
            while self.sim.agents:
                actions = dict(self.get_action(episode, observations))
                if self.mistake == "mute":
                    actions["speaker_0"] = 0
                observations, rewards, *_ = self.sim.step(actions)
                self.log_returns(episode, dict(rewards))
            self.end_episode(episode, observations, truncated=True)


class Batteries(ExternalEnv):
    """Four home batteries that trade at local prices, served in one batch for a day each."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Box(-1, 1, (1,)), Box(0, 1, (3,)))

    def open_site(self, hour=0):
        return self.start_episode(), [self.rng.uniform(0.2, 0.8), self.rng.random(), hour]

    def run(self):
        sites = dict(self.open_site(hour) for hour in (0, 5, 11, 17))
        while True:
            actions = self.get_actions({e: [c, p, h / 24] for e, (c, p, h) in sites.items()})
            episodes = list(sites)
            powers = [float(actions[episode][0]) for episode in episodes]
            if self.mistake == "order":
                powers.reverse()
            for episode, power in zip(episodes, powers, strict=True):
                charge, price, hour = sites[episode]
                charged = min(max(charge + 0.25 * min(max(power, -1), 1), 0), 1)
                payee = episodes[-1] if self.mistake == "payee" else episode
                self.log_returns(payee, price * (charge - charged))
                sites[episode] = [charged, 0.7 * price + 0.3 * self.rng.random(), hour + 1]
            for episode in episodes:
                if sites[episode][2] == 24:
                    self.end_episode(episode, [*sites.pop(episode)[:2], 1.0])
                    sites.update([self.open_site()])


class Tutor(ExternalEnv):
    """A tutoring service with five pupils online, who ask in any order and leave when bored."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(MultiDiscrete([2, 3]), Box(0, 1, (3,)))

    def join(self):
        return self.start_episode(), np.array([*self.rng.uniform(0, 0.5, 2), 1.0])

    def run(self):
        pupils = [self.join() for _ in range(5)]
        while True:
            seat = int(self.rng.integers(5))
            episode, state = pupils[seat]
            topic, level = self.get_action(episode, state)
            fit = max(0.0, 1 - 2 * abs(level / 2 - state[topic]))
            gain = 0.2 * fit * (1 - state[topic]) * self.rng.uniform(0.5, 1)
            state[topic] += gain
            state[2] = max(0.0, state[2] - 0.04 - 0.08 * (1 - fit))
            self.log_returns(episode, 10 * gain)
            if state[2] == 0:
                if self.mistake != "leak":
                    self.end_episode(episode, state)
                pupils[seat] = self.join()


class Airfield(ExternalMultiAgentEnv):
    """Drones appear at random, brake towards a pad, and leave when they land or overshoot."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Discrete(3), Box(0, 2, (2,)))

    def run(self):
        while True:
            episode, drones, gone = self.start_episode(), {}, {}
            for t in range(40):
                if not drones or (len(drones) < 4 and self.rng.random() < 0.3):
                    drones[f"drone_{t}"] = [self.rng.uniform(1, 2), self.rng.uniform(0.4, 1)]
                actions = self.get_action(episode, {**gone, **drones})
                rewards, gone = {}, {}
                for name, (distance, speed) in list(drones.items()):
                    speed = min(max(speed + 0.15 * (int(actions[name]) - 1), 0.2), 1.5)
                    drones[name] = [max(distance - 0.25 * speed, 0.0), speed]
                    rewards[name] = -0.05
                    if drones[name][0] == 0:
                        rewards[name] = 1.0 if speed < 0.6 else -speed
                        gone[name] = drones.pop(name)
                if self.mistake == "vanish":
                    gone = {}
                if self.mistake == "swap":
                    rewards = dict(zip(sorted(rewards), rewards.values(), strict=True))
                self.log_returns(episode, rewards, None, dict.fromkeys(gone, True))
            self.end_episode(episode, {**gone, **drones}, truncated=True)


class Cruise(ExternalEnv):
    """A car with engine lag follows another. A safety rule brakes when the gap is short."""

    def __init__(self, seed=0, mistake=None):
        self.rng, self.mistake = np.random.default_rng(seed), mistake
        super().__init__(Box(-1, 1, (1,)), Box(-np.inf, np.inf, (4,)))

    def run(self):
        while True:
            episode = self.start_episode()
            gap, speed, lead = self.rng.uniform(15, 35), *self.rng.uniform(12, 18, 2)
            thrust = queued = 0.0
            for _ in range(60):
                observation = [gap / 30, speed / 20, lead / 20, thrust / 3]
                if gap < 0.8 * speed:
                    pedal = -1.0
                    self.log_action(episode, observation, [pedal], action_logp=0.0)
                else:
                    pedal = min(max(float(self.get_action(episode, observation)[0]), -1), 1)
                if self.mistake == "queued":
                    pedal, queued = queued, pedal
                thrust += 0.5 * (3 * pedal - thrust)
                speed = min(max(speed + 0.5 * thrust, 0), 30)
                lead = min(max(lead + self.rng.normal(0, 0.4), 8), 22)
                gap += 0.5 * (lead - speed)
                self.log_returns(episode, -10.0 if gap <= 0 else math.exp(-abs(gap - 22) / 10))
                if gap <= 0:
                    break
            last = [gap / 30, speed / 20, lead / 20, thrust / 3]
            self.end_episode(episode, last, truncated=bool(gap > 0))


class CartPole(ExternalEnv):
    """Gymnasium's CartPole, with every fifth episode held out from training."""

    def __init__(self, seed=0, mistake=None):
        self.sim, self.mistake = gym.make("CartPole-v1", max_episode_steps=120), mistake
        self.sim.reset(seed=seed)
        super().__init__(self.sim.action_space, self.sim.observation_space)

    def run(self):
        for number in itertools.count():
            episode = self.start_episode(f"run-{number}", training_enabled=number % 5 != 4)
            first, _ = self.sim.reset()
            if number == 0 or self.mistake != "carry":
                observation = first
            terminated = truncated = False
            while not (terminated or truncated):
                action = int(self.get_action(episode, observation))
                observation, reward, terminated, truncated, _ = self.sim.step(action)
                self.log_returns(episode, reward)
            if self.mistake == "autoreset":
                observation, _ = self.sim.reset()
            self.end_episode(episode, observation, truncated=not terminated)


def make(loop, mistake=None):
    """Return a factory for `loop`, with the named mistake switched on."""

    def factory(seed=0):
        return loop(seed=seed, mistake=mistake)

    return factory


CORRECT = {
    "kiln": make(Kiln),
    "tank": make(Tank),
    "warehouse": make(Warehouse),
    "connect_three": make(ConnectThree),
    "acrobot": make(Acrobot),
    "pendulum": make(Pendulum),
    "lake": make(Lake),
    "cliff": make(Cliff),
    "router": make(Router),
    "speaker_listener": make(SpeakerListener),
    "batteries": make(Batteries),
    "tutor": make(Tutor),
    "airfield": make(Airfield),
    "cruise": make(Cruise),
    "cartpole": make(CartPole),
}

_MISTAKES = (
    (Kiln, "kelvin", "The reading is in kelvin, and the space in Celsius.", True),
    (Kiln, "sign", "The cost is logged as the reward, without the minus sign.", False),
    (Tank, "int", "The valve opening is cast to int, so it is nearly always 0.", True),
    (Tank, "old_last", "end_episode gets the observation from before the last action.", True),
    (Warehouse, "total", "The running total is logged in place of the day's profit.", True),
    (Warehouse, "summary", "The episode's total is logged again at its end.", True),
    (ConnectThree, "no_loss", "The loser is never given its -1.", False),
    (Acrobot, "frozen", "The observation variable is not updated inside the episode.", True),
    (Acrobot, "timeout", "The time limit is reported as a termination.", True),
    (Pendulum, "reseed", "Every reset gets the same seed, so all episodes start alike.", True),
    (Pendulum, "late", "Each reward is logged after the next get_action.", True),
    (Lake, "break", "The loop breaks before the last reward is logged.", True),
    (Lake, "flags", "The terminated flag is passed as truncated.", True),
    (Cliff, "after", "log_action gets the observation from after its action.", True),
    (Router, "no_step", "Late rewards lack step=, and go to the latest action.", False),
    (SpeakerListener, "mute", "A leftover constant overwrites the speaker's action.", True),
    (Batteries, "order", "The batch's actions are applied in reverse order.", True),
    (Batteries, "payee", "All rewards of a batch go to its last episode.", True),
    (Tutor, "leak", "end_episode is never called when a pupil leaves.", True),
    (Airfield, "vanish", "Drones that leave are never marked as done.", True),
    (Airfield, "swap", "Rewards are zipped with ids sorted as text, so some are swapped.", True),
    (Cruise, "queued", "The previous step's pedal is applied, like extra dead time.", False),
    (CartPole, "carry", "An episode starts with the last observation of the one before.", True),
    (CartPole, "autoreset", "end_episode gets an observation from after a reset.", True),
    (Cliff, "unlogged", "The rule's steps are taken and rewarded without log_action.", True),
)

WRONG = {
    f"{loop.__name__.lower()}_{mistake}": (make(loop, mistake), description, is_visible)
    for loop, mistake, description, is_visible in _MISTAKES
}
