"""Many threads, many episodes, and nothing that grows."""

import gc
import sys
from collections import Counter

import pytest

from external_env import TooManyEpisodes
from mock_envs import MockPolicy, MockRLModule
from tests.helpers import (
    LONG_WAIT_S,
    Script,
    all_steps,
    collector_of,
    passive_env,
    play,
    policy_of,
    set_clock,
    transitions,
    wait_until_queued,
    wait_until_slowed,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.fixture
def threads_env(in_thread):
    """An env whose loop runs ``work(env, n)`` on each of many threads."""

    def make(count, work):
        def loop(env):
            for future in [in_thread(work, env, n) for n in range(count)]:
                future.result()

        return Script(loop)

    return make


def test_max_concurrent_counts_only_open_episodes(make_rig):
    def loop(env):
        for _ in range(1000):
            play(env, [1])
        env.start_episode()
        with pytest.raises(TooManyEpisodes, match=r"max_concurrent=1 .*End one first"):
            env.start_episode()

    assert len(all_steps(make_rig(Script(loop, max_concurrent=1)))) == 1000


@pytest.mark.extended("old")
def test_16_threads_end_4800_episodes(make_rig, threads_env, restless_threads):
    def work(env, n):
        for i in range(300 * n, 300 * (n + 1)):
            play(env, [i], first=i)

    steps = all_steps(make_rig(threads_env(16, work)))
    assert sorted(transitions(steps)) == [(i, i, i + 1) for i in range(4800)]
    assert all(step.terminated for step in steps)


def test_64_threads_fill_exact_fragments(make_rig, threads_env):
    def work(env, n):
        play(env, range(1000 * n, 1000 * n + 100), first=1000 * n)

    batches = make_rig(threads_env(64, work), fragment_length=200).sample_all()
    assert [len(batch) for batch in batches] == [200] * 32
    episodes = {}
    for step in (step for batch in batches for step in batch):
        episodes.setdefault(step.episode, []).append(step)
    assert sorted(map(transitions, episodes.values())) == [
        [(i, i, i + 1) for i in range(1000 * n, 1000 * n + 100)] for n in range(64)
    ]


def test_thousands_of_open_episodes_and_waiting_threads_share_forward_passes(
    make_rig, api_stack, in_thread
):
    sizes = []

    class Module(MockRLModule):
        def _forward(self, batch, **kwargs):
            sizes.append(len(batch["obs"]))
            return super()._forward(batch)

    class Policy(MockPolicy):
        def compute_actions(self, obs_batch, *args, **kwargs):
            sizes.append(len(obs_batch))
            return super().compute_actions(obs_batch)

    def round_of(ids):
        actions = env.get_actions({env.start_episode(i): [i] for i in ids})
        for i in ids:
            env.end_episode(i, [-i])
        return actions

    env = passive_env()
    rounds = [in_thread(round_of, ids) for ids in (range(2000), range(2000, 2003))]
    wait_until_queued(env, 2)
    rig = make_rig(env, policy=Module if api_stack == "new" else Policy, fragment_length=2003)
    stored = {step.observation.item(): step.action for step in rig.sample()}
    assert stored == rounds[0].result(LONG_WAIT_S) | rounds[1].result(LONG_WAIT_S)
    assert sizes == [2003]


def test_a_producer_that_outruns_the_learner_is_slowed_and_loses_nothing(make_rig, in_thread):
    env, logged = passive_env(max_backlog=5), []

    def produce():
        episode = env.start_episode()
        for t in range(50):
            env.log_action(episode, [t], 0)
            logged.append(t)
        env.end_episode(episode, [50])
        env.close()

    in_thread(produce)
    wait_until_slowed(env)
    assert len(logged) == 5
    assert transitions(all_steps(make_rig(env))) == [(t, 0, t + 1) for t in range(50)]


def live_objects():
    gc.collect()
    return sys.getallocatedblocks()


def growth(rig, batches):
    """Blocks of memory gained over so many batches, once caches have filled."""

    def run(count):
        for _ in range(count):
            rig.runner.sample()
            rig.runner.get_metrics()
        return live_objects()

    before = run(3)
    return run(batches) - before


@pytest.mark.timeout(600)
@pytest.mark.extended
def test_memory_is_flat_over_many_episodes(make_rig, api_stack):
    def loop(env):
        while True:
            ids = [env.start_episode() for _ in range(100)]
            env.get_actions({episode: [0] for episode in ids})
            for episode in ids:
                env.end_episode(episode, [1])

    # Keeping one object for every tenth episode would fail this.
    batches = 100 if api_stack == "new" else 20  # The old stack takes a millisecond for each.
    assert growth(make_rig(Script(loop), fragment_length=1000), batches) < 100 * batches


@pytest.mark.extended("old")
def test_memory_is_flat_in_episodes_that_never_end(make_rig):
    def loop(env):
        ids = [env.start_episode(training_enabled=training) for training in (True, False)]
        while True:
            env.get_actions({episode: [0] for episode in ids})
            for episode in ids:
                env.log_returns(episode, 0.5)

    assert growth(make_rig(Script(loop), fragment_length=514), batches=20) < 2_000


def test_abandoned_episodes_are_forgotten(make_rig):
    now = [0.0]

    def loop(env):
        ids = [env.start_episode() for _ in range(2000)]
        env.get_actions({episode: [0] for episode in ids})
        env.get_actions({episode: [1] for episode in ids[:500]})
        now[0] = 61.0
        play(env, [1, 1])
        play(env, [1, 1])

    env = Script(loop, episode_timeout_s=60)
    set_clock(env, lambda: now[0])
    rig = make_rig(env, batch_mode="complete_episodes", fragment_length=502)
    endings = Counter((step.terminated, step.truncated) for step in rig.sample())
    assert endings == {(False, True): 500, (False, False): 1, (True, False): 1}
    assert policy_of(rig.runner)._live == {}
    assert len(collector_of(env).episodes.open) <= 1
