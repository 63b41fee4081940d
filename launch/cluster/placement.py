"""Places replicas on a Ray cluster. One whose node is lost starts again wherever there is room."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from vlm.configs.settings import Settings
from vlm.devices.select import KINDS
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.launch.cluster.link import RayLink
from vlm.launch.cluster.nodes import Share, free_nodes, share_out
from vlm.launch.placement import Placement, ReplicaSlot
from vlm.launch.replica import OnReport, Replica, SupervisedReplica
from vlm.models.loader import ModelLoader


def _on_any_node(name: str) -> str:
    return str(Path(name).expanduser().absolute()) if Path(name).expanduser().is_dir() else name


class OnRay(Placement):
    """Gives each replica a share of one node."""

    in_process = uses_host_cores = False

    def __init__(self, settings: Settings, kind: str) -> None:
        self.settings, self._kind = settings.for_device(kind), kind
        self._shares: list[Share] = []

    def plan(self, loader: ModelLoader) -> list[ReplicaSlot]:
        # Every node must load the very commit whose tokenizer the driver has.
        self._revision = loader.files.revision
        self._shares, self._warned = self._shares or share_out(free_nodes(), self._kind, self.settings), set[str]()
        sequences = self.settings.max_seqs_per_batch or KINDS[self._kind].limits.sequences
        return [ReplicaSlot(f"{self._kind} of {share.node.name}", sequences) for share in self._shares]

    def start(self, index: int, grammars: GrammarCompiler, on_report: OnReport) -> Replica:
        share, given = self._shares[index], self.settings
        ranks = given.tensor_parallel_size or 1
        settings = replace(
            given.with_adapters_at(_on_any_node),
            model=_on_any_node(given.model),
            tokenizer=given.tokenizer and _on_any_node(given.tokenizer),
            revision=self._revision,
            chat_template=None,
            ray_address=None,
            devices=self._kind,
            cpu_fallback=self._kind == "cpu",
            dp_size=1,
            tensor_parallel_size=ranks,
            threads=share.amount // ranks if self._kind == "cpu" else given.threads,
        )
        return SupervisedReplica(
            partial(RayLink, settings, share),
            on_report,
            settings.stall_timeout,
            self._warned,
            "It restarts when a node has room.",
        )

    def release(self) -> None:
        """Does nothing: the actors have ended, and their memory with them."""
