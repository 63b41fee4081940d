"""The Metal kernel's own source, compiled as C++."""

import pytest
import torch

from tests.support.helpers import torch_kernels
from tests.support.simulated import simulate
from vlm.devices.checks.trials import Trial
from vlm.devices.layers import Heads, Shapes
from vlm.devices.mps.operations import MetalDecodes


@pytest.mark.parametrize(
    ("shapes", "dtype", "tolerance"),
    [
        (Shapes(8, Heads(6, 2, 40), 5, True, sees_ahead=True), torch.float32, 2e-5),
        (Shapes(8, Heads(2, 2, 128), 16, cache_dtype=torch.float16), torch.float32, 2e-5),
        (Shapes(8, Heads(3, 1, 8), 16), torch.bfloat16, 0.03),
    ],
)
def test_attention_equals_the_reference(monkeypatch, shapes, dtype, tolerance):
    simulate(monkeypatch)
    ours = Trial(torch_kernels(dtype, attention=MetalDecodes), shapes, dtype).attention()
    expected = Trial(torch_kernels(), shapes, dtype).attention()
    torch.testing.assert_close([one.float() for one in ours], expected, atol=tolerance, rtol=0)
