"""Limits, everyday values, standard HTTP, the metrics, and the spaces file."""

import datetime
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection

import jsonschema
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import external_env as ee
from external_env._recording import writer
from external_env._spaces import json_format
from external_env.net._client.pool import _parse
from tests.helpers import LONG_WAIT_S, collector_of, play, wait_until
from tests.net.process import observation


def metrics(served):
    lines = served.http("/metrics", None, "GET")[1].replace("external_env_", "").splitlines()
    return {name: float(n) for name, n in (line.split() for line in lines if line[0] != "#")}


def test_closed_clients_free_their_places(serve):
    served = serve(limits={"clients": 2})
    for _ in range(10):
        with served.client() as client:
            play(client, [1])
        wait_until(lambda: metrics(served)["clients"] == 0)
    assert len(served.steps()) == 10


def test_a_connection_too_many_is_told_the_limit_and_health_checks_go_on(serve):
    served = serve(limits={"connections": 1})
    served.client().start_episode()
    with pytest.raises(ee.ServerUnreachable, match=r"^The server has its limit of 1 connections"):
        served.client().start_episode()
    status, reply = served.http("/v1/start_episode")
    assert (status, "limits={'connections'" in reply["error"]["message"]) == (503, True)
    assert [served.http(path, None, "GET")[0] for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.slow
@pytest.mark.extended
def test_1000_connections_lose_no_step(server_process):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    server_process.stop()
    server_process.start()  # With that limit.
    connected, counts = (
        threading.Barrier(1000, lambda: counts.append(server_process.metric("connections"))),
        [],
    )

    def control(n):
        with ee.PolicyClient(server_process.address) as client:
            client.start_episode(n)
            connected.wait(5 * LONG_WAIT_S)
            actions = [client.get_action(n, observation(n, t)) for t in range(5)]
            client.end_episode(n, observation(n, 5))
        return [(n, t, action, 0, t + 1, t == 4) for t, action in enumerate(actions)]

    with ThreadPoolExecutor(1000) as pool:
        expected = [step for steps in pool.map(control, range(1000)) for step in steps]
    server_process.stop()
    assert counts[0] >= 1000
    assert sorted(server_process.steps()) == expected


def test_everyday_values_are_accepted_and_ids_are_recorded_as_given(serve, mode, tmp_path):
    space = spaces.Box(np.array([0, -np.inf]), np.array([1, np.inf]), dtype=np.float64)
    served = serve(observation_space=space, record_to=tmp_path)
    client, when = served.client(mode), datetime.datetime(2026, 1, 2, 3, 4)
    for episode in 42, "ann@example.com":
        client.log_action(client.start_episode(episode), [0.3 - 0.1 - 0.2, 1.8e12], 0)
        client.log_returns(episode, Decimal("2.5"), {"at": when, "name\udc80": "caf\udce9"})
        with pytest.raises(ee.InvalidObservation, match="outside"):
            client.end_episode(episode, [-1e-4, 0])
        with pytest.raises(ee.InvalidObservation, match="'magnitude'"):
            client.end_episode(episode, [0, 1e30])
        client.end_episode(episode, [Decimal("0.5"), 0])
    info = {"at": "2026-01-02T03:04:00", "name\\udc80": "caf\\udce9"}
    found = [(*step.observation, step.reward, step.info) for step in served.steps()]
    assert found == [(0, pytest.approx(1.8e12), 2.5, info)] * 2
    ids = [each.partition(":")[2] for each in pd.read_parquet(tmp_path)["eps_id"]]
    assert ids == ["42", "ann@example.com"]


def test_a_full_disk_stops_no_client_and_what_is_dropped_is_counted(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_STEPS_IN_A_FILE", 5)
    folder = tmp_path / "steps"
    served = serve(record_to=folder, record_every_s=0.01)
    folder.rmdir()
    play(served.client(), [1] * 100)
    wait_until(lambda: served.http("/readyz", None, "GET")[1]["recorder"] == "failing")
    assert [served.http(path, None, "GET")[0] for path in ("/healthz", "/readyz")] == [200, 503]
    folder.mkdir()
    wait_until(lambda: served.http("/readyz", None, "GET")[0] == 200)
    dropped = metrics(served)['steps_dropped_total{reason="not_recorded"}']
    assert len(served.steps()) == 100
    assert 0 < dropped == 100 - len(pd.read_parquet(folder))


def test_the_metrics_show_latency_returns_and_steps(serve):
    served = serve(rig={"fragment_length": 4})
    for rewards in [1, 2], [3, 4, 5]:
        play(served.client(), rewards)
    wait_until(lambda: metrics(served)["steps_trained_total"] == 4)
    found = metrics(served)
    assert (found["episodes_total"], found["episode_return_mean"], found["steps_waiting"]) == (
        2,
        7.5,
        1,
    )
    assert (
        found["action_latency_seconds_count"]
        == found['action_latency_seconds_bucket{le="+Inf"}']
        == 5
    )


def test_an_open_http_connection_keeps_its_clients_episodes(serve):
    served = serve(client_timeout_s=0.05)
    open_episodes = collector_of(served.server).episodes.open
    with closing(HTTPConnection("127.0.0.1", served.server.port)) as link:
        link.request("POST", "/v1/start_episode", headers={"X-Client": "thinking"})
        link.getresponse().read()
        served.http("/v1/start_episode", X_Client="gone")
        wait_until(lambda: "gone" not in [key.client for key in list(open_episodes)])
        assert [key.client for key in open_episodes] == ["thinking"]
    wait_until(lambda: not open_episodes)


def test_refusals_have_their_standard_headers(serve):
    served = serve(token="secret")
    assert served.http("/v1/hello", Authorization="bearer secret")[0] == 200
    for method, status, header, value in (
        ("POST", 401, "WWW-Authenticate", "Bearer"),
        ("GET", 405, "Allow", "POST"),
    ):
        with closing(HTTPConnection("127.0.0.1", served.server.port)) as link:
            link.request(method, "/v1/calls")
            reply = link.getresponse()
            assert (reply.status, reply.headers[header]) == (status, value)


@pytest.mark.parametrize(
    "body",
    [
        {"calls": [{"episode_id": "e"}]},
        {"calls": [], "seq": 1},
        {"calls": [], "channel": 256},
        {"calls": [{"call": "start_episode", "colour": 1}]},
    ],
)
def test_the_schema_refuses_what_the_server_refuses(serve, body):
    served = serve()
    schema = served.http("/v1/openapi.json", method="GET")[1]
    assert served.http("/v1/calls", body)[0] == 400
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(body, schema | {"$ref": "#/components/schemas/Request"})


def test_an_address_with_a_scheme_needs_no_port():
    assert _parse("https://example.com/") == ("https", ("example.com", 443))
    with pytest.raises(ee.ConfigurationError, match="no path"):
        _parse("https://example.com/policy")
    with pytest.raises(ee.ConfigurationError, match="a port"):
        _parse("example.com")


def spaces_with(action_space, **more):
    document = {"observation_space": {"type": "Discrete", "n": 2}, "action_space": action_space}
    return json_format.from_json(document | more)


def test_whole_numbers_may_be_written_with_a_point():
    assert spaces_with({"type": "Discrete", "n": 3.0}) == spaces_with({"type": "Discrete", "n": 3})


@pytest.mark.parametrize(
    ("space", "more", "message"),
    [
        ({"type": "Discrete", "n": 2}, {"Agents": ["a"]}, "unknown keys ['Agents']"),
        ({"type": "MultiDiscrete", "nvec": [2.5, 3]}, {}, "action_space.nvec[0] is 2.5"),
        ({"type": "Discrete", "n": "3"}, {}, "action_space.n is '3'"),
        ({"type": "Discrete"}, {}, 'needs the key "n"'),
        ({"type": "Box", "low": 0.5, "high": 3, "dtype": "int32"}, {}, "action_space.low is 0.5"),
    ],
)
def test_a_mistake_in_the_spaces_names_its_key(space, more, message):
    with pytest.raises(ee.ConfigurationError) as caught:
        spaces_with(space, **more)
    assert message in str(caught.value)
