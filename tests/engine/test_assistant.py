"""Gemma 4's assistant, against transformers' own."""

import pytest
import torch
import transformers

from tests.engine.test_draft_model import ASKS, answers, clock  # noqa: F401
from tests.support.helpers import greedy
from tests.support.recipes import RECIPES
from tests.support.simulated import simulate
from vlm import LLM
from vlm.engine.model_proposers import ModelProposer
from vlm.models.fallback import tiny_models


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    tiny_models.make(folder := tmp_path_factory.mktemp("gemma4"), "gemma4", RECIPES["gemma4"])
    return folder


class Assistant:
    def __init__(self, gemma, folder, is_clustered, **changes):
        torch.manual_seed(0)
        self.text = transformers.AutoModelForImageTextToText.from_pretrained(
            gemma, dtype="float32"
        ).model.language_model
        outer = self.text.config.to_dict()
        text = outer | {"hidden_size": 24, "intermediate_size": 40, "initializer_range": 0.2}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
        centroids = next(count for count in range(5, 999) if outer["vocab_size"] % count == 0)
        config = {"backbone_hidden_size": outer["hidden_size"], "use_ordered_embeddings": is_clustered} | changes
        config = transformers.Gemma4AssistantConfig(
            text_config=text, num_centroids=centroids, centroid_intermediate_top_k=3, initializer_range=0.2, **config
        )
        self.model, self.folder = transformers.Gemma4AssistantForCausalLM(config).eval(), folder
        if is_clustered:
            self.model.masked_embedding.token_ordering.copy_(torch.randperm(outer["vocab_size"]))
        self.model.save_pretrained(folder)

    @torch.inference_mode()
    def logits(self, token_ids, drafts):
        seen = self.text(input_ids=torch.tensor([token_ids[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, cache = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states)
        cache["sliding_attention"] = [
            x[:, :, 1 - self.text.config.sliding_window :] for x in cache["sliding_attention"]
        ]
        for token_id in (token_ids[-1], *drafts):
            inputs = torch.cat((self.text.embed_tokens(torch.tensor([[token_id]])), state), dim=-1)
            place = torch.tensor([[len(token_ids) - 1]])
            output = self.model(inputs_embeds=inputs, position_ids=place, shared_kv_states=cache)
            state = output.last_hidden_state
        return output.logits[0]


def assert_guesses_equal_the_reference(gemma, assistant, monkeypatch, tolerance, tokens, **settings):
    with LLM(gemma, enable_speculation=False, **settings) as plain:
        (expected,) = answers(plain, greedy(tokens, no_repeat_ngram_size=1), ASKS[:1])
    answer, seen, guess = [*expected[0].token_ids, *[0] * 9], [], ModelProposer._guess

    def rigged(proposer, logits):
        seen.append((list(proposer._token_ids), [token for token, _ in proposer._expected], logits.clone()))
        place = proposer._generated + len(proposer._expected)
        return answer[place] + (place % 7 == 0), guess(proposer, logits)[1]

    monkeypatch.setattr("vlm.devices.cpu.shortlist._USES_BEFORE_MAKING", 0)  # never, so that all logits are exact
    monkeypatch.setattr(ModelProposer, "_guess", rigged)
    monkeypatch.setattr(ModelProposer, "chance", 1.0)
    with LLM(gemma, draft_model=assistant.folder, num_speculative_tokens=3, **settings) as llm:
        assert answers(llm, greedy(tokens, no_repeat_ngram_size=1), ASKS[:1]) == [expected]
        assert "its assistant" in llm._client.describe() and llm.stats().confirmed_tokens > 0
    assert max(len(drafts) for _, drafts, _ in seen) == 2
    for token_ids, drafts, logits in seen:
        theirs = assistant.logits(token_ids, drafts)
        is_scored = theirs > theirs.min() if assistant.model.config.use_ordered_embeddings else theirs.isfinite()
        assert torch.equal(logits.isfinite(), is_scored)
        torch.testing.assert_close(logits[is_scored], theirs[is_scored], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("is_clustered", "kernels"), [(True, "auto"), (False, "reference")])
def test_its_guesses_equal_the_reference(gemma, tmp_path, monkeypatch, is_clustered, kernels):
    assistant = Assistant(gemma, tmp_path, is_clustered)
    assert_guesses_equal_the_reference(gemma, assistant, monkeypatch, 1e-3, 40, kernels=kernels, block_size=4)


@pytest.mark.full
def test_on_a_card_with_graphs(gemma, tmp_path, monkeypatch):
    simulate(monkeypatch)
    monkeypatch.setattr("vlm.devices.checks.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 2)
    settings = {"devices": "cuda", "dtype": "float16", "max_cache_size": "1MiB", "max_model_len": 128}
    assert_guesses_equal_the_reference(gemma, Assistant(gemma, tmp_path, False), monkeypatch, 0.15, 20, **settings)


def test_with_images_and_caches_it_changes_no_answer(gemma, tmp_path, monkeypatch, caplog, clock):  # noqa: F811
    monkeypatch.setattr(ModelProposer, "chance", 1.0)
    folder, params = Assistant(gemma, tmp_path, True).folder, greedy(40, logprobs=1, no_repeat_ngram_size=1)
    with LLM(gemma, draft_model=folder, block_size=4) as llm, LLM(gemma, block_size=4) as plain:
        for _ in range(2):
            assert answers(llm, params) == answers(plain, params)
    assert (clock["passes"] > 100, "draft model" in caplog.text) == (True, False)


def test_another_models_assistant_is_only_a_warning(gemma, tiny_text, tmp_path, caplog):
    folder = Assistant(gemma, tmp_path, False, backbone_hidden_size=8).folder
    for model in (gemma, tiny_text):
        with LLM(model, draft_model=folder) as llm:
            assert answers(llm, greedy(2), ASKS[:1])[0][0].token_ids
    assert caplog.text.count("it is the assistant of another model") == 2
