"""RLlib's own logs give exactly the steps that were played, and none of their code runs."""

import json
import os
import pickle

import gymnasium as gym
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium.spaces import Box, Dict, Discrete, flatten
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.compression import pack

from external_env import ConfigurationError
from external_env.offline import Recording, import_logs

PLAYED = []


class Room(gym.Env):
    """Keeps its own record of the steps. Episodes have five steps, and end in either way."""

    action_space = Box(15, 25, (1,))
    observation_space = Box(0, 1, (2,))

    def __init__(self, config=None):
        self._episodes = 0

    def reset(self, *, seed=None, options=None):
        self._t, self._episodes, self._seen = 0, self._episodes + 1, self.observation_space.sample()
        return self._seen, {}

    def step(self, action):
        before, self._seen, self._t = self._seen, self.observation_space.sample(), self._t + 1
        ends = [self._t == 5 and self._episodes % 2 == each for each in (0, 1)]
        PLAYED.append((before, action[0], self._t, self._seen, *ends))
        return self._seen, float(self._t), *ends, {"t": self._t}


class NestedRoom(Room):
    observation_space = Dict(a=Box(0, 1, (1,)), door=Discrete(3), z=Box(0, 1, (2,)))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Room, NestedRoom])
@pytest.mark.parametrize("kind", ["json", "episodes", "columns"])
@pytest.mark.extended("episodes-NestedRoom", "columns-NestedRoom")
def test_default_logs_give_the_steps_that_were_played(build_algo, tmp_path, kind, env):
    is_new, space = kind != "json", env.observation_space
    config = PPOConfig().environment(env, disable_env_checking=True)
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    mode = "complete_episodes" if kind == "episodes" else "truncate_episodes"
    config.env_runners(num_env_runners=0, batch_mode=mode)
    if is_new and env is NestedRoom:
        config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    config.offline_data(output=str(tmp_path / "logs"), output_write_episodes=kind == "episodes")
    algo = build_algo(config.training(train_batch_size=7, minibatch_size=7))
    space.seed(0)
    PLAYED.clear()
    for _ in range(3):
        algo.env_runner.sample()
    with pytest.raises(ConfigurationError, match="Pass --spaces"):
        import_logs(tmp_path / "logs", tmp_path / "out")
    given = Dict([*space.items()][::-1]) if env is NestedRoom else space
    result = import_logs(tmp_path / "logs", tmp_path / "out", spaces=(env.action_space, given))

    def numbers(obs, action, reward, new_obs, *ends):
        return [*flatten(space, obs), *flatten(space, new_obs), action, reward, *ends]

    recorded = []
    for s in Recording(tmp_path / "out"):
        ends = s["terminateds"], s["truncateds"] and not s["abandoned"], s["rewards"]
        recorded.append(numbers(s["obs"], s["actions"][0], s["t"] + 1, s["new_obs"], *ends))
    # The old API stack has played one step of its next batch.
    played = [[*numbers(*each), each[2]] for each in (PLAYED if is_new else PLAYED[:-1])]
    np.testing.assert_allclose(sorted(recorded), sorted(played), rtol=1e-5)
    assert result.rows - result.rows_left_out.get("a copy of another row", 0) == len(played) >= 15


def write_json(folder, **columns):
    batch = {"type": "SampleBatch", "eps_id": [7, 7], "obs": [[0], [1]], "new_obs": [[1], [2]]}
    batch |= {"actions": [0, 1], "rewards": [1, 1], "dones": [False, True]}
    (folder / "output.json").write_text(json.dumps(batch | columns))
    return folder / "output.json"


def test_probabilities_without_their_logarithms_are_kept(tmp_path):
    import_logs(write_json(tmp_path, action_prob=[0.25, 0.5]), tmp_path / "out")
    steps = list(Recording(tmp_path / "out"))
    assert np.exp([each["action_logp"] for each in steps]) == pytest.approx([0.25, 0.5])
    assert [each["terminateds"] for each in steps] == [False, True]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["json", "columns", "episodes"])
