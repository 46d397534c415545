"""One table of scenarios for every client. After each, the recording must equal the ledger."""

import itertools
import random
import ssl
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from external_env import PolicyServer
from external_env._core.policy import FunctionPolicy
from external_env.env import drive
from tests.clients.driving import Ledger, Refused, observation, recorded
from tests.helpers import LONG_WAIT_S, wait_until, wait_until_queued
from tests.net.process import ACTIONS, OBSERVATIONS, SAFE_ACTION, ServerProcess
from tests.net.proxy import Proxy

pytestmark = [pytest.mark.toolchain, pytest.mark.timeout(300)]

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Stage:
    """Gives a scenario its server and its clients."""

    def __init__(self, folder, new_driver, cleanup):
        self.folder, self.new_driver, self.cleanup = folder, new_driver, cleanup
        self.ledgers, self.server, self.agents = [], None, None

    def serve(self, *, is_sampled=True, **options):
        """Starts a server in this process, whose policy alternates between 0 and 1."""
        self.agents, steps = options.get("agents"), self.folder / "steps"
        self.server = PolicyServer(ACTIONS, OBSERVATIONS, port=0, record_to=steps, **options)
        policy = FunctionPolicy(lambda each: [each.values[0][:, :2].sum(1).astype(int) % 2])
        self.sample = threading.Thread(target=drive, args=(self.server, policy), daemon=True).start
        self.cleanup.callback(self.server.close)
        if is_sampled:
            self.sample()
        return self

    def serve_apart(self):
        """Starts a server that can be frozen and restarted."""
        self.server = self.cleanup.enter_context(ServerProcess(self.folder))
        self.cleanup.callback(self.server.stop)
        return self

    def client(self, variables=None, **options):
        driver = self.new_driver(**variables or {})
        driver("connect", **options if variables else {"address": self.server.address} | options)
        self.ledgers.append(Ledger(driver, self.agents))
        return self.ledgers[-1]


@contextmanager
def refused(start, text=""):
    """``start`` is the error's kind, and perhaps its code."""
    with pytest.raises(Refused, match=f"^{start}.*{text}"):
        yield


@scenario
def every_call(stage):
    client = stage.serve(reward_window=2).client()
    client.start(1, is_named=True)
    client.start(2, training_enabled=False)
    client.ask(1)
    client.pay(1, 1)
    client.pay(1, 0.1, info={"door": "öpen", "levels": [1, 2]})
    client.log(2, 2, logp=-0.5)
    client.ask_all([2, 1])
    client.log(1, 0)
    client.pay(1, 7, step=0)
    client.pay(2, -3e15)
    client.end(2, truncated=True)
    client.end(1)


@scenario
def many_agents(stage):
    client = stage.serve(agents=["a", "b", "c"]).client()
    client.start(1)
    assert client.ask(1) == {"a": 1, "b": 1, "c": 1}
    client.pay(1, {"a": 1, "b": 2}, info={"a": {"goal": True}})
    client.log(1, {"a": 2, "b": 0, "c": 1}, logp={"a": -1.0})
    with refused("InvalidCall unknown_agent", "'d'"):
        client.call("log_returns", 1, reward={"d": 1})
    client.pay(1, {"c": 5}, done={"a": True}, truncated={"b": True})
    assert client.ask(1, timeout_s=LONG_WAIT_S) == {"c": 1}
    client.pay(1, {"c": 1})
    client.end(1)


