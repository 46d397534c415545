"""Model-written loops of services, games and plants, and copies with one mistake each."""

from collections import deque

import gymnasium as gym
import numpy as np
import simpy
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from external_env import ExternalEnv, ExternalMultiAgentEnv


def box(low, high, size):
    return Box(low, high, (size,), np.float32)


class Loop:
    """Plays one episode after another. `mistake` names the fault to switch on, if any."""

    def __init__(self, seed, mistake, action_space, observation_space, **options):
        super().__init__(action_space, observation_space, **options)
        self.rng = np.random.default_rng(seed)
        self.mistake = mistake

    def run(self):
        while True:
            self.play(self.start_episode())


class Shower(Loop, ExternalEnv):
    """A mixing valve whose water reaches the thermometer four steps later."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, box(0, 1, 1), box(0, 1, 6))

    def play(self, episode):
        target = self.rng.uniform(0.4, 0.7)
        pipe = deque([0.2] * 4)
        outlet = 0.2
        for _ in range(50):
            valve = self.get_action(episode, [target, outlet, *pipe])[0]
            if self.mistake == "int_valve":
                valve = int(valve * 0.99)
            pipe.append(0.1 + 0.8 * float(np.clip(valve, 0, 1)))
            outlet += 0.5 * (pipe.popleft() - outlet)
            error = abs(outlet - target)
            self.log_returns(episode, error if self.mistake == "cost_as_reward" else -error)
        self.end_episode(episode, [target, outlet, *pipe], truncated=True)


class Ship(Loop, ExternalEnv):
    """A heavy ship holds a heading with a rudder that is limited in rate and angle."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, box(-1, 1, 1), box(-np.pi, np.pi, 3))

    def play(self, episode):
        heading, rate, rudder = self.rng.uniform(-1, 1), 0.0, 0.0

        def observe():
            return [np.degrees(heading) if self.mistake == "degrees" else heading, rate, rudder]

        observation = observe()
        for _ in range(80):
            order = float(np.clip(self.get_action(episode, observation)[0], -1, 1))
            rudder += min(max(order - rudder, -0.3), 0.3)
            rate += 0.1 * (0.2 * rudder - rate) + self.rng.normal(0, 0.001)
            heading = (heading + rate + np.pi) % (2 * np.pi) - np.pi
            self.log_returns(episode, -abs(heading) - 0.01 * rudder**2)
            if self.mistake != "never_refreshed":
                observation = observe()
        self.end_episode(episode, observe(), truncated=self.mistake != "limit_as_terminal")


class Warehouse(Loop, ExternalEnv):
    """Orders are paid for on arrival, three days after they are placed."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(7), box(0, 40, 4))

    def play(self, episode):
        stock, on_order, profit = int(self.rng.integers(5, 15)), deque([0, 0, 0]), 0.0
        for _ in range(40):
            on_order.append(int(self.get_action(episode, [stock, *on_order])))
            arrived = on_order.popleft()
            stock = min(stock + arrived, 40)
            sold = min(stock, int(self.rng.poisson(3)))
            stock -= sold
            today = 2.0 * sold - arrived - 0.05 * stock
            profit += today
            self.log_returns(episode, profit if self.mistake == "running_total" else today)
        self.end_episode(episode, [stock, *on_order], truncated=True)


class Kiln(Loop, ExternalEnv):
    """Three burners heat a kiln whose pyrometer is read on every fifth step."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, MultiBinary(3), box(0, 2, 3))

    def play(self, episode):
        heat = reading = self.rng.uniform(0.2, 0.6)
        power = 0.0
        for step in range(60):
            burners = self.get_action(episode, [reading, step % 5 / 5, power])
            if self.mistake == "last_burner_unwired":
                burners = burners[:2]
            power = float(np.sum(burners)) / 3
            heat += 0.08 * (1.6 * power - heat)
            if step % 5 == 4:
                reading = max(heat + self.rng.normal(0, 0.01), 0.0)
            self.log_returns(episode, -abs(heat - 1.0))
        self.end_episode(episode, [reading, 0.0, power], truncated=True)