@pytest.mark.parametrize("place", ["obs", "infos"])
def test_a_pickles_code_never_runs(tmp_path, kind, place):
    code, file = MakesFolder(tmp_path / "ran"), tmp_path / "log.parquet"
    pickle.loads(pickle.dumps(MakesFolder(tmp_path / "control")))
    if kind == "json":
        file = write_json(tmp_path, **{place: pack(code)})
    elif kind == "columns":
        row = {"eps_id": "a", "obs": 0, "new_obs": 1, "actions": 0, "rewards": 1, place: pack(code)}
        pyarrow.parquet.write_table(pa.Table.from_pylist([row]), file)
    else:
        state = SingleAgentEpisode(
            observations=[0, 1], actions=[0], rewards=[1], len_lookback_buffer=0
        ).get_state()
        state["observations" if place == "obs" else place]["data"] = np.array([code, code])
        item = msgpack.packb(state, default=msgpack_numpy.encode)
        pyarrow.parquet.write_table(pa.table({"item": [item]}), file)
    if place == "obs":
        with pytest.raises(ConfigurationError, match="only arrays"):
            import_logs(file, tmp_path / "out")
    else:
        assert import_logs(file, tmp_path / "out").episodes == 1
    assert [(tmp_path / each).exists() for each in ("control", "ran")] == [True, False]


def import_actions(tmp_path, actions, space, **options):
    """Returns the result, and the recorded steps, for a log with these actions."""
    count, seen = len(actions), np.arange(len(actions) + 1)[:, None].tolist()
    columns = {"eps_id": [7] * count, "obs": seen[:-1], "new_obs": seen[1:], "rewards": [1] * count}
    columns |= {"actions": np.c_[actions].tolist(), "action_logp": [-1] * count}
    file, out = write_json(tmp_path, dones=[False] * count, **columns), tmp_path / "out"
    result = import_logs(file, out, spaces=(space, Box(0, 999, (1,))), **options)
    return result, list(Recording(out))


DRAWN = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([17.5, 20.0], Box(15, 25, (1,))),
        (20 + 4 * DRAWN, Box(15, 25, (1,))),
        (2 * np.tanh(DRAWN), Box(-2, 2, (1,))),
        (np.tanh(DRAWN) / 2 + 0.5, Box(0, 1, (1,))),
        ([3, 5, 4], Box(3, 5, (1,), np.int64)),
    ],
)
def test_actions_that_look_like_the_envs_own_draw_a_question(tmp_path, actions, space):
    with pytest.raises(ConfigurationError, match="Pass --no-normalize-actions"):
        import_actions(tmp_path, actions, space)
    result, steps = import_actions(tmp_path, actions, space, normalize_actions=False)
    played = np.clip(actions, space.low, space.high)
    assert [each["actions"][0] for each in steps] == pytest.approx(played)
    assert ({each["action_logp"] for each in steps}, result.notes) == ({-1}, [])


def test_the_user_can_confirm_that_such_actions_were_normalized(tmp_path):
    _, steps = import_actions(tmp_path, [0.0, 0.5], Box(0, 1, (1,)), normalize_actions=True)
    assert [each["actions"][0] for each in steps] == [0.5, 0.75]


@pytest.mark.parametrize("actions", [DRAWN, DRAWN[:15], np.tanh(DRAWN)])
@pytest.mark.parametrize(("low", "high"), [(15, 25), (-2, 2), (0, 1), (-100, 100), (-1, 1)])
def test_normalized_actions_need_only_the_spaces_and_get_a_note(tmp_path, actions, low, high):
    result, steps = import_actions(tmp_path, actions, Box(low, high, (1,)))
    played = np.interp(actions, [-1, 1], [low, high])
    assert [each["actions"][0] for each in steps] == pytest.approx(played, abs=1e-5)
    assert ["--no-normalize-actions" in each for each in result.notes] == [True] * (low != -1)
