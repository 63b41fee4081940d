"""A 6-bit copy of the output layer, which rules out most tokens unread. native/shortlist.h has the bound."""

import torch
from torch import Tensor

from vlm.devices.cpu import abi
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import PackedLinear
from vlm.devices.cpu.memory import untouched_bytes
from vlm.devices.cpu.panels import FORMATS, INTEGER_FORMATS
from vlm.devices.host import host_memory
from vlm.devices.layers import Norm

_RUN = 32
_USES_BEFORE_MAKING = 48  # making it takes about as long as it would have saved by then
_TRIAL_ROWS, _MOST_EXACT_SHARE = 64, 0.3  # past this share of the panels, it costs more than it saves


class Shortlist:
    """Computes logits whose largest is exact. It makes its copy once that pays, and drops it if it does not."""

    def __init__(self, library: Library, head: PackedLinear) -> None:
        self._library, self._head, self._uses = library, head, 0
        self._panel_count = -(-head.outputs // abi.PANEL_COLUMNS)
        self.size = self._panel_count * abi.PANEL_COLUMNS * -(-head.matrix.inputs // _RUN) * (_RUN * 6 // 8 + 2)
        self._tensors: list[Tensor] = []
        self.exact_share = 0.0  # of the panels, for the last call's average row
        self._rows, self._shares = 0, 0.0

    def is_ready(self) -> bool:
        """Counts one more use."""
        self._uses += 1
        if self._uses == _USES_BEFORE_MAKING and host_memory().free > 4 * self.size:
            self._make()
        return bool(self._tensors)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        x, logits = x.contiguous(), x.new_empty(len(x), self._head.outputs)
        self._arguments.linear = self._head.arguments(x, logits, norm)
        self._library.call("best_logits", self._arguments)
        self.exact_share = int(self._tensors[-1]) / self._panel_count / len(x)
        self._rows, self._shares = self._rows + len(x), self._shares + self.exact_share * len(x)
        if self._rows >= _TRIAL_ROWS and self._shares > _MOST_EXACT_SHARE * self._rows:
            self._tensors = []
        return logits

    def _make(self) -> None:
        exact = self._head.matrix
        tensors = [untouched_bytes(self.size), *torch.empty(2, exact.outputs), torch.zeros(1).long()]
        panels, *others = map(self._library.address, tensors)
        rough = abi.Matrix(panels, None, exact.inputs, exact.outputs, INTEGER_FORMATS[6], group=_RUN, run=_RUN)
        rough.scale_format, rough.is_rotated = FORMATS[torch.bfloat16], True
        rough.input_limit = 255  # 16 codes of 6 bits have a norm of up to 128
        self._arguments = abi.ShortlistArguments(abi.LinearArguments(exact), rough, *others)
        self._library.call("make_shortlist", self._arguments)
        self._tensors = tensors
