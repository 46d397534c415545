"""Makes the calls that it reads, one a line. tests/clients/driving.py describes the lines."""

import json
import math
import ssl
import sys

import numpy as np

from external_env import ActionTimeout, ExternalEnvError, PolicyClient

KINDS = "UnknownEpisode InvalidCall Unauthorized ConfigurationError ActionTimeout ServerUnreachable"


def revived(value):
    if isinstance(value, list):
        return list(map(revived, value))
    if isinstance(value, dict):
        own = {key: revived(each) for key, each in value.items()}
        return np.array(own["bytes"], np.uint8) if "bytes" in own else own
    return math.nan if value == "NaN" else value


def connect(address=None, ca_file=None, timeout_s=None, **options):
    tls = ca_file and ssl.create_default_context(cafile=ca_file)
    timeout_s = timeout_s and (math.inf if timeout_s > 1e9 else timeout_s)
    return PolicyClient(address, tls=tls, timeout_s=timeout_s, **options)


def make_call(client, call, episode=None, **line):
    if call == "get_action" and (fallback := line.pop("fallback", None)) is not None:
        try:
            return client.get_action(episode, **line)
        except ActionTimeout:
            client.log_action(episode, line["observation"], fallback)
            return fallback
    if call == "get_actions":
        asked = dict(zip(line.pop("episodes"), line.pop("observations"), strict=True))
        return list(client.get_actions(asked, **line).values())
    if call == "log_returns":
        line["multiagent_done_dict"] = line.pop("done", None)
        line["truncated_dict"] = line.pop("truncated", None)
    if call == "play":
        episode, observation = client.start_episode(), np.array(line["observation"], np.float32)
        for _ in range(line["steps"]):
            client.get_action(episode, observation)
            client.log_returns(episode, 1.0)
        return client.end_episode(episode, observation)
    return client.close() if call == "close" else getattr(client, call)(episode, **line)


def main():
    client = None
    for line in map(revived, map(json.loads, sys.stdin)):
        try:
            if line["call"] == "connect":
                client, answer = connect(**{k: v for k, v in line.items() if k != "call"}), {}
            else:
                answer = {"result": make_call(client, **line)}
        except ExternalEnvError as error:
            names = [each.__name__ for each in type(error).__mro__]
            kind = next((name for name in names if name in KINDS.split()), names[0])
            answer = {"kind": kind, "code": error.code, "message": str(error)}
        print(json.dumps(answer, default=lambda value: value.tolist()), flush=True)


if __name__ == "__main__":
    main()