class Nim(Loop, ExternalEnv):
    """Take one to three stones against a random opponent. Who takes the last one wins."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(3), Discrete(22))

    def play(self, episode):
        stones = int(self.rng.integers(12, 22))
        while stones:
            stones = max(stones - 1 - int(self.get_action(episode, stones)), 0)
            if not stones:
                if self.mistake == "break_before_reward":
                    break
                self.log_returns(episode, 1.0)
                break
            stones = max(stones - int(self.rng.integers(1, 4)), 0)
            if not stones and self.mistake == "break_before_reward":
                break
            self.log_returns(episode, 0.0 if stones else -1.0)
        self.end_episode(episode, stones, truncated=self.mistake == "always_truncated")


class Pig(Loop, ExternalMultiAgentEnv):
    """The dice game Pig to 25 points. A player keeps the turn until holding or rolling a one."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(2), box(0, 40, 3), agents=["ann", "bob"])

    def play(self, episode):
        score, pot, won = {"ann": 0, "bob": 0}, 0, False
        player, other = ("ann", "bob") if self.rng.random() < 0.5 else ("bob", "ann")
        for _ in range(150):
            view = [score[player], score[other], pot]
            rolls = self.get_action(episode, {player: view})[player]
            die = int(self.rng.integers(1, 7))
            if rolls and die > 1:
                pot += die
                won = score[player] + pot >= 25
                if won:
                    break
            else:
                score[player] += 0 if rolls else pot
                player, other, pot = other, player, 0
        if won:
            winner, loser = (other, player) if self.mistake == "swapped" else (player, other)
            self.log_returns(episode, {winner: 1.0, loser: -1.0})
        last = {player: [score[player], score[other], pot], other: [score[other], score[player], 0]}
        self.end_episode(episode, last, truncated=not won)


class Chargers(Loop, ExternalMultiAgentEnv):
    """Cars arrive, draw from a shared feeder, and leave when they are full."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(3), box(0, 10, 2))

    def play(self, episode):
        need, left, count = {}, {}, 0
        for _ in range(40):
            if not need or (len(need) < 4 and self.rng.random() < 0.4):
                need[f"car{count}"] = self.rng.uniform(3, 8)
                count += 1
            views = {car: [energy, len(need)] for car, energy in need.items()}
            actions = self.get_action(episode, {**views, **left})
            draws = {car: int(actions[car]) for car in need}
            if self.mistake == "rotated_actions":
                values = list(draws.values())
                draws = dict(zip(need, values[1:] + values[:1], strict=True))
            share = min(1.0, 4 / max(sum(draws.values()), 1))
            rewards = {}
            for car, draw in draws.items():
                need[car] = max(need[car] - share * draw, 0.0)
                rewards[car] = -0.1 - 0.05 * draw**2 + (1.0 if need[car] == 0 else 0.0)
            done = {car: energy == 0 for car, energy in need.items()}
            need = {car: energy for car, energy in need.items() if not done[car]}
            if self.mistake == "never_marked_done":
                self.log_returns(episode, rewards)
                continue
            self.log_returns(episode, rewards, None, done)
            left = {car: [0.0, len(need)] for car in done if done[car]}
        views = {car: [energy, len(need)] for car, energy in need.items()}
        self.end_episode(episode, {**views, **left}, truncated=True)


class Batteries(Loop, ExternalEnv):
    """Four home batteries trade against their own prices, each in its own open episode."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, box(-1, 1, 1), box(0, 1, 2))

    def new_home(self):
        return self.rng.uniform(0.2, 0.8), self.rng.uniform(0.2, 0.8), self.rng.integers(20, 40)

    def run(self):
        homes = {self.start_episode(): self.new_home() for _ in range(4)}
        while True:
            actions = self.get_actions({key: home[:2] for key, home in homes.items()})
            earned = {}
            for key, (charge, price, hours) in homes.items():
                after = min(max(charge + 0.2 * float(np.clip(actions[key][0], -1, 1)), 0.0), 1.0)
                earned[key] = (charge - after) * price
                price = min(max(0.1 + 0.8 * price + self.rng.normal(0, 0.1), 0.0), 1.0)
                homes[key] = after, price, hours - 1
            for home in list(homes):
                self.log_returns(home, earned[key if self.mistake == "leaked_variable" else home])
                if homes[home][2] == 0:
                    self.end_episode(home, homes.pop(home)[:2], truncated=True)
                    homes[self.start_episode()] = self.new_home()


