"""One server with a vision model, a text model, an embedding model and a cross-encoder."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.helpers import noise
from tests.support.server import CHAT, asking, refusal, serving
from vlm import SamplingParams

QUERY, TEXTS = "where do cats sleep", ["a cat [SEP] sleeps", "rockets fly", "cats sleep"]


@pytest.fixture(scope="module")
def crossed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] where do cats sleep a cat sleeps rockets fly [ ] sep".split()  # noqa: SIM905
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_labels=1, initializer_range=0.5, **shape)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def several(tiny_qwen, tiny_text, crossed):
    with serving(
        tiny_qwen, tiny_text, crossed, "--served-model-name", "eyes,words,judge", "--max-loaded-models", 2
    ) as server:
        yield server


@torch.inference_mode()
def logits(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = tokenizer([QUERY] * 3, TEXTS, padding=True, split_special_tokens=True, return_tensors="pt")
    return transformers.AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0]


def test_each_name_reaches_its_model_however_they_take_turns(several, server, text_llm, cli):
    assert [model.id for model in several.openai.models.list()] == ["eyes", "words", "judge"]
    assert [model["name"] for model in several.http.get("/api/tags").json()["models"]] == ["eyes", "words", "judge"]
    assert "eyes, words, judge" in refusal(several.post(CHAT, model="word", messages=[asking("Hi")]), 404)["message"]
    expected = {
        "eyes": server.chat(noise(0), "Hi", max_tokens=5).choices[0].message.content,
        "words": text_llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=5))[0].outputs[0].text,
        "judge": 3,
    }

    def ask(name):
        if name == "judge":
            return len(several.ask("/score", model=name, text_1=QUERY, text_2=TEXTS)["data"])
        parts = [noise(0), "Hi"] if name == "eyes" else ["Hi"]
        return several.ask(CHAT, model=name, messages=[asking(*parts)], max_tokens=5)["choices"][0]["message"][
            "content"
        ]

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(ask, [*expected] * 6)) == [*expected.values()] * 6
    assert "to make room for" in several.log
    assert several.metric("request_success_total", model_name="words") == 6
    remote = cli("generate", "Hi", "--server", several.url, "-m", "words", "--max-tokens", 5, "--json")
    assert json.loads(remote.out)["text"] == expected["words"]


def test_a_cross_encoder_ranks_and_scores(several, crossed):
    expected = logits(crossed).sigmoid()
    scores = several.ask("/v1/score", model="judge", text_1=[QUERY] * 3, text_2=TEXTS)["data"]
    assert [entry["score"] for entry in scores] == pytest.approx(expected.tolist(), abs=1e-5)
    ranked = several.ask("/v1/rerank", model="judge", query=QUERY, documents=[*TEXTS[:2], {"text": TEXTS[2]}], top_n=2)
    best = expected.argsort(descending=True)[:2].tolist()
    assert [(one["index"], one["document"]["text"]) for one in ranked["results"]] == [(i, TEXTS[i]) for i in best]
    long = {"model": "judge", "query": QUERY, "documents": ["cat " * 600]}
    assert refusal(several.post("/rerank", **long))["code"] == "context_length_exceeded"
    assert several.ask("/rerank", **long, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 512
    assert refusal(several.post("/score", model="judge", text_1=["a", "b"], text_2=TEXTS))["param"] == "text_2"


def test_any_other_model_scores_by_cosine(server):
    first, second = (torch.tensor(one["embedding"]) for one in server.ask("/v1/embeddings", input=["a", "b"])["data"])
    assert server.ask("/score", text_1="a", text_2="b")["data"][0]["score"] == pytest.approx(
        float(first @ second), abs=1e-5
    )


def test_names_must_be_one_for_each_and_distinct(cli, tiny_text):
    assert "one name for each" in cli("serve", tiny_text, tiny_text, "--served-model-name", "a").err
    assert "two models" in cli("serve", tiny_text, tiny_text).err


@pytest.mark.full
def test_a_real_cross_encoder():
    with serving("ms-marco-minilm") as server:
        ranked = server.ask("/v1/rerank", query=QUERY, documents=TEXTS)["results"]
    expected = logits("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert [one["relevance_score"] for one in ranked] == pytest.approx(
        sorted(expected.tolist(), reverse=True), abs=1e-3
    )
    assert ranked[-1]["document"]["text"] == "rockets fly"
