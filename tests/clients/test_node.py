"""The Node client against a real server."""

import json
import subprocess

import pytest

from tests.helpers import LONG_WAIT_S, transitions, wait_until_queued
from tests.net.process import ROOT

pytestmark = pytest.mark.toolchain


def node(address, program, **options):
    """Runs a program that has a ``client``, and returns what it prints as JSON."""
    opening = f"""
        import {{ PolicyClient }} from "{(ROOT / "clients/node/client.js").as_uri()}";
        const client = new PolicyClient("{address}", {json.dumps(options)});
    """
    command = ["node", "--input-type=module", "-e", f"{opening}{program}; await client.close();"]
    output = subprocess.check_output(command, timeout=2 * LONG_WAIT_S)
    return json.loads(output or "null")


def test_300_episodes_at_once_are_all_served(serve, in_thread):
    served = serve(samples=False)
    program = """await Promise.all([...Array(300).keys()].map(async (n) => {
        const episode = await client.startEpisode();
        await client.getAction(episode, [n]);
        await client.endEpisode(episode, [n + 1]);
    }))"""
    running = in_thread(node, served.server.address, program)
    wait_until_queued(served.server, 256)
    served._trainer.start()
    running.result(2 * LONG_WAIT_S)
    assert sorted(transitions(served.steps())) == [(n, 0, n + 1) for n in range(300)]
