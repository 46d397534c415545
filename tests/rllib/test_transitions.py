"""The replay buffer of arrays, against returns that are added up from the episodes themselves."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from external_env.rllib import recipe
from external_env.rllib.algorithms.transitions import TransitionBuffer

EPISODES = st.lists(
    st.tuples(st.lists(st.booleans(), min_size=1, max_size=7), st.booleans()),
    min_size=1,
    max_size=4,
)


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


@given(EPISODES, st.integers(1, 4), st.integers(1, 9), st.integers(1, 30))
def test_the_latest_steps_are_drawn_with_their_own_returns(episodes, size, n_step, capacity):
    buffer, chunks = TransitionBuffer(capacity, seed=0), list(chunks_in_turn(episodes, size))
    buffer.add(chunks)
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
