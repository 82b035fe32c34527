import shutil
import subprocess
import sys

import ep_two_nodes
import pytest
import torch
from ep_ranks import PATIENCE_S, SHARED, run_ranks

from tercet.ep._reference import relative_error

NAMESPACE = ("unshare", "--map-root-user", "--net")
ROW_BYTES = 512 * 4


def test_two_torchrun_nodes_match_one_and_a_token_crosses_once(tmp_path):
    probe = [*NAMESPACE, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("network namespaces and veth cables cannot be made here")
    command = [*NAMESPACE, sys.executable, ep_two_nodes.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    nodes, flat = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(4)), strict=True)

    for run, alone in zip(nodes, run_ranks(4, SHARED, ep_two_nodes.train), strict=True):
        assert (run["transport"], alone["transport"]) == ("nodes", "shared")
        for got, expected in zip(run["results"], alone["results"], strict=True):
            assert relative_error(got, expected.double()) < 1e-6
    # Each pass sends a token once, and brings one sum back.
    assert sum(run["counted"]["rows"] for run in nodes) == 4 * ROW_BYTES * sum(run["leavers"] for run in nodes)
    counted = sum(sum(run["counted"].values()) for run in nodes)
    metered, flat_metered = (runs[0]["metered"] + runs[2]["metered"] for runs in (nodes, flat))
    assert 0.99 * counted < metered < 1.1 * counted  # headers are extra, and greetings within a node stay off the cable
    assert metered < 0.75 * flat_metered
