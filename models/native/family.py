"""What a family's file returns: the parts of one model, as its config names them."""

from collections.abc import Callable
from dataclasses import dataclass

from vlm.models.native.decoder import Decoder
from vlm.models.native.vit import Tower
from vlm.models.native.weights import Weights
from vlm.models.prompts.images import ImagePreprocessor


@dataclass(frozen=True)
class Parts:
    """A model's decoder and, if it sees, its tower and its image preprocessor."""

    decoder: Decoder
    tower: Callable[[Weights], Tower] | None = None
    images: ImagePreprocessor | None = None
    older_prefixes: tuple[tuple[str, str], ...] = ()  # of tensors' names: (as once stored, as the family has it)
