import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.helpers import greedy, noise, torch_kernels, user
from vlm import LLM, SettingsError
from vlm.configs.loader import load_settings
from vlm.devices import matmul, quantised
from vlm.devices.checks.trials import Trial
from vlm.devices.cpu import bfloat16, device
from vlm.devices.layers import Heads, Shapes

MESSAGES = [user(noise(1), "What is this?")]


def first_logprobs(llm):
    (step,) = llm.chat(MESSAGES, greedy(1, logprobs=-1))[0].outputs[0].logprobs
    return torch.tensor([step[token].logprob for token in sorted(step)])


def divergence(exact_llm, model, **settings):
    exact = first_logprobs(exact_llm).double()
    with LLM(model, **settings) as llm:
        return float((exact.softmax(0) * (exact.log_softmax(0) - first_logprobs(llm).double().log_softmax(0))).sum())


@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}, {"route": "paged"}, {"route": "plain"}], ids=str)
def test_fewer_bits_move_the_logits_more(tiny_qwen, qwen_llm, settings, monkeypatch):
    rounded, quantise = [], quantised._round
    monkeypatch.setattr(quantised, "_round", lambda rows, *rest: rounded.append(rows.shape[1]) or quantise(rows, *rest))
    eight, four = (divergence(qwen_llm, tiny_qwen, **settings, **{f"load_in_{bits}bit": True}) for bits in (8, 4))
    assert 1e-6 < eight < 0.01
    assert 4 * eight < four < 0.6
    assert set(rounded) == {96, 152}, "only the language model's widths"


@pytest.mark.parametrize("route", ["fused", "paged", "plain"])
@pytest.mark.parametrize("mode", ["w8a8", "bfloat16", "bridged", "cache"])
def test_faster_arithmetic_moves_the_logits_a_little(tiny_qwen, qwen_llm, route, mode, monkeypatch, caplog):
    monkeypatch.setattr(bfloat16.BridgedLinear, "rows_for_torch", 2)
    monkeypatch.setattr(device, "torchs_instructions", lambda: "AMX")
    if mode == "bridged":
        monkeypatch.setattr(device, "own_instructions", lambda library: None)
    settings = {"w8a8": {"quantization": "w8a8"}, "cache": {"kv_cache_dtype": "bfloat16"}}
    gap = divergence(qwen_llm, tiny_qwen, route=route, **settings.get(mode, {"compute_dtype": "bfloat16"}))
    assert gap < (0.02 if mode == "w8a8" else 0.005)
    assert "slower plain route" not in caplog.text
    assert gap > 1e-7 or (mode, route) == ("cache", "plain")


def test_bfloat16_is_not_used_where_it_is_slower(tiny_text, cli, monkeypatch):
    monkeypatch.setattr(bfloat16, "_cpu_words", lambda: {"GenuineIntel", "avx512_bf16"})
    done = cli("generate", "Hi", "-m", tiny_text, "--compute-dtype", "bfloat16", "--max-tokens", 1)
    assert "compute_dtype stays float32" in done.err
    assert "kernels, float32" in done.err
    assert "--compute-dtype" not in cli("devices").out


def test_a_w8a8_answer_is_the_same_alone_and_in_a_batch(tiny_qwen):
    chats = [[user(noise(seed), "What is this?" * seed)] for seed in range(1, 4)]
    with LLM(tiny_qwen, quantization="w8a8", enable_prefix_cache=False, enable_encoder_cache=False) as llm:
        together = llm.chat(chats, greedy(12, logprobs=2))
        alone = [llm.chat(chat, greedy(12, logprobs=2))[0] for chat in chats]
    assert [one.outputs[0].logprobs for one in together] == [one.outputs[0].logprobs for one in alone]


def test_each_arithmetic_has_its_own_saved_encodings(tiny_qwen, tmp_path):
    for quantization in (None, "w8a8"):
        with LLM(tiny_qwen, quantization=quantization, encoder_cache_dir=tmp_path) as llm:
            first_logprobs(llm)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("bits", [8, 4])
def test_torchs_packed_products_get_what_they_expect(bits, monkeypatch):
    """The int8 kernel is torch's own. The int4 pair has no CPU kernel, so stand-ins follow its documented layout."""

    def multiply(x, packed, group, pairs):
        assert (packed.dtype, pairs.shape, pairs.dtype) == (torch.uint8, (x.shape[1] // group, len(packed), 2), x.dtype)
        codes = torch.stack((packed >> 4, packed & 15), dim=-1).view(len(packed), -1, group).float()
        scales, zeros = pairs.permute(2, 1, 0)[..., None]
        return x @ ((codes - 8) * scales + zeros).flatten(1).T

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda nibbles, inner_tiles: nibbles)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
    shapes = Shapes(8, Heads(1, 1, 8), 1, bits=bits, is_prequantised=True)
    ours, expected = (
        Trial(kernels, shapes, torch.float32).quantised_linear()
        for kernels in (torch_kernels(quantised_linear=matmul.multiply_packed), torch_kernels())
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)


def test_spellings(tiny_text, cli):
    assert load_settings({"quantization": "bitsandbytes"}).quantization == "int4"
    assert "int4 weights" in cli("generate", "Hi", "-m", tiny_text, "-4", "--max-tokens", 1).err
    with pytest.raises(SettingsError, match="not a quantised checkpoint"):
        LLM(tiny_text, quantization="awq")
    with pytest.raises(SettingsError, match="w8a8 needs the CPU's compiled kernels"):
        LLM(tiny_text, quantization="w8a8", kernels="reference")


@pytest.mark.sweep
def test_a_checkpoint_that_is_quantised_already(tmp_path):
    tiny.make_text_model(tmp_path / "full", "llama", torch.float32, hidden_size=128, intermediate_size=256)
    load, four_bits = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    )
    load(tmp_path / "full", quantization_config=four_bits, device_map="cpu").save_pretrained(tmp_path / "small")
    with LLM(tmp_path / "small", tokenizer=tmp_path / "full") as llm:
        (result,) = llm.generate("Hello there", greedy(1, logprobs=3))
    expected = (
        load(tmp_path / "small", device_map="cpu")(torch.tensor([result.prompt_token_ids]))
        .logits[0, -1]
        .log_softmax(-1)
    )
    (ours,) = result.outputs[0].logprobs
    assert [entry.logprob for entry in ours.values()] == pytest.approx(expected[list(ours)].tolist(), abs=0.05)