@scenario
def bad_calls_fail_at_once_and_change_nothing(stage):
    client = stage.serve().client()
    client.start(1, is_named=True)
    client.ask(1)
    client.pay(1, 1)
    seen, broken = client.seen(1), ["NaN", *client.seen(1)[1:]]
    for code, text, name, fields in [
        ("invalid_observation", "shape", "get_action", {"observation": [1]}),
        ("invalid_observation", "NaN", "get_action", {"observation": broken}),
        ("invalid_observation", "NaN", "end_episode", {"observation": broken}),
        ("invalid_action", "7", "log_action", {"observation": seen, "action": 7}),
        ("invalid_action", "", "log_action", dict(observation=seen, action=0, action_logp="NaN")),  # noqa: C408
        ("invalid_reward", "(NaN|nan)", "log_returns", {"reward": "NaN"}),
        ("invalid_reward", "", "log_returns", {"reward": 1e30}),
        ("invalid_reward", "step=5", "log_returns", {"reward": 1, "step": 5}),
        ("duplicate_episode", "", "start_episode", {}),
    ]:
        with refused(f"InvalidCall {code}", text):
            client.call(name, 1, **fields)
    client.end(1)
    with refused("UnknownEpisode episode_ended"):
        client.call("log_returns", 1, reward=1)
    with refused("UnknownEpisode unknown_episode"):
        client.driver("get_action", episode="never", observation=seen)


@scenario
def a_request_that_is_too_large_loses_no_reward(stage):
    client = stage.serve(limits={"message_bytes": 4000}).client()
    client.start(1)
    client.ask(1)
    client.pay(1, 3)
    with refused("InvalidCall"):
        client.call("get_action", 1, observation=[0.123456789] * 1000)
    client.end(1)


@scenario
def bytes_are_numbers_and_a_timeout_may_be_infinite(stage):
    client = stage.serve().client(timeout_s=1e300)
    for episode in range(5):
        client.play(episode, timeout_s=1e300)
    client.seen = lambda episode, seen=client.seen: {"bytes": seen(episode)}
    client.play(5)


@scenario
def the_address_and_the_token_come_from_the_environment(stage):
    address = stage.serve(token="sesame").server.address
    variables = {"EXTERNAL_ENV_ADDRESS": address, "EXTERNAL_ENV_TOKEN": "sesame"}
    stage.client(variables).play(1)
    client = stage.client(token="sesame")
    client.play(2)
    for options in {"token": "wrong"}, {"address": address}:  # The token is for that address only.
        with refused("Unauthorized unauthorized"):
            stage.client(variables, **options).start(3)
    with refused("ConfigurationError", "EXTERNAL_ENV_ADDRESS"):
        stage.client({"EXTERNAL_ENV_ADDRESS": ""})
    with refused("ConfigurationError", "Pass one like"):
        stage.client(address="ftp://127.0.0.1")


@scenario
def only_a_trusted_certificate_is_accepted(stage):
    pem = stage.folder / "both.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    pem.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    with refused("ConfigurationError", "not trusted"):
        stage.serve(tls=context).client().start(1)
    stage.client(ca_file=str(pem)).play(2)


@scenario
def cut_connections_lose_nothing_and_repeat_nothing(stage):
    rng = random.Random(0)
    proxy = Proxy(stage.serve().server.port, lambda is_reply: rng.random() < 0.15)
    client = stage.client(address=stage.cleanup.enter_context(proxy).address)
    for episode, options in zip(range(12), itertools.cycle([{}, {"timeout_s": LONG_WAIT_S}])):
        client.play(episode, 6, **options)
    assert proxy.num_cuts > 10


@scenario
def a_gateway_with_a_prefix_may_fail_now_and_then(stage):
    address, requests = stage.serve().server.address, itertools.count()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with opener.open(address + self.path.removeprefix("/policy"), body) as response:
                reply = response.read()
            turn = next(requests) % 5
            if turn == 1:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{")
            elif turn == 3:
                self.send_error(502)
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + reply)

    gateway = stage.cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Gateway))
    threading.Thread(target=gateway.serve_forever, daemon=True).start()
    stage.cleanup.callback(gateway.shutdown)
    through = {"address": f"http://127.0.0.1:{gateway.server_port}/policy"}
    if stage.new_driver.is_python:  # It has only the binary connection.
        with refused("ConfigurationError", "no path"):
            stage.client(**through)
        through = {}
    client = stage.client(**through)
    client.play(1, 6)
    client.play(2, 6, timeout_s=LONG_WAIT_S)


