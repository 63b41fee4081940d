"""The reference KV cache and paged attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.layers import Heads


@dataclass(frozen=True)
class PagedStep:
    """Attention metadata, built once a step."""

    spans: Sequence[Span]
    new_slots: Tensor  # where the step's tokens go
    slots: Sequence[Tensor]  # where all of each sequence's tokens are


class PagedCache:
    def __init__(
        self,
        layers: int,
        heads: Heads,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        grow: bool,
    ) -> None:
        self._heads, self._block_size, self._device = heads, block_size, device
        self._capacity = blocks * block_size
        # A tensor a layer, because MPS limits the size of one.
        shape = (0 if grow else self._capacity, 2, heads.kv, heads.size)
        self._layers = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]

    def prepare(self, spans: Sequence[Span]) -> PagedStep:
        offsets = torch.arange(self._block_size)
        slots = [
            (torch.tensor(span.blocks)[:, None] * self._block_size + offsets).flatten()[: span.end] for span in spans
        ]
        new_slots = torch.cat([own[span.start :] for own, span in zip(slots, spans, strict=True)])
        self._reserve(int(new_slots.max()) + 1)
        on_device = torch.cat(slots).to(self._device).split([span.end for span in spans])
        return PagedStep(spans, new_slots.to(self._device), on_device)

    def write(self, layer: int, k: Tensor, v: Tensor, step: PagedStep) -> None:
        self._layers[layer].index_copy_(0, step.new_slots, torch.stack((k, v), dim=1))

    def attend(self, layer: int, q: Tensor, step: PagedStep, window: int | None) -> Tensor:
        group = self._heads.query // self._heads.kv
        outputs = []
        for span, slots, queries in zip(step.spans, step.slots, q.split([len(s) for s in step.spans]), strict=True):
            k, v = self._layers[layer].index_select(0, slots).permute(1, 2, 0, 3).repeat_interleave(group, dim=1)
            positions = torch.arange(span.end, device=self._device)
            distance = positions[span.start :, None] - positions
            # An explicit boolean mask is the one form that every back end aligns and fuses correctly.
            visible = (distance >= 0) & (distance < (window or span.end))
            queries, k, v = (x[None].contiguous() for x in (queries.transpose(0, 1), k, v))
            outputs.append(functional.scaled_dot_product_attention(queries, k, v, visible)[0].transpose(0, 1))
        return torch.cat(outputs)

    def _reserve(self, slots: int) -> None:
        for index, held in enumerate(self._layers):
            if len(held) < slots:
                more = min(self._capacity, max(slots, len(held) * 3 // 2)) - len(held)
                self._layers[index] = torch.cat((held, held.new_zeros(more, *held.shape[1:])))
