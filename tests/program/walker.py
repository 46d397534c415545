"""A program on the standard library alone, which starts quickly. A walker follows a target.

Its first argument, or ``fault`` in its env config, makes it fail or make a mistake.
"""

import http.client
import itertools
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time

POSITIONS = {"type": "Box", "low": -20, "high": 20, "shape": [2]}
SPACES = {"observation_space": POSITIONS, "action_space": {"type": "Discrete", "n": 3}}
TEAM = SPACES | {"agents": ["a", "b"]}
STEPS = 10


def command(fault=""):
    return shlex.join([sys.executable, "-I", "-S", __file__, *fault.split()])


class Server:
    def __init__(self):
        address = os.environ["EXTERNAL_ENV_ADDRESS"].removeprefix("http://")
        self.link = http.client.HTTPConnection(address)
        token = os.environ["EXTERNAL_ENV_TOKEN"]
        self.headers = {"Authorization": f"Bearer {token}", "X-Client": token[::-1]}

    def __call__(self, name, **fields):
        self.link.request("POST", f"/v1/{name}", json.dumps(fields).encode(), self.headers)
        outcome = json.load(self.link.getresponse())
        if "error" in outcome:
            sys.exit(outcome["error"]["message"])
        return outcome.get("result")


def fail(fault, call, episode):
    if fault == "crashes":
        print("the pump has jammed", os.environ["EXTERNAL_ENV_TOKEN"])  # It is never flushed.
        os._exit(7)
    if fault == "gives-up":
        sys.exit()
    if fault == "pays-after-abandoning":
        calls = [{"call": "abandon_episode"}, {"call": "log_returns", "reward": 1000}]
        call("calls", calls=[each | {"episode_id": episode} for each in calls])
        sys.exit()
    if fault == "unwinds":
        call("abandon_episode", episode_id=episode)
        sys.exit("the pump has jammed")
    if fault == "hangs":
        print("waiting for a lock", flush=True)
        signal.pause()
    if fault == "sends-null":
        call("get_action", episode_id=episode, observation=[0, None])


def play(call, rng, fault, info):
    agents = ["a", "b"] if fault.startswith("team") else [None]
    states = {agent: [rng.uniform(-3, 3), rng.uniform(-3, 3)] for agent in agents}
    episode = call("start_episode")

    def sent(by_agent):
        return by_agent.get(None, by_agent)

    for t in range(STEPS):
        if t == 5:
            fail(fault, call, episode)
        seen = {"episode_id": episode, "observation": sent(states)}
        if fault == "falls-back":
            call("get_action", **seen, provisional=True)
        if fault in ("idles", "follows") or (fault == "falls-back" and t % 3 == 0):
            actions = {a: 1 if fault == "idles" else 2 * (x < to) for a, (x, to) in states.items()}
            call("log_action", **seen, action=sent(actions))
        else:
            actions = call("get_action", **seen)
            actions = actions if agents[0] else {None: actions}
        for agent, state in states.items():
            if not (fault == "ignores-actions" or (fault, agent) == ("team-ignores-b", "b")):
                state[0] += actions[agent] - 1
            state[1] += rng.uniform(-0.3, 0.3)
        if fault != "pays-nothing":
            rewards = {agent: -abs(x - target) for agent, (x, target) in states.items()}
            infos = dict.fromkeys(agents, info)
            call("log_returns", episode_id=episode, reward=sent(rewards), info=sent(infos))
    call("end_episode", episode_id=episode, observation=sent(states), truncated=True)


def main():
    config, seed = json.loads(os.environ["EXTERNAL_ENV_CONFIG"]), os.environ["EXTERNAL_ENV_SEED"]
    fault = config.get("fault", "".join(sys.argv[1:2]))
    if fault == "never-connects":
        print("reading the map", flush=True)
        signal.pause()
    if fault == "does-nothing":
        return
    if fault == "clings":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for is_apart in False, True:
            subprocess.Popen(["sleep", "600"], start_new_session=is_apart)
    call, rng = Server(), random.Random(int(seed))
    info = {"seed": int(seed), "config": config, "words": sys.argv[2:], "pid": os.getpid()}
    try:
        for _ in range(1) if fault == "plays-once" else itertools.count():
            play(call, rng, fault, info)
    finally:
        if fault == "clings":
            time.sleep(600)


if __name__ == "__main__":
    main()
