import pytest
import torch

from tests.support.server import serving


@pytest.mark.sweep
def test_both_routes_match_the_models_own_library():
    from sentence_transformers import SentenceTransformer  # only the sweep's environment has it

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "Où est la gare ?", "word " * 400]
    library, fields = SentenceTransformer(name, device="cpu"), {"input": texts, "truncate_prompt_tokens": -1}
    with serving(name) as server:
        vectors = [torch.tensor(item["embedding"]) for item in server.ask("/v1/embeddings", **fields)["data"]]
        states = [torch.tensor(item["data"]) for item in server.ask("/pooling", **fields)["data"]]
    torch.testing.assert_close(torch.stack(vectors), library.encode(texts, convert_to_tensor=True), atol=1e-5, rtol=0)
    torch.testing.assert_close(states, library.encode(texts, output_value="token_embeddings"), atol=1e-4, rtol=0)