@scenario
def a_busy_server_is_waited_for(stage):
    port = stage.serve(is_sampled=False).server.port
    links = stage.cleanup.enter_context(Proxy(port, lambda is_reply: False))
    client = stage.client(address=links.address, retry_timeout_s=1.5)
    client.start(1)

    def sample_after_retries():
        wait_until(lambda: links.connections > 5)  # That takes longer than retry_timeout_s.
        stage.sample()

    threading.Thread(target=sample_after_retries, daemon=True).start()
    client.ask(1)
    client.end(1)


@scenario
def an_action_that_comes_late_is_not_stored(stage):
    client = stage.serve(is_sampled=False).client()
    client.start(1)
    with refused("ActionTimeout action_timeout"):
        client.ask(1, timeout_s=0.5)
    wait_until_queued(stage.server, 1)
    stage.sample()
    client.log(1, SAFE_ACTION)
    client.pay(1, 2)
    client.ask(1, timeout_s=LONG_WAIT_S)
    client.end(1)


@scenario
def a_frozen_server_gets_the_fallbacks_when_it_thaws(stage):
    client = stage.serve_apart().client(timeout_s=0.2)
    client.start(1)
    client.ask(1, timeout_s=LONG_WAIT_S)
    client.pay(1, 1)
    stage.server.freeze()
    for t in range(3):
        assert client.ask(1, fallback=SAFE_ACTION) == SAFE_ACTION
        client.pay(1, t)
    client.end(1)
    client.start(2)
    client.ask(2, fallback=SAFE_ACTION)
    stage.server.thaw()
    client.ask(2, timeout_s=LONG_WAIT_S)
    client.end(2)
    wait_until(lambda: len(recorded(stage.folder)) == 6)


@scenario
def a_fallback_needs_no_deadline_but_its_own(stage):
    client = stage.serve_apart().client()
    client.start(1)
    client.ask(1)
    stage.server.freeze()
    for t in range(2):
        assert client.ask(1, fallback=SAFE_ACTION, timeout_s=0.2) == SAFE_ACTION
        client.pay(1, t)
    stage.server.thaw()
    client.end(1)
    wait_until(lambda: len(recorded(stage.folder)) == 3)


@scenario
def a_frozen_server_is_unreachable_and_later_serves_again(stage):
    client = stage.serve_apart().client(retry_timeout_s=1)
    client.play(1)
    stage.server.freeze()
    with refused("ServerUnreachable server_unreachable"):
        client.play(2)
    stage.server.thaw()
    client.play(3)


@scenario
def a_restart_ends_the_open_episode_and_the_client_goes_on(stage):
    client = stage.serve_apart().client()
    client.start(1)
    for _ in range(3):
        client.ask(1)
        client.pay(1, 1)
    stage.server.stop()
    client.abandoned(1)
    restart = threading.Thread(target=stage.server.start)
    restart.start()
    with refused("UnknownEpisode"):
        client.ask(1)
    restart.join()
    client.play(2)


@scenario
def closing_truncates_the_open_episodes(stage):
    client = stage.serve().client()
    client.start(1)
    for _ in range(3):
        client.ask(1)
        client.pay(1, 1)
    client.driver("close")
    client.abandoned(1)
    wait_until(lambda: not stage.server._external_env.collector.episodes.open)
    with refused("EnvClosed env_closed"):
        client.driver("get_action", episode="any", observation=observation(1, 3))


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda each: each.__name__)
def test_scenario(play, new_driver, tmp_path):
    with ExitStack() as cleanup:
        play(stage := Stage(tmp_path, new_driver, cleanup))
    expected = sorted(step for ledger in stage.ledgers for step in ledger.steps)
    assert expected
    assert recorded(tmp_path) == expected
