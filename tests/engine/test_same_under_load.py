"""On the compiled CPU kernels, a request's tokens and log-probabilities do not depend on what else is going on."""

import pytest

from tests.support.arrivals import arriving_together
from tests.support.helpers import QWEN_IMAGE, greedy, noise, with_images
from vlm import LLM
from vlm.devices.cpu.library import compiled_versions
from vlm.models.prompts import per_image

pytestmark = pytest.mark.skipif(not compiled_versions(), reason="torch's own kernels make no such promise")

OPENING = "An opening that fills a few blocks of the cache. "


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize(("model", "marker"), [("tiny_qwen", QWEN_IMAGE), ("tiny_smolvlm", "<image>")])
def test_alone_in_a_crowd_in_chunks_and_from_the_cache(request, model, marker, dtype):
    folder = request.getfixturevalue(model)
    prompts = [with_images(f"{OPENING}{marker} {i}?", noise(i % 3, 56 + 28 * (i % 3), 56)) for i in range(5)]
    prompts += [OPENING, "short"]
    params = [greedy(24, logprobs=4, temperature=i % 2, seed=i, top_p=0.9) for i in range(len(prompts))]

    def together(llm):
        return [result.outputs for result in llm.generate(prompts, params)]

    bare = {"disable_prefix_cache": True, "disable_encoder_cache": True, "enable_speculation": False}
    with LLM(folder, dtype=dtype, max_seqs_per_batch=1, **bare) as llm:
        alone = together(llm)
    with LLM(folder, dtype=dtype) as llm, arriving_together(len(prompts)):
        assert together(llm) == alone
        assert together(llm) == alone
        assert llm.stats().cached_tokens
    with LLM(folder, dtype=dtype, max_tokens_per_batch=7) as llm, arriving_together(len(prompts)):
        assert together(llm) == alone


def test_a_repeated_file_is_not_decoded_again(tiny_smolvlm, tmp_path, monkeypatch):
    decode, decoded = per_image.decode_image, []
    monkeypatch.setattr(per_image, "decode_image", lambda *given: decoded.append(1) or decode(*given))
    noise(0).save(path := tmp_path / "photo.png")
    with LLM(tiny_smolvlm) as llm:
        llm.generate(with_images("<image> first", path), greedy(1))
        first = len(decoded)
        llm.generate([with_images(f"<image> {i}", path) for i in range(5)], greedy(1))
        assert len(decoded) == first > 0
        noise(1).save(path)
        llm.generate(with_images("<image> first", path), greedy(1))
    assert len(decoded) == 2 * first
