"""Lost connections, vanished clients, restarts, crowds and a slow learner."""

import gc
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from gymnasium import spaces

import external_env as ee
from mock_envs import CountingEnv, Ledger
from tests.helpers import (
    LONG_WAIT_S,
    NUMBER,
    collector_of,
    passive_env,
    play,
    policy_of,
    serving_threads,
    transitions,
    wait_until,
)
from tests.net.proxy import Proxy


def test_a_lost_reply_counts_its_reward_once(serve):
    served, losing = serve(), []
    with Proxy(served.server.port, lambda is_reply: is_reply and losing and losing.pop()) as proxy:
        client = served.client(address=proxy.address)
        client.get_action(client.start_episode("e"), [0])
        client.log_returns("e", 1)
        losing.append(True)
        action = client.get_action("e", [1])
        client.end_episode("e", [2])
    steps = served.steps()
    assert (transitions(steps), steps[1].action) == ([(0, 1, 1), (1, 0, 2)], action)
    assert proxy.num_cuts == 1


@pytest.mark.slow
def test_10000_steps_arrive_exactly_once_through_random_cuts(serve, mode):
    ledger, rng = Ledger(), random.Random(0)
    model = CountingEnv()
    served = serve(model.action_space, model.observation_space)

    def loop(client):
        env = CountingEnv([25], ledger=ledger)
        for _ in range(100):
            episode, (observation, _), over = client.start_episode(), env.reset(), False
            while not over:
                observation, reward, over, _, _ = env.step(client.get_action(episode, observation))
                client.log_returns(episode, reward)
            client.end_episode(episode, observation)

    share = 0.01 if mode == "remote" else 0.1
    with (
        Proxy(served.server.port, lambda _: rng.random() < share) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        clients = [served.client(mode, proxy.address) for _ in range(2)]
        list(pool.map(loop, clients * 2))
        for client in clients:
            client.close()
    arrived = sorted((*step.observation, step.action, step.reward) for step in served.steps())
    assert arrived == [(*t.observation, t.action, t.reward) for e in ledger.episodes for t in e]
    assert len(arrived) == 10_000
    assert proxy.num_cuts > 100


def test_a_vanished_clients_episodes_end_as_truncated_but_a_quiet_ones_do_not(serve):
    served = serve(client_timeout_s=0.5, rig={"batch_mode": "complete_episodes"})
    quiet, vanishing = served.client(), served.client()
    for first, client in (0, quiet), (10, vanishing):
        client.start_episode("e")
        client.get_action("e", [first])
        client.get_action("e", [first + 1])
    vanishing._external_env.pool.close()
    wait_until(lambda: len(collector_of(served.server).episodes.open) == 1)
    quiet.end_episode("e", [2])
    steps = served.steps()
    assert transitions(steps) == [(10, 0, 11), (0, 0, 1), (1, 0, 2)]
    assert [(s.truncated, s.terminated) for s in steps] == [(1, 0), (0, 0), (0, 1)]


def test_a_new_server_takes_the_port_and_tells_a_client_that_its_episode_is_gone(
    serve, mode, caplog
):
    old = serve()
    client, port = old.client(mode), old.server.port
    client.get_action(client.start_episode("e"), [0])
    with pytest.raises(ee.ConfigurationError, match=f"Cannot listen on 127.0.0.1:{port}"):
        serve(port=port)
    old.steps()
    old.rig.runner.stop()
    assert serving_threads() == []
    with pytest.raises(ee.ServerUnreachable, match="refused"):
        old.client(retry_timeout_s=0.05).start_episode()
    new = serve(port=port)
    if mode == "remote":
        with pytest.raises(ee.EpisodeEnded, match="gone, because the server has restarted"):
            client.end_episode("e", [1])
    else:  # It does not wait for the answer.
        client.end_episode("e", [1])
        wait_until(lambda: "gone, because the server has restarted" in caplog.text)
    assert client.lost_episodes == 1
    play(client, [5], episode_id="e")
    client.close()
    assert transitions(new.steps()) == [(0, 5, 1)]


def test_64_clients_connect_at_once_and_share_forward_passes(serve):
    served, start, sizes = serve(samples=False), threading.Barrier(64), []

    def join(n):
        client = served.client(retry_timeout_s=0)
        start.wait()
        play(client, [n], first=n)

    with ThreadPoolExecutor(64) as pool:
        playing = pool.map(join, range(64))
        wait_until(lambda: collector_of(served.server).backlog == 64)
        policy = policy_of(served.rig.runner)
        compute = policy.compute_actions
        policy.compute_actions = lambda asked: sizes.append(len(asked)) or compute(asked)
        served._trainer.start()
        list(playing)
    assert sorted(transitions(served.steps())) == [(n, n, n + 1) for n in range(64)]
    assert sizes == [64]


@pytest.mark.slow
def test_none_of_8_busy_clients_starves(serve):
    served, counts = serve(), [0] * 8

    def loop(n):
        client = served.client()
        while sum(counts) < 800:
            play(client, [1] * 5)
            counts[n] += 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(loop, range(8)))
    assert min(counts) > max(counts) / 2