class Reservoir(Loop, ExternalEnv):
    """An operator with a noisy rule sets the sluice, and every choice is logged."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(3), box(0, 1, 2))

    def play(self, episode):
        level, inflow = self.rng.uniform(0.3, 0.7), 0.05
        for _ in range(50):
            chances = [0.1, 0.2, 0.7] if level > 0.5 else [0.7, 0.2, 0.1]
            gate = int(self.rng.choice(3, p=chances))
            logp = np.log(chances[gate])
            if self.mistake == "probability_as_logp":
                logp = chances[gate]
            if self.mistake == "logp_of_favourite":
                logp = np.log(max(chances))
            if self.mistake != "logged_after_step":
                self.log_action(episode, [level, inflow], gate, action_logp=logp)
            level = min(max(level + inflow - 0.05 * gate, 0.0), 1.0)
            inflow = self.rng.uniform(0.02, 0.08)
            if self.mistake == "logged_after_step":
                self.log_action(episode, [level, inflow], gate, action_logp=logp)
            self.log_returns(episode, -abs(level - 0.5))
        self.end_episode(episode, [level, inflow], truncated=True)


class Pendulum(Loop, ExternalEnv):
    """Gymnasium's pendulum, with each action held for two ticks."""

    def __init__(self, seed, mistake):
        self.simulator = gym.make("Pendulum-v1", max_episode_steps=120)
        self.simulator.reset(seed=seed)
        spaces = self.simulator.action_space, self.simulator.observation_space
        super().__init__(seed, mistake, *spaces)

    def play(self, episode):
        observation, _ = self.simulator.reset(seed=7 if self.mistake == "same_seed" else None)
        first, truncated, previous = observation, False, np.zeros(1, np.float32)
        while not truncated:
            torque = self.get_action(episode, observation)
            if self.mistake == "previous_action":
                torque, previous = previous, torque
            for _ in range(2):
                observation, reward, _, truncated, _ = self.simulator.step(torque)
                self.log_returns(episode, reward)
        last = first if self.mistake == "first_as_last" else observation
        self.end_episode(episode, last, truncated=True)


class Lake(Loop, ExternalEnv):
    """Gymnasium's slippery frozen lake, with a penalty for falling in."""

    def __init__(self, seed, mistake):
        self.simulator = gym.make("FrozenLake-v1", max_episode_steps=60)
        self.simulator.reset(seed=seed)
        super().__init__(seed, mistake, Discrete(4), Discrete(16))

    def play(self, episode):
        cell, _ = self.simulator.reset()
        terminated = truncated = False
        while not (truncated or (terminated and self.mistake != "ignores_terminated")):
            action = int(self.get_action(episode, cell))
            if self.mistake == "sampled_action":
                action = int(self.rng.integers(4))
            cell, reward, terminated, truncated, _ = self.simulator.step(action)
            self.log_returns(episode, -0.2 if terminated and not reward else reward)
        self.end_episode(episode, cell, truncated=not terminated)


class Helpdesk(Loop, ExternalEnv):
    """A SimPy helpdesk. Each call is routed to one of three desks of different speeds."""

    def __init__(self, seed, mistake):
        observations = Dict({"queues": box(0, 50, 3), "size": box(0, 2, 1)})
        super().__init__(seed, mistake, Discrete(3), observations)

    def play(self, episode):
        clock = simpy.Environment()
        desks = [simpy.Resource(clock) for _ in range(3)]

        def serve(desk, duration):
            with desk.request() as turn:
                yield turn
                yield clock.timeout(duration)

        def observe():
            return {"queues": [desk.count + len(desk.queue) for desk in desks], "size": [size]}

        size = self.rng.uniform(0.5, 1.5)
        for _ in range(40):
            choice = int(self.get_action(episode, observe()))
            if self.mistake == "one_based":
                choice = max(choice - 1, 0)
            clock.process(serve(desks[choice], size * (1.5 + choice)))
            clock.run(until=clock.now + self.rng.uniform(0.5, 1.5))
            size = self.rng.uniform(0.5, 1.5)
            self.log_returns(episode, -0.1 * sum(observe()["queues"]))
        self.end_episode(episode, observe(), truncated=True)


class Signals(Loop, ExternalMultiAgentEnv):
    """MPE's speaker and listener, who have different spaces and act at the same time."""

    def __init__(self, seed, mistake):
        from mpe2 import simple_speaker_listener_v4

        self.simulator = simple_speaker_listener_v4.parallel_env(max_cycles=25)
        names = self.simulator.possible_agents
        actions = {name: self.simulator.action_space(name) for name in names}
        observations = {name: self.simulator.observation_space(name) for name in names}
        super().__init__(seed, mistake, actions, observations)

    def play(self, episode):
        observations, _ = self.simulator.reset(seed=int(self.rng.integers(2**31)))
        while self.simulator.agents:
            actions = self.get_action(episode, observations)
            observations, rewards, *_ = self.simulator.step(actions)
            if self.mistake == "speaker_unpaid":
                rewards = {"listener_0": rewards["listener_0"]}
            self.log_returns(episode, rewards)
        self.end_episode(episode, observations, truncated=True)


