"""The replay buffer of arrays, against returns that are added up from the episodes themselves."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env.errors import ConfigurationError
from external_env.rllib import recipe
from external_env.rllib.algorithms.transitions import TransitionBuffer

EPISODES = st.lists(
    st.tuples(st.lists(st.booleans(), min_size=1, max_size=7), st.booleans()),
    min_size=1,
    max_size=4,
)


def buffer_of(capacity, **settings):
    return TransitionBuffer({"capacity": capacity, "alpha": 0} | settings, 1, seed=0)


def chunks_in_turn(episodes, size):
    """Step ``t`` of episode ``n`` observes ``(n, t)``, and pays ``10 n + t``."""
    for start in range(0, 7, size):
        for n, (is_logged, terminates) in enumerate(episodes):
            stop = min(start + size, len(is_logged))
            if start < stop:
                yield SingleAgentEpisode(
                    f"{n}",
                    observations=[np.float32([n, t]) for t in range(start, stop + 1)],
                    actions=list(range(start, stop)),
                    rewards=[10.0 * n + t for t in range(start, stop)],
                    extra_model_outputs={"action_logged": is_logged[start:stop]},
                    terminated=stop == len(is_logged) and terminates,
                    truncated=stop == len(is_logged) and not terminates,
                    len_lookback_buffer=0,
                )


@given(EPISODES, st.integers(1, 4), st.integers(1, 9), st.integers(1, 30), st.booleans())
def test_the_latest_steps_are_drawn_with_their_own_returns(
    tmp_path_factory, episodes, size, n_step, capacity, is_saved
):
    buffer, chunks = buffer_of(capacity), list(chunks_in_turn(episodes, size))
    buffer.add(chunks)
    if is_saved:
        buffer.save(file := tmp_path_factory.mktemp("buffer") / "steps.npz")
        (buffer := buffer_of(capacity, alpha=0.5)).load(file)
    config = recipe("dqn").training(n_step=n_step, gamma=0.5, train_batch_size=600)
    batch = buffer.sample(config, lambda _, seen, actions: actions != 4)["default_policy"]
    stored = [tuple(row) for chunk in chunks for row in chunk.get_observations()[:-1]]
    assert set(map(tuple, batch["obs"])) == set(stored[-capacity:])
    for row in batch.rows():
        n, t = map(int, row["obs"])
        is_logged, terminates = episodes[n]
        is_cut = [logged or u == 4 for u, logged in enumerate(is_logged)]
        stop = min(t + n_step, t + 1 + [*is_cut[t + 1 :], True].index(True))
        assert row["rewards"] == sum((10 * n + u) * 0.5 ** (u - t) for u in range(t, stop))
        assert (row["actions"], row["n_step"], list(row["new_obs"])) == (t, stop - t, [n, stop])
        assert row["terminateds"] == (terminates and stop == len(is_logged))


def filled(count, **settings):
    """Step ``t`` observes and pays ``t``, and takes 25 bytes."""
    buffer, numbers = buffer_of(1000, **settings), np.arange(count + 1, dtype=np.float32)
    steps = {"actions": list(numbers[:-1, None]), "rewards": list(numbers[:-1])}
    observations = list(np.c_[numbers])
    buffer.add([SingleAgentEpisode(observations=observations, **steps, len_lookback_buffer=0)])
    return buffer


def drawn(buffer, size=4000):
    config = recipe("dqn").training(n_step=1, train_batch_size=size)
    return buffer.sample(config, lambda *_: True)["default_policy"]


def test_steps_are_drawn_by_their_errors_and_weighted_to_make_up_for_it():
    buffer = filled(300, alpha=0.5, beta=0.8)
    first = drawn(buffer)
    assert set(first["weights"]) == {1}
    # The steps lie in three blocks of priorities, and every third has nine times the error.
    buffer.update_priorities({"default_policy": np.where(first["rewards"] % 3, 0.25, -2.25)})
    batch = drawn(buffer, 20_000)
    is_surprising = batch["rewards"] % 3 == 0
    assert is_surprising.mean() == pytest.approx(3 / (3 + 2), abs=0.015)
    assert batch["rewards"].mean() == pytest.approx(149.1, abs=2)
    np.testing.assert_allclose(batch["weights"], np.where(is_surprising, 3**-0.8, 1), rtol=1e-4)


def test_its_size_is_bounded_in_memory_and_on_disk(tmp_path, caplog):
    buffer = filled(300, max_bytes=100 * 25, max_saved_bytes=10 * 25)
    assert set(drawn(buffer)["rewards"]) == set(range(200, 300))
    assert "full at 100 steps" in caplog.text
    buffer.save(tmp_path / "steps.npz")
    assert (loaded := buffer_of(1000)).load(tmp_path / "steps.npz") == 10
    assert set(drawn(loaded)["rewards"]) == set(range(290, 300))


def test_a_stored_buffer_opens_and_a_later_format_is_refused(tmp_path):
    buffer = buffer_of(1000)
    assert buffer.load(Path(__file__).parents[1] / "samples/replay-buffer-v1.npz") == 5
    batch = drawn(buffer)
    assert set(batch["rewards"]) == set(range(5))
    np.testing.assert_array_equal(batch["new_obs"][:, 0], batch["rewards"] + 1)
    np.savez(tmp_path / "later.npz", about='{"format_version": 2}')
    with pytest.raises(ConfigurationError, match="version"):
        buffer.load(tmp_path / "later.npz")
