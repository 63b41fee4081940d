"""A real Ray cluster of two one-core nodes, on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.helpers import wait_until

VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    "RAY_health_check_period_ms": "500",
}


class Cluster:
    def __init__(self, folder):
        # Without this file, Ray asks the cloud providers' metadata services where it runs, even with statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.address, self.nodes = folder, f"127.0.0.1:{self.port}", []

    def add_node(self):
        head = [
            "--head",
            f"--port={self.port}",
            "--include-dashboard=false",
            "--disable-usage-stats",
            f"--temp-dir={self.folder}",
        ]
        first = 20000 + 1000 * len(self.nodes)
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", "--num-gpus=0"]
        command += ["--object-store-memory=100000000", f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
        command += [f"--address={self.address}"] if self.nodes else head
        log = Path(self.folder, f"node{len(self.nodes)}.log")
        with log.open("w") as file:
            variables = os.environ | VARIABLES | {"HOME": self.folder, "PYTHONUNBUFFERED": "1"}
            self.nodes.append(
                node := subprocess.Popen(command, stdout=file, stderr=file, env=variables, cwd=self.folder)
            )
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None, 180)
        assert node.poll() is None, log.read_text()

    def replicas_on(self, node):
        return [child for child in psutil.Process(node.pid).children(recursive=True) if "ray::Actor" in child.name()]

    def kill(self, node):
        if node.poll() is None:
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()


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
