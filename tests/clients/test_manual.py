"""What the author of a client relies on, besides the calls."""

import math
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import onnxruntime
import pytest
from ruamel.yaml import YAML

from external_env import Policy
from external_env.net._wire import protocol as wire
from external_env.net._wire.sockets import keep_alive
from tests.helpers import assert_one_line

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()


def test_the_page_lists_every_field_of_every_call():
    table, listed = PAGE.partition("## Calls")[2].partition("\n## ")[0], {}
    for call, field in re.findall(r"^\| ?`?(\w*)`? \| `(\w+)`", table, re.M):
        listed.setdefault(call or next(reversed(listed)), set()).add(field)
    assert listed == {
        name: {each.name for each in msgspec.structs.fields(kind)}
        for name, kind in wire.CALLS.items()
    }


def test_a_null_is_named(serve):
    served = serve()
    episode = {"episode_id": served.http("/v1/start_episode")[1]["result"]}
    _, outcome = served.http("/v1/get_action", episode | {"observation": [None]})
    assert "observation[0] is null" in outcome["error"]["message"]
    _, outcome = served.http("/v1/log_returns", episode | {"reward": None})
    assert "NaN and infinity as null" in outcome["error"]["message"]


def test_a_vanished_peer_is_noticed_with_the_options_of_macos(monkeypatch):
    monkeypatch.delattr(socket, "TCP_KEEPIDLE", raising=False)
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", 0x10, raising=False)
    keep_alive(sock := mock.Mock())
    sock.setsockopt.assert_any_call(socket.IPPROTO_TCP, 0x10, 20)


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["run-v3-ppo-new", "checkpoint-v1-sac-new"])
def test_the_exported_file_answers_nan_with_no_action(tmp_path, sample):
    shutil.unpack_archive(Path(__file__).parents[1] / f"samples/{sample}.zip", tmp_path / "run")
    (policy := Policy.load(tmp_path / "run")).export(tmp_path / "policy.onnx")
    rows = np.zeros((3, *policy.observation_space.shape), policy.observation_space.dtype)
    rows[1:, 0] = math.nan, math.inf
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actions, outputs = session.run(["action", "distribution"], {"observation": rows})
    assert [policy.action_space.contains(each) for each in actions] == [True, False, False]
    assert np.isnan(outputs).all(axis=1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("language", "client"),
    [("cpp", "external_env.hpp"), ("csharp", "PolicyClient.cs"), ("node", "client.js")],
)
def test_a_new_project_has_its_client_and_its_ci_job(command, tmp_path, language, client):
    assert "sh ci.sh" in command("new", "house", "--language", language).stdout
    assert (tmp_path / "house/client" / client).is_file()
    workflow = YAML(typ="safe").load(tmp_path / "house/.github/workflows/ci.yml")
    assert {"run": "sh ci.sh"} in workflow["jobs"]["test"]["steps"]


def test_a_kind_of_python_project_is_refused_in_another_language(command):
    assert_one_line(
        command("new", "house", "--language", "cpp", "--kind", "multi"), "is for Python"
    )
