"""The direct policy with many agents, memory, a callback and the old API stack."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

import external_env as ee
from external_env.rllib import ExternalRolloutWorker, recipe
from external_env.rllib.modules import PPORLModule
from external_env.rllib.runners.direct import DirectPolicy
from external_env.rllib.runners.handover import Handover
from external_env.rllib.runners.sampling import sampling_of
from external_env.testing._rig import sampled_steps
from mock_envs import CountingEnv
from serving_adapters import PartOffPolicyServing, SimpleServing
from tests.differential.paths import build_runner, set_weights
from tests.helpers import collector_of, policy_of
from tests.networks import use_connectors

MEMORY = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}
NESTED = gym.spaces.Dict(z=gym.spaces.Discrete(3), a=gym.spaces.Box(0, 9, (2,)))


class Crowd(ee.ExternalMultiAgentEnv):
    """Agent ``n`` joins at step ``n``, and leaves four steps later. The third step is logged."""

    def __init__(self):
        super().__init__(gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, 99, (2,)))

    def run(self):
        while True:
            episode = self.start_episode()
            for t in range(7):
                seen = {n: np.float32([n, t]) for n in range(4) if n <= t <= n + 4}
                acting = [n for n in seen if t < n + 4]
                if t == 2:
                    self.log_action(episode, seen, {n: [n / 4] for n in acting})
                else:
                    self.get_action(episode, seen)
                rewards, infos = {n: 10.0 * n + t for n in acting}, {n: {"t": t} for n in acting}
                self.log_returns(episode, rewards, infos, {n: t == n + 3 for n in acting})
            self.end_episode(episode, {3: np.float32([3, 7])})


def with_two_policies(config):
    return config.multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent == 2:d}"
    )


def samples(config, env, *, is_direct):
    runner = build_runner(config.env_runners(explore=False, rollout_fragment_length=5), env)
    try:
        if not is_direct:
            use_connectors(runner)
        set_weights(runner, 0, 1)
        batches = [runner.sample() for _ in range(4)]
        assert isinstance(policy_of(runner), DirectPolicy) == is_direct
        return batches
    finally:
        runner.stop()


def contents(sample):
    if not isinstance(sample, list):
        batches = {name: dict(each) for name, each in sample.policy_batches.items()}
        for columns in batches.values():
            columns["infos"] = repr(list(columns["infos"]))
            for name in columns.keys() & {"eps_id", "unroll_id"}:
                columns[name] = np.diff(columns[name]) != 0
        return [sample.env_steps(), batches]
    return [
        [len(episode), episode.is_terminated, episode.is_truncated]
        + [
            {
                "place": [repr((agent, own.module_id)), own.t_started, own.t, own.is_terminated],
                "infos": repr(own.infos.data),
                **{
                    name: getattr(own, name).data for name in ("observations", "actions", "rewards")
                },
                **{name: column.data for name, column in own.extra_model_outputs.items()},
            }
            for agent, own in getattr(episode, "agent_episodes", {None: episode}).items()
        ]
        for episode in sample
    ]


def assert_same_as_the_pipeline(make_config, make_env):
    direct, general = (
        dict(tree.flatten_with_path(list(map(contents, samples(make_config(), make_env(), **how)))))
        for how in ({"is_direct": True}, {"is_direct": False})
    )
    assert direct.keys() == general.keys()
    for path, theirs in general.items():
        if isinstance(theirs, str):
            assert direct[path] == theirs, path
        else:
            assert np.asarray(direct[path]).dtype.kind == np.asarray(theirs).dtype.kind, path
            np.testing.assert_allclose(direct[path], theirs, 1e-4, 1e-5, err_msg=str(path))


@pytest.mark.parametrize("model", [{}, MEMORY], ids=["plain", "memory"])
@pytest.mark.parametrize("has_callback", [False, True])
def test_many_agents_give_the_pipelines_data(model, has_callback):
    def config():
        made = with_two_policies(recipe("ppo", multi_agent=True)).rl_module(model_config=model)
        return made.callbacks(on_episode_end=lambda **_: None) if has_callback else made

    assert_same_as_the_pipeline(config, Crowd)


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("ppo", {"vf_share_layers": False}),
        ("ppo", {"vf_share_layers": True}),
        ("ppo", {"fcnet_use_layernorm": True}),
        ("dqn", {}),
        ("impala", {}),
    ],
    ids=str,
)
def test_memory_gives_the_pipelines_data(algo, options):
    assert_same_as_the_pipeline(
        lambda: recipe(algo).rl_module(model_config=MEMORY | options),
        lambda: PartOffPolicyServing(CountingEnv([3, 8]), 0.4, seed=0),
    )


@pytest.mark.parametrize(
    ("algo", "actions"),
    [
        ("pg", gym.spaces.MultiDiscrete([2, 3])),
        ("ppo", NESTED),
        ("appo", gym.spaces.Discrete(3)),
        ("sac", gym.spaces.Box(0, 10, (2,))),
        ("dqn", gym.spaces.Discrete(3)),
        ("stock", gym.spaces.Box(0, 10, (2,))),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_old_stack_gives_the_pipelines_data(algo, actions):
    def config():
        if algo != "stock":
            return recipe(algo, stack="old")
        stock = PPOConfig().api_stack(False, False).training(model={"fcnet_hiddens": [8]})
        return stock.env_runners(env_runner_cls=ExternalRolloutWorker, num_env_runners=0)

    def env():
        simulator = CountingEnv([3, 8], truncate=(False, True), action_space=actions)
        # The pipeline's probability of a logged step is made up for DQN, and clamped for SAC.
        return PartOffPolicyServing(simulator, 0 if algo in ("dqn", "sac") else 0.4, seed=0)

    assert_same_as_the_pipeline(config, env)


def test_many_agents_give_the_pipelines_data_on_the_old_stack():
    assert_same_as_the_pipeline(
        lambda: with_two_policies(recipe("ppo", stack="old", multi_agent=True)), Crowd
    )


@pytest.mark.parametrize(
    ("mapping", "is_direct"),
    [
        (lambda agent, episode, **_: "shared" if agent < 9 else "other", True),
        (lambda *_, **__: "shared", True),
        (lambda agent, episode, **_: "other" if agent == 9 and len(episode) else "shared", False),
        (lambda *given, **_: given and "shared", False),
        (lambda _, episode, **__: next("shared" for _ in [0] if episode is not None), False),
    ],
)
def test_a_mapping_that_reads_the_episode_gets_the_pipeline(api_stack, mapping, is_direct):
    config = recipe("ppo", stack=api_stack, multi_agent=True).multi_agent(policy_mapping_fn=mapping)
    runner = build_runner(config.env_runners(rollout_fragment_length=2), Crowd())
    runner.sample()
    runner.stop()
    assert isinstance(policy_of(runner), DirectPolicy) == is_direct


class Constant(PPORLModule):
    def _forward_inference(self, batch, **kwargs):
        return {"actions": torch.full((len(batch["obs"]), 1), 0.5)}


def test_a_policy_of_the_users_may_be_added_while_an_episode_is_open(api_stack):
    config = recipe("ppo", stack=api_stack, multi_agent=True)
    runner = build_runner(config.env_runners(rollout_fragment_length=5, explore=False), Crowd())
    steps = sampled_steps(runner.sample())
    if api_stack == "new":
        shared = runner.module["shared"]
        spaces = {
            "observation_space": shared.observation_space,
            "action_space": shared.action_space,
        }
        runner.module.add_module("own", Constant(**spaces, model_config=shared.model_config))
        runner.config = runner.config.copy(copy_frozen=False)
        runner.config.policy_mapping_fn = lambda *_, **__: "own"
        sampling_of(runner).config = runner.config
    else:
        runner.set_policy_mapping_fn(lambda _, episode, **__: episode.episode_id and "shared")
    later = [step for _ in range(3) for step in sampled_steps(runner.sample())]
    runner.stop()
    assert isinstance(policy_of(runner), Handover)
    rewards = sorted(10 * n + t for n in range(4) for t in range(n, n + 4))
    episodes = list(dict.fromkeys(step.episode for step in steps + later))
    for episode in episodes[:2]:
        assert sorted(s.reward for s in steps + later if s.episode == episode) == rewards
    chosen = {float(s.action[0]) for s in later if s.episode == episodes[1] and not s.logged}
    assert (chosen == {0.5}) == (api_stack == "new")


def test_each_policy_takes_one_pass_for_all_its_agents(monkeypatch):
    runner = build_runner(with_two_policies(recipe("ppo", multi_agent=True)), Crowd())
    runner.sample(num_timesteps=0)
    passes, choose = [], DirectPolicy._choose

    def note(policy, team, values, trajectories):
        passes.append((team.policy_id, values[0].tolist()))
        return choose(policy, team, values, trajectories)

    monkeypatch.setattr(DirectPolicy, "_choose", note)
    runner.sample(num_timesteps=4)
    counts = {
        key: value.peek() for key, value in runner.get_metrics()["num_module_steps_sampled"].items()
    }
    runner.stop()
    assert [each for each in passes if each[1][0][1] == 3] == [
        ("p0", [[0, 3], [1, 3], [3, 3]]),
        ("p1", [[2, 3]]),
    ]
    assert counts == {"p0": 8, "p1": 2}


def test_a_callback_sees_each_whole_episode_as_it_ends_and_may_change_it():
    seen = []

    def on_episode_end(*, episode, prev_episode_chunks, **_):
        seen.append((episode.get_rewards(), len(prev_episode_chunks)))
        assert episode.is_terminated
        assert episode.get_duration_s() > 0
        episode.set_rewards(new_data=100.0, at_indices=-1)

    class Counting(ee.ExternalEnv):
        def run(self):
            for number, trains in enumerate([True, False, True, True]):
                episode = self.start_episode(training_enabled=trains)
                for t in range(3):
                    self.get_action(episode, [t])
                    self.log_returns(episode, 10 * number + t)
                self.end_episode(episode, [3])

    env = Counting(gym.spaces.Discrete(2), gym.spaces.Box(0, 3, (1,)))
    runner = build_runner(recipe("ppo").callbacks(on_episode_end=on_episode_end), env)
    rewards = [
        list(each.get_rewards()) for size in (2, 4) for each in runner.sample(num_timesteps=size)
    ]
    runner.stop()
    assert isinstance(policy_of(runner), DirectPolicy)
    assert seen == [([0, 1, 2], 0), ([10, 11, 12], 0), ([20, 21, 22], 0)]
    assert rewards == [[0, 1], [100], [20, 21, 100]]


@pytest.mark.parametrize("stack", ["new", "old"])
def test_an_error_in_the_callback_goes_to_the_trainer_and_loses_no_step(stack):
    class FailsOnce(RLlibCallback):
        first = threading.Lock()

        def on_episode_end(self, **_):
            if self.first.acquire(blocking=False):
                raise KeyError("mine")

    config = recipe("ppo", stack=stack).callbacks(FailsOnce).env_runners(rollout_fragment_length=7)
    env = SimpleServing(CountingEnv([3]))
    runner = build_runner(config, env)
    with pytest.raises(KeyError, match="mine"):
        runner.sample()
    runner.sample()
    assert collector_of(env).batcher.num_taken == 7
    assert isinstance(policy_of(runner), DirectPolicy)
    runner.stop()


def test_memory_follows_the_weights_and_forgets_a_refused_step():
    config = recipe("ppo").rl_module(model_config=MEMORY).env_runners(explore=False)
    env = ee.PolicyServer(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-9, 9, (1,)), port=0)
    runner = build_runner(config, env)
    set_weights(runner, 0, 1)
    sampled = []
    trainer = threading.Thread(target=lambda: sampled.extend(runner.sample(num_episodes=1)))
    trainer.start()
    # With a timeout, each action is chosen provisionally, and then seen again as it is confirmed.
    with ee.PolicyClient(env.address, timeout_s=30) as client:
        episode = client.start_episode()
        actions = [client.get_action(episode, [number]) for number in (1.0, -2.0, 3.0)]
        client.end_episode(episode, [0.0])
    trainer.join()
    runner.stop()
    module = runner.module
    state = tree.map_structure(lambda each: each[None], module.get_initial_state())
    outputs = module.forward_inference(
        {"obs": torch.tensor([[[1.0], [-2], [3]]]), "state_in": state}
    )
    np.testing.assert_allclose(actions, 9 * outputs["action_dist_inputs"][0, :, :1], atol=1e-4)
    last = sampled[0].get_extra_model_outputs("state_out", -1)
    for ours, theirs in zip(*map(tree.flatten, (last, outputs["state_out"])), strict=True):
        np.testing.assert_allclose(ours, theirs[0], atol=1e-5)
