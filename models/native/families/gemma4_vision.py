"""Gemma 4's tower: layers like its decoder's, over an image at its own aspect ratio."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from vlm.devices.layers import Rotation
from vlm.devices.reference import PackedAttention
from vlm.devices.transfer import upload
from vlm.models.loading.checkpoint import Rows
from vlm.models.loading.configs import Unsupported
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.config import activation_named
from vlm.models.native.patches import patch_positions, patches
from vlm.models.native.rotary import grid_rotary
from vlm.models.native.vit import attend, grid_attention, normed
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class VisionConfig(Struct, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] | None = None
    patch_size: int = 16
    pooling_kernel_size: int = 3
    position_embedding_size: int = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class _Clipped:
    """A linear layer that may clamp its input and its output to the ranges that it was trained with."""

    def __init__(self, weights: Weights, clips: bool, outputs: int, inputs: int, rows: Rows = None) -> None:
        self._linear = weights.linear("linear", outputs, inputs, bias=False, rows=rows)
        names = [f"{side}_{end}" for side in ("input", "output") for end in ("min", "max")]
        self._limits = [float(weights.read(name)) for name in names] if clips else None

    def __call__(self, x: Tensor) -> Tensor:
        if not self._limits:
            return self._linear(x)
        return self._linear(x.clamp(*self._limits[:2])).clamp_(*self._limits[2:])


class _Layer:
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self._config, self._kernels, attention = config, weights.kernels, weights / "self_attn"
        width, inner, size, eps = config.hidden_size, config.intermediate_size, config.head_dim, config.rms_norm_eps
        heads, kv, clips = config.num_attention_heads, config.num_key_value_heads, config.use_clipped_linears
        # Each half of a stored head turns by itself, with the column and then the row. The kernels pair the halves.
        order = [quarter * size // 4 + place for quarter in (2, 0, 3, 1) for place in range(size // 4)]

        def projection(name: str, count: int, order: Sequence[int]) -> _Clipped:
            rows = [head * count // heads * size + place for head in range(heads) for place in order]
            return _Clipped(attention / name, clips, count * size, width, rows)

        self._qkv = [
            projection("q_proj", heads, order),
            projection("k_proj", kv, order),
            projection("v_proj", kv, range(size)),
        ]
        self._head_norms = [attention.rms_norm(f"{name}_norm", size, eps, order) for name in "qk"]
        self._head_norms.append(weights.plain_norm(size, eps))
        self._out = _Clipped(attention / "o_proj", clips, width, heads * size)
        self._gate, self._up = (_Clipped(weights / f"mlp.{name}_proj", clips, inner, width) for name in ("gate", "up"))
        self._down = _Clipped(weights / "mlp.down_proj", clips, width, inner)
        self._norms = [weights.rms_norm(f"{name}_layernorm", width, eps) for name in _NORMS]
        self._activation = activation_named(config.hidden_activation)

    def __call__(self, x: Tensor, runs: PackedAttention, rotation: Rotation) -> Tensor:
        kernels, norms, shape = self._kernels, self._norms, (len(x), -1, self._config.head_dim)
        y = kernels.normalise(x, norms[0])
        q, k, v = (
            normed(kernels, own(y), norm).view(shape) for own, norm in zip(self._qkv, self._head_norms, strict=True)
        )
        x = x + kernels.normalise(self._out(attend(kernels, q, k, v, runs, 1, rotation)), norms[1])
        y = kernels.normalise(x, norms[2])
        y = kernels.activated(self._gate(y), self._activation, gated=False) * self._up(y)
        return x + kernels.normalise(self._down(y), norms[3])


class Tower:
    """Encodes images of any shape, and averages each square of patches into a token."""

    def __init__(self, config: VisionConfig, text_width: int, weights: Weights) -> None:
        if config.head_dim % 4:
            raise Unsupported("its tower's heads do not divide among rows and columns")
        self._config, self._kernels, tower = config, weights.kernels, weights / "model.vision_tower"
        width, self.head_size = config.hidden_size, config.head_dim
        self._embed = tower.linear("patch_embedder.input_proj", width, 3 * config.patch_size**2, bias=False)
        self._positions = tower.tensor(
            "patch_embedder.position_embedding_table", 2, config.position_embedding_size, width
        )
        self._rotary = grid_rotary(config.rope_parameters, self.head_size, weights.kernels, theta=100.0)
        self._layers = [_Layer(config, tower / f"encoder.layers.{index}") for index in range(config.num_hidden_layers)]
        names = ("std_bias", "std_scale") if config.standardize else ()
        self._standard = [tower.tensor(name, width).float() for name in names]
        self._norm = weights.plain_norm(width, config.rms_norm_eps)
        self._project = weights.linear("model.embed_vision.embedding_projection", text_width, width, bias=False)

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        config, kernels, merge = self._config, self._kernels, self._config.pooling_kernel_size
        cut, (runs, rotate) = (
            patches(inputs, kernels, config.patch_size, merge),
            grid_attention(inputs, merge, self._rotary, kernels),
        )
        rows, columns = upload(patch_positions(inputs, merge), kernels.device)

        def encode() -> Features:
            pixels, rotation = cut().unflatten(1, (3, -1)).transpose(1, 2).flatten(1), rotate()
            x = self._embed(2 * pixels - 1, residual=self._positions[0, columns] + self._positions[1, rows])
            for layer in self._layers:
                x = layer(x, runs, rotation)
            pooled = torch.unflatten(x.float(), 0, (-1, merge**2)).mean(1) * config.hidden_size**0.5
            if self._standard:
                pooled = (pooled - self._standard[0]) * self._standard[1]
            return {EMBEDDINGS: self._project(pooled.to(x.dtype), self._norm)}

        return encode
