import json
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import msgspec
import pytest
from gymnasium import spaces

from external_env import PolicyClient, PolicyServer, ServingFinished
from external_env.rllib.pg.learner import PGTorchRLModule
from external_env.rllib.runners.sampling import sampling_of
from external_env.testing import Rig
from tests.helpers import LONG_WAIT_S, NUMBER
from tests.net.process import ACTIONS, OBSERVATIONS, ServerProcess


def wait_until_delivered(client):
    """A local client sends its ended episodes in the background."""
    if (backend := client._external_env.backend) is not None:
        backend.sender.wait_until_delivered()


class Served:
    """A server on a free port, with a runner that samples it until it is closed."""

    def __init__(self, cleanup, action_space, observation_space, rig_options, samples, **options):
        self.server = PolicyServer(action_space, observation_space, **{"port": 0} | options)
        self.rig = cleanup.enter_context(
            Rig(self.server, **{"policy": PGTorchRLModule} | rig_options)
        )
        self._cleanup, self.batches, self._local_clients = cleanup, [], []
        self._trainer = threading.Thread(target=self._sample, daemon=True)
        if samples:
            self._trainer.start()
            cleanup.callback(self.steps)

    def client(self, mode="remote", address=None, **options):
        client = PolicyClient(address or self.server.address, mode, **options)
        self._local_clients += [client] * (mode == "local")
        return self._cleanup.enter_context(client)

    def http(self, path, body=None, method="POST", **headers):
        with closing(HTTPConnection("127.0.0.1", self.server.port, timeout=LONG_WAIT_S)) as link:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            link.request(method, path, data, {k.replace("_", "-"): v for k, v in headers.items()})
            response = link.getresponse()
            is_json = "json" in response.headers["Content-Type"]
            return response.status, json.load(response) if is_json else response.read().decode()

    def steps(self):
        """Closes the server, and returns all that the learner got."""
        for client in self._local_clients:
            wait_until_delivered(client)
        self.server.close()
        self._trainer.join(LONG_WAIT_S)
        return [step for batch in self.batches for step in batch]

    def _sample(self):
        try:
            while True:
                self.batches.append(self.rig.sample())
        except ServingFinished:
            pass


@pytest.fixture
def serve():
    with ExitStack() as cleanup:

        def start(action_space=None, observation_space=NUMBER, rig=None, samples=True, **options):
            action_space = spaces.Discrete(4) if action_space is None else action_space
            return Served(cleanup, action_space, observation_space, rig or {}, samples, **options)

        yield start


@pytest.fixture(params=["remote", "local"])
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def exported_policy():
    """A real runner's policy for the spaces of ``ServerProcess``, as it goes over the wire."""
    with Rig(PolicyServer(ACTIONS, OBSERVATIONS, port=0), policy=PGTorchRLModule) as rig:
        return msgspec.msgpack.encode(sampling_of(rig.runner).export_policy().to_builtins())


@pytest.fixture
def server_process(tmp_path, exported_policy):
    (tmp_path / "policy").write_bytes(exported_policy)
    with ServerProcess(tmp_path) as server:
        yield server
