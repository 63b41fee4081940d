"""What a family's file returns: the parts of one model, as its config names them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from vlm.models.loading.checkpoint import ShapeTrace
from vlm.models.native.decoder import Decoder
from vlm.models.native.token_head import HeadParts
from vlm.models.native.vit import Tower
from vlm.models.native.weights import Weights, trace_shapes
from vlm.models.prompts.images import ImagePreprocessor

# Patterns in tensors' names, as they were once stored, and what the family has for each. They apply in turn.
Renames = tuple[tuple[str, str], ...]
# For the many that were first saved as a language_model, a vision_tower and a multi_modal_projector, side by side.
LLAVA_NAMES: Renames = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
    (r"^(?=vision_tower|multi_modal_projector)", "model."),
    (r"\.vision_tower\.vision_model\.", ".vision_tower."),
)
_TENSOR_IN_MODULE = re.compile(r"(?<=\.experts)\.\d+\..*|\.[^.]*$")


@dataclass(frozen=True)
class Parts:
    """A model's decoder and, if it sees, its tower and its image preprocessor."""

    decoder: Decoder
    tower: Callable[[Weights], Tower] | None = None
    images: ImagePreprocessor | None = None
    renames: Renames = ()
    idle: tuple[str, ...] = ()  # prefixes of tensors that the checkpoint has, and that no answer depends on
    patches_per_token: int = 4  # in the tower, for planning memory
    tower_overflows_float16: bool = False
    token_head: Callable[[], HeadParts] | None = None  # which a checkpoint may or may not have

    @cached_property
    def tower_trace(self) -> tuple[Tower | None, ShapeTrace]:
        return trace_shapes(self.tower) if self.tower else (None, ShapeTrace())

    def rename(self, stored: str) -> str:
        """Returns the family's name for a stored tensor: checkpoints keep the names of the release that saved them."""
        name = stored.replace(".block_sparse_moe.", ".mlp.")
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        # A base model, saved without its output layer, has no "model." in front.
        names = (prefix + name for prefix in ("", "model.", f"{self.decoder.prefix}."))
        return next((one for one in names if _TENSOR_IN_MODULE.sub("", one) in self._modules), name)

    @cached_property
    def _modules(self) -> set[str]:
        traces = (self.decoder.in_layers, self.decoder.in_ends, self.tower_trace[1])
        return {*self.decoder.tables, *(name.rpartition(".")[0] for one in traces for name in one.shapes)}
