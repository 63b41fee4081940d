"""A checkpoint's own multi-token head, against the same arrangement of transformers' own layers."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.test_draft_model import ASKS, answers, clock  # noqa: F401
from tests.support.helpers import greedy
from tests.support.recipes import RECIPES
from tests.support.simulated import simulate
from vlm import LLM
from vlm.engine.draft_model import DraftModel
from vlm.engine.model_proposers import ModelProposer
from vlm.models.fallback import tiny_models


class Head:
    """A random head for a tiny model, which it adds to a copy of that."""

    def __init__(self, parent, name):
        tiny_models.make(plain := parent / "plain", name, RECIPES[name])
        self.plain, self.folder, self.is_qwen = plain, shutil.copytree(plain, parent / "with"), "qwen" in name
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(plain, dtype="float32")
        text = self.text = self.model.model.language_model
        full = [n for n, layer in enumerate(text.layers) if hasattr(layer, "self_attn")]
        self.layer, width = copy.deepcopy(text.layers[full[0]]), text.config.hidden_size
        self.norms, self.project = (
            [copy.deepcopy(text.norm) for _ in range(3)],
            torch.nn.Linear(2 * width, width, False),
        )
        for weight in (*self.layer.parameters(), *(norm.weight for norm in self.norms)):
            weight.data = weight.data + 0.2 * weight.data.abs().mean().clamp(min=0.1) * torch.randn_like(weight)
        if self.is_qwen:
            layer, names = (
                "mtp.layers.0",
                [f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")],
            )
        else:
            layer = f"model.language_model.layers.{len(text.layers)}"
            names = [f"{layer}.{n}" for n in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        more = {f"{layer}.{key}": value for key, value in self.layer.state_dict().items()}
        more |= {f"{key}.weight": one.weight.data for key, one in zip(names, (*self.norms, self.project), strict=True)}
        save_file(load_file(plain / "model.safetensors") | more, self.folder / "model.safetensors", {"format": "pt"})

    @torch.inference_mode()
    def logits(self, token_ids, drafts):
        """Those of the head after the tokens, and then after these draft tokens."""
        states, following = self.text(input_ids=torch.tensor([token_ids[:-1]])).last_hidden_state, token_ids[1:]
        for draft in [*drafts, None]:
            embeddings = self.text.embed_tokens(torch.tensor([following]))
            x = self.project(torch.cat((self.norms[0](embeddings), self.norms[1](states)), dim=-1))
            angles = self.text.rotary_emb(x, torch.arange(len(following)).expand(3, 1, -1))
            mask = torch.full((len(following),) * 2, -torch.inf).triu(1)[None, None]
            last = self.layer(x, position_embeddings=angles, attention_mask=mask)[:, -1:]
            states = torch.cat((states, self.norms[2](last) if self.is_qwen else last), dim=1)
            following = [*following, draft]
        return self.model.lm_head(self.norms[2](last))[0]


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe", "glm_ocr"])
def head(request, tmp_path_factory):
    torch.manual_seed(0)
    return Head(tmp_path_factory.mktemp(request.param), request.param)


def assert_guesses_equal_the_reference(head, monkeypatch, tolerance, tokens, **settings):
    """Most guesses are then made right, so that the head meets both outcomes."""
    with LLM(head.plain, **settings) as plain:
        (result,) = plain.chat(ASKS[0], greedy(tokens))
    answer, seen, guess = [*result.outputs[0].token_ids, *[0] * 9], [], ModelProposer._guess

    def rigged(proposer, logits):
        seen.append((list(proposer._token_ids), [token for token, _ in proposer._expected], logits.clone()))
        place = proposer._generated + len(proposer._expected)
        return answer[place] + (place % 7 == 0), guess(proposer, logits)[1]

    monkeypatch.setattr("vlm.devices.cpu.shortlist._USES_BEFORE_MAKING", 0)  # never, so that all logits are exact
    monkeypatch.setattr(ModelProposer, "_guess", rigged)
    monkeypatch.setattr(ModelProposer, "chance", 1.0)
    with LLM(head.folder, num_speculative_tokens=3, **settings) as llm:
        assert answers(llm, greedy(tokens), ASKS[:1]) == [result.outputs]
        assert "multi-token head" in llm._client.describe() and llm.stats().confirmed_tokens > 0
    assert max(len(drafts) for _, drafts, _ in seen) == 2
    for token_ids, drafts, logits in seen:
        torch.testing.assert_close(logits, head.logits(token_ids, drafts), atol=tolerance, rtol=0)


def test_its_guesses_equal_the_reference(head, monkeypatch):
    assert_guesses_equal_the_reference(head, monkeypatch, 1e-3, 40)


@pytest.mark.full
@pytest.mark.parametrize("head", ["glm_ocr"], indirect=True)
def test_on_a_card_with_graphs(head, monkeypatch):
    simulate(monkeypatch)
    monkeypatch.setattr("vlm.devices.checks.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 2)
    settings = {"devices": "cuda", "dtype": "float16", "max_cache_size": "1MiB", "max_model_len": 128}
    assert_guesses_equal_the_reference(head, monkeypatch, 0.05, 24, enable_speculation=True, **settings)


def test_with_images_caches_and_short_contexts_it_changes_no_answer(head, monkeypatch, caplog, clock):  # noqa: F811
    monkeypatch.setattr("vlm.engine.draft_model._LONGEST", 60)
    monkeypatch.setattr(ModelProposer, "chance", 1.0)
    with LLM(head.folder, max_tokens_per_batch=16, block_size=4) as llm, LLM(head.plain, block_size=4) as plain:
        for _ in range(2):
            assert answers(llm, greedy(70, logprobs=1)) == answers(plain, greedy(70, logprobs=1))
    assert (clock["passes"] > 100, "draft model" in caplog.text) == (True, False)


@pytest.mark.parametrize("settings", [{"enable_speculation": False}, {"num_speculative_tokens": 0}])
def test_it_is_not_loaded_unless_it_may_draft(head, monkeypatch, settings):
    monkeypatch.setattr(DraftModel, "__init__", None)
    with LLM(head.folder, **settings) as llm:
        assert "head" not in llm._client.describe().rpartition("route")[2]


def test_a_damaged_head_is_only_a_warning(head, tmp_path, caplog):
    weights = load_file(shutil.copytree(head.folder, tmp_path / "model") / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if not name.endswith(("mtp.fc.weight", "eh_proj.weight"))}
    save_file(kept, tmp_path / "model/model.safetensors", {"format": "pt"})
    with LLM(tmp_path / "model") as llm:
        assert answers(llm, greedy(2), ASKS[:1])[0][0].token_ids
    assert "multi-token head is not used: The weights" in caplog.text
