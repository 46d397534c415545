import ipaddress
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from external_env import rllib
from tests.helpers import gcs_server


@pytest.mark.slow
def test_your_code_sees_its_usual_home_and_nothing_is_written_there(tmp_path):
    code = """
import os, ray
from external_env.rllib import PGConfig, private_ray
before = dict(os.environ)
for _ in range(2):
    with private_ray():
        assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == before["HOME"]
        assert os.environ["HOME"] == before["HOME"]
        assert {name for name in os.environ if "TOKEN" in name or "OSX" in name} <= set(before)
        PGConfig().environment("CartPole-v1").build_algo().stop()
    assert not ray.is_initialized()
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True
    )
    assert list(tmp_path.iterdir()) == []


def test_the_daemons_listen_on_loopback_and_have_no_reason_to_ask_the_cloud(private_ray):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    sockets = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Another test's actor, on its way out.
            sockets += process.net_connections()
    hosts = {ipaddress.ip_address(socket.laddr.ip) for socket in sockets}
    assert {(getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts} == {True}
    assert Path(gcs_server().environ()["HOME"], "ray_bootstrap_config.yaml").exists()


def test_a_runner_has_the_priority_of_the_simulator_that_calls_it(private_ray):
    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)


def test_a_running_ray_is_used_and_left_running(private_ray):
    reference = ray.put("still here")
    with rllib.private_ray():
        assert ray.get(reference) == "still here"
    assert ray.get(reference) == "still here"
