"""Deadlines, callers that hang up, a server that is frozen or away, and forked clients."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import time

import pytest
from gymnasium import spaces

import external_env as ee
from external_env.net._client import sender
from tests.helpers import (
    LONG_WAIT_S,
    collector_of,
    transitions,
    wait_until,
    wait_until_queued,
)
from tests.net.process import SAFE_ACTION, observation
from tests.net.proxy import Proxy
from tests.networks import Doubles

RIGS = {
    "direct": {},
    "connectors": {
        "configure": lambda c: c.env_runners(env_to_module_connector=lambda *_: Doubles())
    },
    "old stack": {"stack": "old", "policy": "random"},
}


@pytest.mark.parametrize("rig", RIGS)
def test_the_fallback_replaces_an_action_that_was_chosen_but_came_too_late(serve, rig):
    served, is_slow = serve(spaces.Box(0, 9, (1,)), rig=RIGS[rig]), []

    def delay(is_reply):
        while is_reply and is_slow:
            is_slow[0] = "holding a reply"
            time.sleep(0.001)

    with Proxy(served.server.port, delay) as proxy:
        client = served.client(address=proxy.address)
        first = client.get_action(client.start_episode("e"), [0], timeout_s=LONG_WAIT_S)
        client.log_returns("e", 1)
        is_slow.append(True)
        with pytest.raises(ee.ActionTimeout, match="timeout_s"):
            client.get_action("e", [1], timeout_s=0.05)
        client.log_action("e", [1], [7.25])
        client.log_returns("e", 2)
        wait_until(lambda: is_slow == ["holding a reply"])
        is_slow.clear()
        (last,) = client.get_actions({"e": [2]}, timeout_s=LONG_WAIT_S).values()
        client.log_returns("e", 3)
        client.end_episode("e", [3])
    steps = served.steps()
    assert [(s.reward, s.logged) for s in steps] == [(1, False), (2, True), (3, False)]
    on_the_envs_scale = [4.5 * (min(max(step.action[0], -1), 1) + 1) for step in steps]
    assert on_the_envs_scale == pytest.approx([first[0], 7.25, last[0]], abs=1e-5)


@pytest.mark.parametrize("agents", [None, ["a", "b"]])
def test_a_deadline_changes_nothing_that_is_stored(serve, agents):
    def by_agent(value):
        return dict.fromkeys(agents, value) if agents else value

    served, taken = serve(agents=agents), []
    client = served.client(timeout_s=LONG_WAIT_S)
    client.start_episode("e")
    for t in range(3):
        action = client.get_action("e", by_agent([t]))
        taken += [(t, each) for each in (action.values() if agents else [action])]
        client.log_returns("e", by_agent(t))
    client.end_episode("e", by_agent([3]))
    steps = served.steps()
    assert sorted((s.reward, s.action) for s in steps) == sorted(taken)
    assert [s.behavior_logp for s in steps] == pytest.approx(
        [s.action_logp for s in steps], abs=1e-5
    )
    assert not any(step.logged for step in steps)


def test_with_a_deadline_a_controller_goes_on_while_the_server_is_frozen(server_process, mode):
    expected = []

    def control(episode):
        client.start_episode(episode)
        for t in range(3):
            try:
                action = client.get_action(episode, observation(episode, t))
            except ee.ActionTimeout:
                client.log_action(episode, observation(episode, t), action := SAFE_ACTION)
            client.log_returns(episode, t)
            expected.append((episode, t, action, t, t + 1, t == 2))
        client.end_episode(episode, observation(episode, 3))

    with ee.PolicyClient(server_process.address, mode, timeout_s=0.1) as client:
        wait_until(lambda: has_connected(client))
        control(0)
        server_process.freeze()
        control(1)
        control(2)
        server_process.thaw()
        wait_until(lambda: server_process.metric("episodes_total") == 3)
    server_process.stop()
    assert sorted(server_process.steps()) == expected
    assert client.lost_episodes == 0


def has_connected(client):
    try:
        client.update_policy_weights()
    except ee.ActionTimeout:
        return False
    return True


def test_the_asyncio_client_has_deadlines(serve):
    served = serve(samples=False)

    async def main():
        async with ee.AsyncPolicyClient(served.server.address) as client:
            episode = await client.start_episode()
            with pytest.raises(ee.ActionTimeout):
                await client.get_action(episode, [0], timeout_s=0.01)
            await client.log_action(episode, [0], 3)
            served._trainer.start()
            await client.end_episode(episode, [1])

    asyncio.run(main())
    assert [(step.action, step.logged) for step in served.steps()] == [(3, True)]


@pytest.mark.parametrize("timeout_s", [0, -1, "1", float("nan")])
def test_a_bad_deadline_is_refused(timeout_s):
    with pytest.raises(ee.ConfigurationError, match="timeout_s is"):
        ee.PolicyClient("127.0.0.1:1", timeout_s=timeout_s)
    with pytest.raises(ee.InvalidCall, match="timeout_s is"):
        ee.PolicyClient("127.0.0.1:1").get_action("e", 0, timeout_s=timeout_s)


def test_a_frozen_server_is_unreachable(server_process, mode):
    with ee.PolicyClient(server_process.address, mode, retry_timeout_s=1) as client:
        client.start_episode(0)
        server_process.freeze()
        with pytest.raises(ee.ServerUnreachable, match="for 1 s"):
            client.get_action(0, observation(0, 0))
        assert client.lost_episodes == 1


def test_a_busy_server_is_waited_for(serve, in_thread):
    served = serve(samples=False)
    with Proxy(served.server.port, lambda _: False) as proxy:
        client = served.client(address=proxy.address, retry_timeout_s=0.6)
        waiting = in_thread(client.get_action, client.start_episode("e"), [0])
        wait_until(lambda: proxy.connections >= 4)  # Each but the first follows a silence.
        served._trainer.start()
        action = waiting.result(LONG_WAIT_S)
        client.end_episode("e", [1])
    assert [step.action for step in served.steps()] == [action]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_client_waits_through_a_restart(server_process, in_thread, number):
    with ee.PolicyClient(server_process.address) as client:
        client.start_episode(0)
        server_process.stop(number)
        waiting = in_thread(client.get_action, 0, observation(0, 0))
        server_process.start()
        assert type(waiting.exception(LONG_WAIT_S)) is ee.EpisodeEnded
        client.get_action(client.start_episode(0), observation(0, 0))
        assert client.lost_episodes == 1


def test_a_waiting_call_outlasts_an_orderly_stop(serve, in_thread):
    old = serve(samples=False)
    client, port = old.client(), old.server.port
    waiting = in_thread(client.get_action, client.start_episode(), [0])
    wait_until_queued(old.server, 1)
    old.server._external_env.shut_down()
    serve(port=port)
    assert type(waiting.exception(LONG_WAIT_S)) is ee.EpisodeEnded


def test_a_local_client_acts_while_the_server_is_away_up_to_a_bound(server_process, monkeypatch):
    monkeypatch.setattr(sender, "BACKLOG_CALLS", 400)
    expected = []

    def control(episodes):
        for episode in episodes:
            action = client.get_action(client.start_episode(episode), observation(episode, 0))
            client.end_episode(episode, observation(episode, 1))
            expected.append((episode, 0, action, 0, 1, True))

    with ee.PolicyClient(server_process.address, "local", 0.01, retry_timeout_s=0.2) as client:
        control([0])
        server_process.stop()
        with pytest.raises(ee.ServerUnreachable):
            control(range(1, 1000))
        assert 90 < len(expected) < 110
        server_process.start()
        wait_until(lambda: server_process.metric("episodes_total") == len(expected) - 1)
    server_process.stop()
    assert sorted(server_process.steps()) == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_are_clients_of_their_own(server_process, mode):
    def work(episode):
        client.start_episode("same id")
        for t in range(50):
            client.get_action("same id", observation(episode, t))
        client.end_episode("same id", observation(episode, 50))
        client.close()

    with ee.PolicyClient(server_process.address, mode, seed=0) as client:
        client.start_episode("the parent's")
        workers = [
            multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (1, 2)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(LONG_WAIT_S)
        client.log_action("the parent's", observation(0, 0), 0)
        client.end_episode("the parent's", observation(0, 1))
    server_process.stop()
    steps = sorted(server_process.steps())
    assert [s[:2] for s in steps] == [(0, 0)] + [(n, t) for n in (1, 2) for t in range(50)]
    assert [s[2] for s in steps[1:51]] != [s[2] for s in steps[51:]]


def test_a_local_client_ends_eight_episodes_without_waiting(server_process, monkeypatch):
    def play(episode):
        client.start_episode(episode)
        client.get_action(episode, observation(episode, 0))

    with ee.PolicyClient(server_process.address, "local") as client:
        for episode in range(9):
            play(episode)
        waits, flush = [], sender.Sender.flush

        def note_wait(own, outbox, *arguments, **options):
            waits.append((outbox.episode_id, outbox.is_ended))
            server_process.thaw()
            flush(own, outbox, *arguments, **options)

        server_process.freeze()
        monkeypatch.setattr(sender.Sender, "flush", note_wait)
        for episode in range(8):
            client.end_episode(episode, observation(episode, 1))
        client.start_episode("in the place of one of those")
        client.end_episode(8, observation(8, 1))
        assert waits == [(8, True)]
    server_process.stop()
    assert sorted(step[:2] for step in server_process.steps()) == [(n, 0) for n in range(9)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_client_that_is_never_closed_delivers_its_ended_episodes(server_process, is_daemon):
    def work():
        client = ee.PolicyClient(server_process.address, "local")
        for episode in range(30):
            client.start_episode(episode)
            client.get_action(episode, observation(episode, 0))
            client.end_episode(episode, observation(episode, 1))
        if is_daemon:  # As a pool ends its workers.
            os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=is_daemon)
    worker.start()
    worker.join(LONG_WAIT_S)
    server_process.stop()
    assert sorted(step[:2] for step in server_process.steps()) == [(n, 0) for n in range(30)]


@pytest.mark.parametrize("then", ["logs", "retries"])
def test_an_http_caller_that_hangs_up_leaves_the_episode_unchanged(serve, then):
    served = serve(samples=False)
    episode = {"episode_id": served.http("/v1/start_episode", X_Client="me")[1]["result"]}
    served.http("/v1/log_action", episode | {"observation": [0], "action": 0}, X_Client="me")
    calls = [{"call": "log_returns", "reward": 1}, {"call": "get_action", "observation": [1]}]
    request = {"client": "me", "seq": 1, "calls": [call | episode for call in calls]}
    with socket.create_connection(("127.0.0.1", served.server.port)) as sock:
        body = json.dumps(request)
        head = f"POST /v1/calls HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        sock.sendall((head + body).encode())
        wait_until(lambda: collector_of(served.server).backlog == 2)
    if then == "logs":
        logged = episode | {"observation": [1], "action": (action := 3)}
        assert served.http("/v1/log_action", logged, X_Client="me")[0] == 200
    served._trainer.start()
    if then == "retries":
        action = served.http("/v1/calls", request)[1]["outcomes"][1]["result"]
    served.http("/v1/end_episode", episode | {"observation": [2]}, X_Client="me")
    steps = served.steps()
    assert transitions(steps) == [(0, 1, 1), (1, 0, 2)]
    assert (steps[1].action, steps[1].logged) == (action, then == "logs")
