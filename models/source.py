"""What the loader needs from either kind of model: a native one, or one of transformers'."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import Architecture, WeightCounts
from vlm.models.model import Model, Place
from vlm.models.native.decoder import Decoder
from vlm.models.native.weights import Weights
from vlm.models.prompts.preprocessor import Preprocessor
from vlm.models.prompts.tokenizer import Tokenizer


class ModelSource(Protocol):
    """Describes a model from its small files, and loads it on demand."""

    architecture: Architecture
    decoder: Decoder | None  # on the fused route
    implementation: str  # whose code computes the image features, for the disk cache

    def weight_counts(self) -> WeightCounts: ...

    def expected_tensors(self) -> tuple[dict[str, Sequence[int]], Callable[[str], str]]:
        """Returns the shape of each tensor that is read, and what gives a stored tensor's name among them."""

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        """Returns the shapes at which the device's operations must be checked."""

    def prompt_parts(self, tokenizer_folder: Path) -> tuple[Tokenizer, Preprocessor | None]:
        """Loads the tokenizer and, for a vision model, the preprocessor."""

    def weights(self, kernels: Kernels) -> Weights:
        """Opens the weights, under the names that `decoder` asks for."""

    def tower_adapters(self) -> dict[int, str]:
        """Returns the adapters that change image features: for each one's number, a text that changes when it does."""

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model: ...
