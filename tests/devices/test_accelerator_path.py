"""What accelerators run, on CPU tensors: the reference kernels in 16 bits, over a pool that is allocated whole."""

import pytest
import torch

from tests.support.helpers import greedy, noise, user
from tests.support.reference import reference
from vlm import LLM
from vlm.devices.base import Device
from vlm.devices.cpu.device import Cpu


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.05), ("bfloat16", 0.4)])
@pytest.mark.parametrize("model", ["tiny_qwen", "tiny_smolvlm"])
def test_logprobs_stay_near_float32(request, monkeypatch, model, dtype, tolerance):
    monkeypatch.setattr(Cpu, "kernels", Device.kernels)
    monkeypatch.setattr(Cpu, "shares_host_memory", False)
    folder, messages = request.getfixturevalue(model), [user(noise(1), "What is this?")]
    plain = reference(folder)
    expected = plain.greedy(plain.inputs(plain.chat_text(messages), [noise(1)]), 1)[1][0]
    with LLM(folder, dtype=dtype, max_cache_size="2MiB", max_tokens_per_batch=9) as llm:
        (result,) = llm.chat(messages, greedy(4, logprobs=-1, temperature=1, top_p=0.9))
    first = result.outputs[0].logprobs[0]
    gap = (torch.tensor([first[token].logprob for token in range(len(expected))]) - expected).abs().max()
    assert gap < tolerance
    assert dtype == "float32" or gap > 1e-4, "the arithmetic really is in 16 bits"
