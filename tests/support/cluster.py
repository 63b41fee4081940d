"""A real Ray cluster of two one-core nodes, on loopback."""

import os
import secrets
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

# Ray reads these when it is first imported.
os.environ |= {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    "RAY_health_check_period_ms": "500",
}


class Cluster:
    def __init__(self, folder):
        from ray import cluster_utils

        # Without this file, Ray asks the cloud providers' metadata services where it runs, even with statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        self._folder, self._ray, self.nodes = folder, cluster_utils.Cluster(), []

    @property
    def address(self):
        return self._ray.address

    def add_node(self):
        head = {} if self.nodes else {"include_dashboard": False}
        with patch.dict(os.environ, HOME=self._folder, RAY_TMPDIR=self._folder):
            self.nodes.append(self._ray.add_node(num_cpus=1, node_ip_address="127.0.0.1", **head))

    def processes(self, node):
        running = (psutil.Process(entry.pid) for _, entry in node.live_processes())
        return [process for parent in running for process in (parent, *parent.children(recursive=True))]

    def replicas_on(self, node):
        return [process for process in self.processes(node) if "ray::Actor" in process.name()]

    def kill(self, node):
        children = node.live_processes()
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for _, child in children:
            child.wait()


@contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cluster = Cluster(folder)
        try:
            cluster.add_node()
            cluster.add_node()
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                cluster.kill(node)