@pytest.mark.parametrize("over_network", [True, False])
def test_it_answers_while_the_learner_trains_but_only_so_far_ahead(
    make_rig, in_thread, over_network
):
    if over_network:
        env = ee.PolicyServer(spaces.Discrete(2), NUMBER, port=0, max_policy_lag=2)
    else:
        env = passive_env(max_policy_lag=2)
    rig, answered = make_rig(env, fragment_length=10), []
    caller = ee.PolicyClient(env.address) if over_network else env

    def loop():
        episode = caller.start_episode()
        for t in itertools.count():
            answered.append(caller.get_action(episode, [t]))

    looping = in_thread(loop)
    for batches in 1, 2:
        rig.sample()
        wait_until(lambda: not any("background" in thread.name for thread in serving_threads()))
        wait_until(lambda: collector_of(env).backlog == 1)
        assert len(answered) == 10 * (batches + 2) + 1
    env.close()
    assert type(looping.exception(LONG_WAIT_S)) is ee.EnvClosed
    caller.close()


def test_a_client_that_outruns_the_learner_is_slowed(serve, in_thread, mode):
    served = serve(samples=False, max_backlog=5)
    client = served.client(mode)

    def loop():
        episode = client.start_episode()
        for t in range(300):
            client.log_action(episode, [t], 0)
        client.end_episode(episode, [300])

    logging = in_thread(loop)
    wait_until(lambda: collector_of(served.server).backlog == 5)
    assert served.http("/healthz", None, "GET")[0] == 200
    assert (collector_of(served.server).backlog, logging.done()) == (5, False)
    served._trainer.start()
    logging.result(LONG_WAIT_S)
    assert transitions(served.steps()) == [(t, 0, t + 1) for t in range(300)]


@pytest.mark.slow
def test_100000_calls_take_one_connection_and_no_more_threads_or_memory(serve):
    served = serve(rig={"fragment_length": 500})
    client, sizes = served.client(), []
    for _ in range(2):
        for _ in range(50):
            episode = client.start_episode()
            for t in range(100):
                client.log_action(episode, [t], 0)
                for _ in range(9):
                    client.log_returns(episode, 1.0)
            client.end_episode(episode, [0])
        wait_until(lambda: not collector_of(served.server).backlog)
        served.batches.clear()
        gc.collect()
        sizes.append((sys.getallocatedblocks(), threading.active_count()))
    ports = [c.raddr.port for c in psutil.Process().net_connections() if c.raddr]
    assert ports.count(served.server.port) == 1
    assert (
        sizes[1][0] - sizes[0][0] < 25_000
    )  # One batch is 15,000; a leak would be 50,000 or more.
    assert sizes[1][1] <= sizes[0][1] + 1
