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


def test_rewards_in_a_map_arrive_and_an_undefined_one_is_refused(serve):
    served = serve(agents=["a"])
    program = """const episode = await client.startEpisode();
        await client.getAction(episode, { a: [0] });
        await client.logReturns(episode, new Map([["a", 2]]));
        const error = await client.logReturns(episode, { a: undefined }).catch((each) => each);
        await client.endEpisode(episode, { a: [1] });
        console.log(JSON.stringify(error.code))"""
    assert node(served.server.address, program) == "invalid_reward"
    assert transitions(served.steps()) == [(0, 2, 1)]
