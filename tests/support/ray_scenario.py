"""Serves two replicas on a Ray cluster of two nodes, kills one's worker, and removes the other's
node. The model comes from a mock hub that only the launcher knows of, and is updated meanwhile.

`tests/e2e/test_ray.py` runs this as a program. Run it no other way: only loopback may be in reach.
"""

import os
import signal
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import psutil
import pytest
from ray._private.node import Node
from ray.cluster_utils import Cluster

from headrace import StartupError, launch
from tests.support import scaling
from tests.support.mock_hub import OLD_COMMIT, MockHub


def node_of(pid, nodes):
    """Returns the Ray node whose raylet is an ancestor of the process."""
    ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
    return next(node for node in nodes if node.all_processes["raylet"][0].process.pid in ancestors)


def main(model, hub, cache):
    Node.start_api_server = lambda *args, **options: None  # It would call metadata addresses.
    options = {"num_cpus": 2, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    head = {"include_dashboard": False, "no_monitor": True}  # The monitor is Ray's autoscaler.
    ray = Cluster(initialize_head=True, head_node_args=options | head)
    try:
        second = ray.add_node(**options)
        os.environ["RAY_ADDRESS"] = ray.address
        flags = scaling.FLAGS | {"distributed_executor_backend": "ray"}
        # Ray is running already, so its actors do not inherit these.
        os.environ |= hub.variables(cache) | {"HF_TOKEN": "sesame", "NCCL_DEBUG_FILE": "${A}$HOME"}
        with launch("org/gated", **flags) as cluster:
            hub.commits["main"] = OLD_COMMIT  # The restarts below must stay with the first commit.
            status = scaling.status_of(cluster)
            worker_nodes = [
                node_of(scaling.pid_of(status, n, "worker"), [ray.head_node, second])
                for n in (0, 1)
            ]
            assert worker_nodes[0] is not worker_nodes[1]
            worker = psutil.Process(scaling.pid_of(status, 0, "worker"))
            assert worker.environ()["NCCL_DEBUG_FILE"] == "${A}$HOME"
            scheduler = psutil.Process(scaling.pid_of(status, 0, "scheduler"))
            [step_address] = (
                each.laddr for each in scheduler.net_connections() if each.status == "LISTEN"
            )
            socket.create_connection(step_address).close()  # A stray connection must be harmless.

            scaling.assert_conversations_stay_and_load_is_even(cluster)
            # A node with a cache of its own would have to download all, which takes the token.
            [settings] = Path(cache).rglob("generation_config.json")
            settings.resolve().unlink()
            kept, lost = worker_nodes.index(ray.head_node), worker_nodes.index(second)
            scaling.assert_no_token_is_lost(
                cluster,
                kept,
                lambda now: os.kill(scaling.pid_of(now, kept, "worker"), signal.SIGKILL),
            )
            scaling.assert_no_token_is_lost(cluster, lost, lambda _: ray.remove_node(second))
            status = scaling.status_of(cluster, scaling.all_ready)
            assert node_of(scaling.pid_of(status, lost, "worker"), [ray.head_node])
            assert settings.exists()
            processes = [psutil.Process(each["pid"]) for each in status["processes"]]
        assert not any(each.status() != "zombie" for each in psutil.wait_procs(processes, 10)[1])

        os.environ["HEADRACE_STARTUP_TIMEOUT"] = "1"
        with pytest.raises(StartupError, match="Ray has no room for 3 replicas"):
            launch(model, **flags | {"data_parallel_size": 3})
    finally:
        ray.shutdown()


if __name__ == "__main__":
    files = {path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}
    with MockHub({"org/gated": files}) as hub, TemporaryDirectory() as cache:
        main(sys.argv[1], hub, cache)
