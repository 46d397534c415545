"""A recording server in a process of its own, which a test can freeze, stop, kill and restart."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
from gymnasium import spaces

ROOT = Path(__file__).parents[2]
OBSERVATIONS = spaces.Box(-np.inf, np.inf, (64,))
# The server chooses 0 or 1, so with remote inference this action can only have been logged.
ACTIONS, SAFE_ACTION = spaces.Discrete(3), 2


def observation(episode, t):
    values = np.zeros(64, np.float32)
    values[:2] = episode, t
    return values


def read(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, None, 60) as reply:
        return reply.read().decode()


class ServerProcess:
    """While the file ``full`` exists in its folder, the server finds the disk full."""

    def __init__(self, folder, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.address = folder, f"http://127.0.0.1:{self.port}"
        self._options = options | {"port": self.port}
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def start(self):
        command = [sys.executable, "-m", __name__, self.folder, json.dumps(self._options)]
        self.process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline() == "listening\n"

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, number=signal.SIGTERM):
        """After SIGTERM, returns how many steps were recorded, sampled and left waiting."""
        if self.process.returncode is None:
            self.process.send_signal(number)
            output, _ = self.process.communicate()
            return json.loads(output) if number == signal.SIGTERM else None
        return None

    def metric(self, name):
        lines = read(f"{self.address}/metrics").splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines)[f"external_env_{name}"])

    def steps(self):
        """Returns the recording as (episode, t, action, reward, next t, is terminated)."""
        import pyarrow.parquet

        rows = [
            row
            for file in sorted((self.folder / "steps").glob("*.parquet"))
            for row in pyarrow.parquet.read_table(file).to_pylist()
        ]
        return [
            (*r["obs"][:2], r["actions"], r["rewards"], r["new_obs"][1], r["terminateds"])
            for r in rows
        ]


def stored_runner(file):
    """Stands in for RLlib's runner, whose import would take most of each restart."""
    import msgspec

    from external_env._inference.actor import ExportedPolicy
    from external_env.net.trainer import Runner

    return Runner(lambda: ExportedPolicy.from_builtins(msgspec.msgpack.decode(file.read_bytes())))


def main(folder, options):
    from external_env import PolicyServer, ServingFinished
    from external_env._core.batching import BatchRules, BatchSize, Unit
    from external_env._core.policy import FunctionPolicy
    from external_env._core.sampler import Sampler
    from external_env.env import state_of

    def fsync_unless_full(descriptor, fsync=os.fsync):
        if (folder / "full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    os.fsync, rng, sampled = fsync_unless_full, np.random.default_rng(0), 0
    server = PolicyServer(
        ACTIONS, OBSERVATIONS, record_to=folder / "steps", record_every_s=0.1, **options
    )
    state = state_of(server)
    policy = FunctionPolicy(lambda each: [rng.integers(2, size=len(each.episode_ids))])
    sampler = Sampler(state.collector, policy, BatchRules())
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=state.shut_down).start())
    state.server.meet_runner(stored_runner(folder / "policy"))
    print("listening", flush=True)
    with suppress(ServingFinished):
        while True:
            sampled += sum(part.length for part in sampler.sample(BatchSize(50, Unit.STEPS)))
    state.shut_down()
    recording = state.collector.recording
    print(
        json.dumps(
            {"sampled": sampled, "recorded": recording.steps_written, "problem": recording.problem}
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
