"""Many runners and aggregators, on two Ray nodes that both listen on loopback."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from external_env.rllib import recipe

RUNNERS, FRAGMENT = 4, recipe("appo").rollout_fragment_length


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.extended
def test_appo_learns_on_two_nodes_and_outlives_a_runner(tmp_path, learning_seed):
    # As private_ray does, which starts one node only.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    private = {
        "HOME": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    command = [sys.executable, Path(__file__).with_name("cluster_run.py"), tmp_path, learning_seed]
    # The cluster leaves its address in RAY_TMPDIR, where every other private_ray would find it.
    with tempfile.TemporaryDirectory() as short_enough_for_sockets:
        private["RAY_TMPDIR"] = short_enough_for_sockets
        subprocess.run(list(map(str, command)), env=os.environ | private, check=True)
    before, after = json.loads((tmp_path / "outcome.json").read_text())
    print(before, after)
    (pids, nodes, versions), (later_pids, _, later_versions) = (
        zip(*each["runners"], strict=True) for each in (before, after)
    )
    assert len(set(nodes)) == 2
    assert len(set(later_pids) - set(pids)) == 1
    assert min(later_versions) > max(versions)
    assert after["mean_return"] >= 80

    # Each loop is at most one step ahead: the one whose next observation is waiting.
    assert 0 <= before["produced"] - before["counted"] - before["in_flight"] <= RUNNERS
    lost = after["produced"] - after["counted"] - after["in_flight"] - before["in_flight"]
    assert 0 <= lost <= RUNNERS + 1 + 2 * FRAGMENT