class RockPaperScissors(Loop, ExternalMultiAgentEnv):
    """PettingZoo's turn-based rock, paper, scissors, over fifteen rounds."""

    def __init__(self, seed, mistake):
        from pettingzoo.classic import rps_v2

        self.simulator = rps_v2.env(max_cycles=15)
        self.simulator.reset(seed=seed)
        names = list(self.simulator.possible_agents)
        super().__init__(seed, mistake, Discrete(3), Discrete(4), agents=names)

    def play(self, episode):
        game = self.simulator
        game.reset()
        while not any(game.truncations.values()):
            player = game.agent_selection
            action = self.get_action(episode, {player: game.observe(player)})[player]
            game.step(int(action))
            if self.mistake == "mover_only":
                self.log_returns(episode, {player: game.rewards[player]})
            elif player == game.possible_agents[-1]:
                self.log_returns(episode, dict(game.rewards))
        last = {player: game.observe(player) for player in game.possible_agents}
        self.end_episode(episode, last, truncated=True)


class Offers(Loop, ExternalEnv):
    """A shop shows one of three offers, and hears of a purchase three visitors later."""

    def __init__(self, seed, mistake):
        super().__init__(seed, mistake, Discrete(3), box(0, 1, 3), reward_window=4)

    def play(self, episode):
        pending = deque()
        for step in range(30):
            tastes = self.rng.random(3)
            offer = int(self.get_action(episode, tastes))
            pending.append((step, float(self.rng.random() < tastes[offer])))
            while len(pending) > (3 if step < 29 else 0):
                visitor, bought = pending.popleft()
                credited = None if self.mistake == "no_step" else visitor
                self.log_returns(episode, bought, step=credited)
        self.end_episode(episode, self.rng.random(3), truncated=True)


def factory(loop, mistake=None):
    def make(seed=0):
        return loop(seed, mistake)

    return make


LOOPS = [
    Shower, Ship, Warehouse, Kiln, Nim, Pig, Chargers, Batteries, Reservoir, Pendulum, Lake,
    Helpdesk, Signals, RockPaperScissors, Offers,
]  # fmt: skip

MISTAKES = [
    (Shower, "int_valve", "The valve position is cast to int, so it is always 0.", True),
    (Shower, "cost_as_reward", "The error is logged without its minus sign.", False),
    (Ship, "degrees", "The heading is in degrees, and its space in radians.", True),
    (Ship, "never_refreshed", "The first observation is sent on every step.", True),
    (Ship, "limit_as_terminal", "The time limit is reported as a terminal state.", True),
    (Warehouse, "running_total", "The profit so far is logged instead of the day's.", True),
    (Kiln, "last_burner_unwired", "The last part of the action is never applied.", True),
    (Nim, "break_before_reward", "The loop is left before the result is logged.", True),
    (Nim, "always_truncated", "A finished game is reported as truncated.", True),
    (Pig, "swapped", "The winner's reward goes to the loser.", False),
    (Chargers, "rotated_actions", "Each car is given its neighbour's action.", True),
    (Chargers, "never_marked_done", "Cars that leave are never marked as done.", True),
    (Batteries, "leaked_variable", "Every episode gets the last home's reward.", True),
    (Reservoir, "probability_as_logp", "The probability is passed instead of its log.", True),
    (Reservoir, "logp_of_favourite", "The logp is that of the likeliest action.", True),
    (Reservoir, "logged_after_step", "An action is logged with the observation after it.", True),
    (Pendulum, "same_seed", "Every reset uses the same seed.", True),
    (Pendulum, "previous_action", "The previous action is applied, as with dead time.", False),
    (Pendulum, "first_as_last", "The episode ends with its first observation.", True),
    (Lake, "ignores_terminated", "The loop goes on after the game has ended.", True),
    (Lake, "sampled_action", "A random action is applied instead of the policy's.", True),
    (Helpdesk, "one_based", "Actions are read as counted from 1, so two of them coincide.", True),
    (Signals, "speaker_unpaid", "One agent's rewards are never logged.", True),
    (RockPaperScissors, "mover_only", "Only the mover's reward is logged.", True),
    (Offers, "no_step", "Late rewards are logged without step=, so go to later actions.", True),
]

CORRECT = {loop.__name__: factory(loop) for loop in LOOPS}
WRONG = {
    f"{loop.__name__}.{mistake}": (factory(loop, mistake), description, is_visible)
    for loop, mistake, description, is_visible in MISTAKES
}
