"""Pooled vectors are transformers' final hidden states, over HTTP and in Python."""

import base64
import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.support.helpers import noise, user
from tests.support.reference import reference
from tests.support.server import asking, refusal
from vlm import LLM, InputError, PoolingParams

TEXT = "A text that is long enough to fill a few blocks of the cache."


@torch.inference_mode()
def hidden_states(folder, text, images=()):
    plain = reference(folder)
    return plain.model.model(**plain.inputs(text, images)).last_hidden_state[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=2e-4, rtol=0)


def test_every_tokens_state_on_a_repeated_request_too(server, qwen_llm, tiny_qwen):
    expected = hidden_states(tiny_qwen, TEXT)
    for _ in range(2):
        answer = server.ask("/pooling", input=TEXT)
        assert_close(answer["data"][0]["data"], expected)
        assert_close(qwen_llm.encode(TEXT)[0].outputs.data, expected)
    assert answer["usage"]["prompt_tokens"] == answer["usage"]["total_tokens"] == len(TEXT)
    packed = server.ask("/pooling", input=TEXT, encoding_format="base64")["data"][0]["data"]
    assert_close(np.frombuffer(base64.b64decode(packed), "<f4").copy(), expected.flatten())


def test_embeddings(server, qwen_llm, tiny_qwen):
    texts = [TEXT, "Short", TEXT]
    expected = torch.stack([normalize(hidden_states(tiny_qwen, text)[-1], dim=0) for text in texts])
    ids = [server.ask("/tokenize", prompt=text)["tokens"] for text in texts]
    for given in (texts, ids):
        assert_close(
            [item.embedding for item in server.openai.embeddings.create(model="e", input=given).data], expected
        )
    assert_close(server.ask("/pooling", input=ids[1], task="embed")["data"][0]["data"], expected[1])
    assert_close([result.outputs.embedding for result in qwen_llm.embed(texts)], expected)
    cut = server.ask("/v1/embeddings", input="Short" + "x" * 2000, truncate_prompt_tokens=5)
    assert_close(cut["data"][0]["embedding"], expected[1])


def test_messages_with_images_get_no_generation_prompt(server, qwen_llm, tiny_qwen):
    text = reference(tiny_qwen).tokenizer.apply_chat_template([user(noise(1), "Dots")], tokenize=False)
    expected, messages = hidden_states(tiny_qwen, text, [noise(1)]), [asking(noise(1), "Dots")]
    assert_close(server.ask("/pooling", messages=messages)["data"][0]["data"], expected)
    assert_close(server.ask("/v1/embeddings", messages=messages)["data"][0]["embedding"], normalize(expected)[-1])
    assert_close(qwen_llm.embed(messages)[0].outputs.embedding, normalize(expected)[-1])


def test_the_request_id_comes_back(server):
    response = server.http.post("/v1/embeddings", json={"input": "Hi"}, headers={"X-Request-Id": "job-7"})
    assert (response.json()["id"], response.headers["x-request-id"]) == ("embd-job-7", "job-7")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "input"),
        ({"input": "Hi", "messages": [asking("Hi")]}, "input"),
        ({"input": "x" * 1025}, "input"),
        ({"input": "Hi", "dimensions": 8}, "dimensions"),
        ({"input": "Hi", "truncate_prompt_tokens": 5000}, "truncate_prompt_tokens"),
        ({"messages": [asking(noise(1))], "truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
        ({"input": "Hi", "task": "classify"}, "task"),
        ({"input": "Hi", "encoding_format": "bytes"}, "encoding_format"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("route", ["/pooling", "/v1/embeddings"])
def test_refusals(server, route, fields, param):
    assert refusal(server.post(route, **fields))["param"] == param


def test_the_models_files_choose_the_pooling_and_a_config_overrides_them(tiny_text, tmp_path):
    folder, states = shutil.copytree(tiny_text, tmp_path / "model"), hidden_states(tiny_text, TEXT)
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in [("", "Transformer"), ("1_Pooling", "Pooling")]
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    with LLM(folder, max_tokens_per_batch=7) as llm:
        for result in llm.embed([TEXT, TEXT]):
            assert_close(result.outputs.embedding, states.mean(0))
    (tmp_path / "first.yaml").write_text("pooling: {method: first, normalize: true, matryoshka: true}")
    with LLM(folder, config=tmp_path / "first.yaml") as llm:
        assert_close(llm.embed(TEXT, PoolingParams(dimensions=8))[0].outputs.embedding, normalize(states[:, :8])[0])
        with pytest.raises(InputError, match="from 1 to 96"):
            llm.embed(TEXT, PoolingParams(dimensions=97))


def test_tokenize_and_back(server):
    answer = server.ask("/tokenize", prompt="猫<|im_end|>", return_token_strs=True)
    assert (answer["count"], answer["max_model_len"], answer["token_strs"][-1]) == (4, 1024, "<|im_end|>")
    assert server.ask("/detokenize", tokens=answer["tokens"]) == {"prompt": "猫<|im_end|>"}
    counted = server.ask("/tokenize", messages=[asking(noise(1), "Hi")])["count"]
    assert counted == server.chat(noise(1), "Hi", max_tokens=1).usage.prompt_tokens
    assert refusal(server.post("/detokenize", tokens=[-1]))["param"] == "tokens"
