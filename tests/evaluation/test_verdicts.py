"""An evaluation is right, or it is refused with what to change."""

import itertools
import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from external_env import ConfigurationError, ExternalEnv
from external_env.offline import evaluate
from external_env.training.envs import own_env_to_evaluate
from external_env.training.settings import Settings
from tests.helpers import assert_one_line

HERE = "tests.evaluation.test_verdicts"


class Bet(ExternalEnv):
    """The stake is drawn around -0.5. Action 1 wins it, and action 0 gets nothing."""

    def __init__(self, seed=None, logged_share=0.0):
        super().__init__(Discrete(2), Box(-9, 9, (1,)))
        self.rng, self.logged_share = np.random.default_rng(seed), logged_share

    def run(self):
        while True:
            episode, stake = self.start_episode(), self.rng.normal(-0.5)
            if self.rng.random() < self.logged_share:
                self.log_action(episode, [stake], action := 0)
            else:
                action = self.get_action(episode, [stake])
            self.log_returns(episode, action * stake)
            self.end_episode(episode, [stake])


class Rooms(ExternalEnv):
    """Four episodes are open at a time. The first pays -1, and the others 1."""

    def __init__(self, seed=None):
        super().__init__(Discrete(2), Box(0, 1, (1,)))
        self.rng = np.random.default_rng(seed)

    def run(self):
        while True:
            rooms = {self.start_episode(): reward for reward in (-1, 1, 1, 1)}
            for room, reward in rooms.items():
                self.get_action(room, [self.rng.random()])
                self.log_returns(room, reward)
            for room in rooms:
                self.end_episode(room, [0])


def always(_):
    return 1


def wisely(stake):
    return int(stake[0] > 0)


def test_the_interval_holds_the_true_mean():
    result = evaluate(always, Bet, range(200)).mean_return
    assert result.low < -0.5 < result.high < result.low + 0.4


@pytest.mark.parametrize("policy", [always, "random"])
@pytest.mark.parametrize("make", [lambda: Bet(3), lambda seed: Bet(3)], ids=["none", "ignored"])
def test_an_env_that_seeds_itself_is_refused(make, policy):
    with pytest.raises(ConfigurationError, match="Every seed gives the same scenario"):
        evaluate(policy, make, range(20))


def test_scenarios_that_do_not_repeat_are_not_paired():
    seeds = itertools.count()
    ours, theirs = (evaluate(p, lambda: Bet(next(seeds)), range(20)) for p in (wisely, always))
    with pytest.raises(ConfigurationError, match="came out differently"):
        ours.minus(theirs)


def test_every_open_episode_counts():
    result = evaluate(always, Rooms, range(10))
    assert {(each.total_reward, each.episodes) for each in result.episodes} == {(0.5, 4)}


def test_a_loop_that_never_asks_the_policy_is_refused_and_a_share_is_shown(command):
    def with_share(share):
        config = json.dumps({"logged_share": share})
        return command(
            "evaluate",
            f"{HERE}:always",
            "--serving",
            f"{HERE}:Bet",
            "--env-config",
            config,
            "--json",
        )

    assert "logged every action itself" in with_share(1).stderr
    assert json.loads(with_share(0.3).stdout)["logged_share"] == pytest.approx(0.3, abs=0.12)


@pytest.mark.parametrize(
    ("policy", "other", "status", "verdict"),
    [
        ("wisely", "always", 0, "better"),
        ("always", "wisely", 1, "worse"),
        ("always", "always", 1, "cannot tell"),
    ],
)
def test_require_better_is_a_gate(command, policy, other, status, verdict):
    options = f"--against {HERE}:{other} --serving {HERE}:Bet --episodes 40 --require-better"
    result = command("evaluate", f"{HERE}:{policy}", *options.split())
    assert (result.returncode, f"Verdict: {verdict}." in result.stdout) == (status, True)


def test_the_worst_scenarios_are_named(command):
    options = f"{HERE}:always --serving {HERE}:Bet --episodes 30 --worst 3 --json"
    stakes = [np.random.default_rng(seed).normal(-0.5) for seed in range(30)]
    worst = json.loads(command("evaluate", *options.split()).stdout)["worst"]
    assert worst == np.argsort(stakes)[:3].tolist()
    assert_one_line(command("evaluate", "random", "--require-better"), "needs a policy to beat")


@pytest.mark.parametrize(("options", "taken"), [({}, {0, 1, 2}), ({"mask": "moves"}, {2})])
def test_random_play_obeys_only_the_mask_that_is_named(options, taken):
    class Game(ExternalEnv):
        def __init__(self):
            super().__init__(Discrete(3), Dict(moves=MultiBinary(3), illegal_moves=MultiBinary(3)))

        def run(self):
            episode, seen = self.start_episode(), {"moves": [0, 0, 1], "illegal_moves": [1, 1, 0]}
            actions.update(int(self.get_action(episode, seen)) for _ in range(30))
            self.end_episode(episode, seen)

    actions = set()
    evaluate("random", Game, [0], **options)
    assert actions == taken


class Year(Bet):
    """Action 1 pays only on the first day."""

    def run(self):
        for day in itertools.count():
            action = self.get_action(episode := self.start_episode(), [day % 9])
            self.log_returns(episode, action * (-1 if day else 1) + self.rng.normal())
            self.end_episode(episode, [0])


class Arrivals(Bet):
    """Later cars pay more. Action 1 holds a car for another tick, while the next arrives."""

    def run(self):
        cars = {}
        for tick in itertools.count():
            cars[self.start_episode()] = tick
            for car, arrival in cars.copy().items():
                if not self.get_action(car, [self.rng.random()]) or tick > arrival + 3:
                    self.log_returns(car, cars.pop(car))
                    self.end_episode(car, [0])


class Costs(ExternalEnv):
    """A loop around a gymnasium env, which changes its rewards and does not seed it."""

    def __init__(self, env):
        super().__init__(env.action_space, env.observation_space)
        self.env = env

    def run(self):
        while True:
            episode, (seen, _), endings = self.start_episode(), self.env.reset(), ()
            while not any(endings):
                seen, reward, *endings, _ = self.env.step(self.get_action(episode, seen))
                self.log_returns(episode, -reward)
            self.end_episode(episode, seen)


def test_a_first_episode_that_is_not_typical_is_refused():
    with pytest.raises(ConfigurationError, match="not typical"):
        evaluate(always, Year, range(10))


def test_policies_that_open_different_episodes_are_not_paired():
    holding, serving = (evaluate(rule, Arrivals, range(5)) for rule in (always, lambda _: 0))
    with pytest.raises(ConfigurationError, match="5 episodes count for one policy and 1 for"):
        holding.minus(serving)


@pytest.mark.parametrize(("serving", "sign"), [(f"{HERE}:Costs", -1), ("off-policy", 1)])
def test_a_run_is_judged_by_the_rewards_of_its_own_loop(serving, sign):
    where = own_env_to_evaluate(Settings(serving=serving), None)
    result = evaluate(always, scenarios=range(8), **where)
    assert result.is_repeatable
    assert all(each.total_reward == sign * each.length for each in result.episodes)
