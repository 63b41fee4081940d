"""Joins a Ray cluster, and shares out its free devices."""

import logging
import signal
import socket
import threading
from dataclasses import dataclass
from itertools import chain, zip_longest
from urllib.parse import urlsplit

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError, SettingsError, VlmError, summary
from vlm.devices.spec import CLUSTER_RESOURCES, parse_devices

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 10


@dataclass(frozen=True)
class Node:
    """A machine of the cluster, with its free resources."""

    id: str
    name: str
    free: dict[str, float]


@dataclass(frozen=True)
class Share:
    """What one replica takes of one node."""

    node: Node
    kind: str
    amount: int  # cards, or cores


def connect(settings: Settings) -> str:
    """Joins the cluster, and returns the kind of device to use."""
    specs = parse_devices(settings.devices)
    if len(specs) > 1 or ":" in settings.devices or specs[0].kind not in ("auto", *CLUSTER_RESOURCES):
        raise SettingsError("With ray_address, devices is auto, cuda, npu or cpu. dp_size says how many to use.")
    _join(settings.ray_address or "")
    wanted, nodes = specs[0].kind, free_nodes()
    for kind, resource in CLUSTER_RESOURCES.items():
        if wanted in ("auto", kind) and kind != "cpu" and any(node.free.get(resource) for node in nodes):
            return kind
    missing = f"The Ray cluster has no free {'accelerator' if wanted == 'auto' else wanted + ' device'}"
    if wanted != "cpu" and not settings.cpu_fallback:
        raise DeviceError(f"{missing}.")
    if wanted not in ("auto", "cpu"):
        logger.warning("%s. Running on its CPUs (--no-cpu-fallback stops instead).", missing)
    return "cpu"


def _join(address: str) -> None:
    try:
        import ray
    except ImportError:
        raise SettingsError("ray_address needs Ray. Run: pip install ray") from None
    if ray.is_initialized():  # by the user's script, or by an earlier engine
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            _probe(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        raise VlmError(f"Cannot join the Ray cluster at {address}: {summary(error)}.") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's would change the exit code


def _probe(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise SettingsError(f"ray_address must be HOST:PORT, ray://HOST:PORT or auto, not '{address}'.")
    socket.create_connection((host, port), _PROBE_SECONDS).close()


def free_nodes() -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node

    # A ray:// client is not told what is in use.
    free = None if ray.util.client.ray.is_connected() else available_resources_per_node()
    return [
        Node(node["NodeID"], node["NodeName"], node["Resources"] if free is None else free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def share_out(nodes: list[Node], kind: str, settings: Settings) -> list[Share]:
    """Returns each replica's share of a node. Unless dp_size says, each card has one, or each node's cores."""
    resource, ranks, wanted = CLUSTER_RESOURCES[kind], settings.tensor_parallel_size or 1, settings.dp_size
    nodes = [node for node in nodes if node.free.get(resource, 0) >= 1]
    by_node = []
    for node in nodes:
        free, each = int(node.free[resource]), ranks
        if kind == "cpu":
            each *= settings.threads or max(1, free // ranks // -(-(wanted or 1) // len(nodes)))
        by_node.append([Share(node, kind, each)] * (free // each))
    shares = [share for share in chain.from_iterable(zip_longest(*by_node)) if share]
    if len(shares) < (wanted or 1):
        raise DeviceError(
            f"The Ray cluster's free {resource}s hold {len(shares)} copies of the model, and {wanted or 1} must fit. "
            "Lower dp_size, tensor_parallel_size or threads, or add nodes."
        )
    return shares[:wanted]
