import json
import subprocess

import pytest

from tests.support.cluster import two_nodes
from tests.support.helpers import VLM, noise, run_process, wait_until
from tests.support.server import serving
from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError
from vlm.launch.cluster.nodes import Node, share_out

NODES = [Node("a", "a", {"CPU": 16, "GPU": 4}), Node("b", "b", {"CPU": 8, "GPU": 3}), Node("head", "head", {})]


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("cuda", {}, "a1 b1 a1 b1 a1 b1 a1"),
        ("cuda", {"tensor_parallel_size": 2}, "a2 b2 a2"),
        ("cuda", {"dp_size": 3}, "a1 b1 a1"),
        ("cpu", {}, "a16 b8"),
        ("cpu", {"dp_size": 4}, "a8 b4 a8 b4"),
        ("cpu", {"threads": 6}, "a6 b6 a6"),
    ],
)
def test_how_a_cluster_is_shared_out(kind, settings, expected):
    assert [
        f"{share.node.id}{share.amount}" for share in share_out(NODES, kind, Settings(**settings))
    ] == expected.split()


def test_what_cannot_be_placed(cli, tiny_text):
    with pytest.raises(DeviceError, match="hold 1 copies"):
        share_out(NODES, "cuda", Settings(tensor_parallel_size=4, dp_size=2))
    assert "must be HOST:PORT" in cli("generate", "Hi", "-m", tiny_text, "--ray-address", "local").err
    assert "dp_size says" in cli("generate", "Hi", "-m", tiny_text, "--ray-address", "auto", "-d", "cuda:1").err


@pytest.fixture
def cluster():
    with two_nodes() as started:
        yield started


def test_losing_a_node_loses_no_row(cli, cluster, tiny_qwen, tmp_path):
    def rows(name):
        return [row | {"usage": None} for row in map(json.loads, (tmp_path / name).read_bytes().splitlines())]

    (tmp_path / "photos").mkdir()
    for seed in range(200):
        noise(seed).save(tmp_path / f"photos/{seed}.png")
    flags = [
        "generate",
        "-m",
        tiny_qwen,
        "--input",
        tmp_path / "photos",
        "--regex",
        "[a-z ]{60}",
        "--temperature",
        "1",
        "--seed",
        "1",
    ]
    assert cli(*flags, "--output", tmp_path / "calm.jsonl").code == 0
    output = tmp_path / "out.jsonl"
    command = [VLM, *flags, "--output", output, "--ray-address", cluster.address, "--max-seqs-per-batch", "4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        wait_until(
            lambda: process.poll() is not None or (output.exists() and output.read_bytes().count(b"\n") > 30), 300
        )
        assert [len(cluster.replicas_on(node)) for node in cluster.nodes] == [1, 1]
        sockets = (s for node in cluster.nodes for p in cluster.processes(node) for s in p.net_connections("tcp"))
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1", "::1"}
        cluster.kill(cluster.nodes[1])
        out, log = process.communicate()
    assert (process.returncode, out, "restarts when a node has room" in log) == (0, "", True), log
    assert rows("out.jsonl") == rows("calm.jsonl")
    wait_until(lambda: not cluster.replicas_on(cluster.nodes[0]))
    for more in (["--devices", "cuda", "--no-cpu-fallback"], ["--dp-size", "2"]):
        assert (
            run_process(VLM, "generate", "Hi", "-m", tiny_qwen, "--ray-address", cluster.address, *more).returncode == 3
        )


@pytest.mark.full
def test_a_server_takes_up_a_node_that_replaces_a_lost_one(cluster, tiny_qwen):
    with serving(tiny_qwen, "--ray-address", cluster.address) as server:

        def answer():
            return server.chat(noise(0), "What?", max_tokens=5).choices[0].message.content

        expected, engines = answer(), server.http.get("/vlm/engine").json()["engines"]
        assert len(engines) == 2
        cluster.kill(cluster.nodes[1])
        assert [answer() for _ in range(4)] == [expected] * 4
        cluster.add_node()
        wait_until(lambda: cluster.replicas_on(cluster.nodes[2]), 120)
        cluster.replicas_on(cluster.nodes[0])[0].kill()
        assert (answer(), server.http.get("/health").status_code) == (expected, 200)
