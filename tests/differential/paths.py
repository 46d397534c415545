"""Sends a scenario's script down one path, from a caller to the training data of a real runner."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
import tree

import external_env as ee
from external_env import rllib
from external_env.testing._rig import build_quickly, sampled_steps
from tests.differential.scenarios import NUM_EPISODES
from tests.helpers import LONG_WAIT_S, policy_of
from tests.networks import Watching, WatchingEnds

AGENT = "only"


@dataclass(frozen=True)
class Path:
    inference: str = "in process"
    many_agents: bool = False
    callback: str | None = None


@dataclass
class Outcome:
    """The dicts have the moves' rewards as their keys."""

    policy: str
    executed: dict
    steps: dict
    distributions: dict
    """The inputs of the action distribution, where the batch has them."""
    shown_spaces: tuple
    distribution: object
    """Builds RLlib's own distribution from such inputs."""


def build_runner(config, env):
    if config.enable_env_runner_and_connector_v2:
        return build_quickly(config.env_runner_cls, config=config, env_creator=lambda _: env)
    policy_class = config.algo_class.get_default_policy_class(config)
    return rllib.ExternalRolloutWorker(
        env_creator=lambda _: env, config=config, default_policy_class=policy_class
    )


def set_weights(runner, seed, version):
    """The weights depend on their shapes and the two numbers alone.

    Two versions differ by about as much as a large update. A server would not believe a client
    whose probabilities came from unrelated weights.
    """
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, version])

    def drawn(old):
        shape = np.shape(old)
        weights = common.uniform(-0.4, 0.4, shape) + own.uniform(-0.05, 0.05, shape)
        return weights.astype(np.float32) if shape and np.size(old) > 1 else old * 0

    if hasattr(runner, "policy_map"):
        runner.set_weights(tree.map_structure(drawn, runner.get_weights()))
        return
    state = runner.module.get_state()
    state = tree.map_structure_with_path(
        lambda path, old: old if "const" in path[-1] else drawn(old), state
    )
    runner.set_state({"rl_module": state, "weights_seq_no": version})


def follow(scenario, path):
    spaces = scenario.action_space, scenario.observation_space
    agents = {"agents": [AGENT]} if path.many_agents else {}
    config = scenario.config(many_agents=path.many_agents)
    if path.callback:
        config.callbacks({"step": Watching, "end": WatchingEnds}[path.callback])
    with ExitStack() as cleanup:
        trainer = cleanup.enter_context(ThreadPoolExecutor(1))
        if path.inference == "in process":
            env = caller = (ee.ExternalMultiAgentEnv if agents else ee.ExternalEnv)(
                *spaces, **agents
            )
        else:
            env = ee.PolicyServer(*spaces, port=0, max_policy_lag=0, **agents)
        cleanup.callback(env.close)
        runner = build_runner(config, env)
        cleanup.callback(runner.stop)
        if path.inference != "in process":
            caller = cleanup.enter_context(ee.PolicyClient(env.address, path.inference, None))
        script = _Script(scenario, caller, path.many_agents)

        set_weights(runner, scenario.weights_seed, 1)
        sampling = trainer.submit(runner.sample)
        script.begin()
        sampling.result(LONG_WAIT_S)
        set_weights(runner, scenario.weights_seed, 2)
        sampling = trainer.submit(lambda: [runner.sample() for _ in range(NUM_EPISODES)])
        if path.inference == "local":
            caller.update_policy_weights()
        script.finish()
        samples = sampling.result(LONG_WAIT_S)
        return Outcome(
            type(policy_of(runner)).__name__,
            script.executed,
            {step.reward: step for sample in samples for step in sampled_steps(sample)},
            {reward: row for sample in samples for reward, row in distributions_in(sample)},
            *_as_shown(runner, path),
        )


class _Script:
    def __init__(self, scenario, caller, many_agents):
        self.executed, self._scenario, self._caller = {}, scenario, caller
        self._wrap = (lambda value: {AGENT: value}) if many_agents else (lambda value: value)
        self._unwrap = (lambda value: value[AGENT]) if many_agents else (lambda value: value)

    def begin(self):
        """Ends with an extra episode, which fills one batch while the others stay open."""
        caller, first = self._caller, self._scenario.rounds[0][0][0]
        for episode in range(NUM_EPISODES):
            caller.start_episode(episode)
        self._play(self._scenario.rounds[0])
        caller.get_action(caller.start_episode("extra"), self._wrap(first.observation))
        caller.end_episode("extra", self._wrap(first.observation))

    def finish(self):
        self._play(self._scenario.rounds[1])
        for episode, (last, truncated) in enumerate(self._scenario.endings):
            self._caller.end_episode(episode, self._wrap(last), truncated=truncated)

    def _play(self, rounds):
        caller, wrap = self._caller, self._wrap
        for moves in rounds:
            asked = {m.episode: wrap(m.observation) for m in moves if m.logged is None}
            if len(asked) == 1:
                actions = {episode: caller.get_action(episode, o) for episode, o in asked.items()}
            else:
                actions = caller.get_actions(asked)
            for move in moves:
                if move.logged is None:
                    self.executed[move.reward] = self._unwrap(actions[move.episode])
                else:
                    caller.log_action(move.episode, wrap(move.observation), wrap(move.logged))
                    self.executed[move.reward] = move.logged
                caller.log_returns(move.episode, wrap(move.reward), wrap({"id": move.reward}))


def distributions_in(sample):
    if isinstance(sample, list):
        for episode in (c for e in sample for c in getattr(e, "agent_episodes", {0: e}).values()):
            if "action_dist_inputs" in episode.extra_model_outputs:
                rows = episode.get_extra_model_outputs("action_dist_inputs")
                yield from zip(map(float, episode.get_rewards()), rows, strict=True)
    else:
        for batch in sample.as_multi_agent().policy_batches.values():
            if "action_dist_inputs" in batch:
                rows = batch["action_dist_inputs"]
                yield from zip(map(float, batch["rewards"]), rows, strict=True)


def _as_shown(runner, path):
    """Returns the policy's spaces, and a function that builds RLlib's distribution from inputs."""
    if hasattr(runner, "policy_map"):
        (policy,) = runner.policy_map.values()
        observed = getattr(policy.observation_space, "original_space", policy.observation_space)
        return (observed, policy.action_space), lambda rows: policy.dist_class(
            torch.as_tensor(rows), policy.model
        )
    module = runner.module[rllib.recipes.SHARED_POLICY] if path.many_agents else runner.module
    return (runner.env.single_observation_space, module.action_space), (
        lambda rows: module.get_exploration_action_dist_cls().from_logits(torch.as_tensor(rows))
    )
