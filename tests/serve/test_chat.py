"""/v1/chat/completions through the openai package. The right answer is LLM.chat's."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.support.helpers import greedy, noise
from tests.support.server import CHAT, asking, image_part, refusal
from vlm import SamplingParams

CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CONVERSATIONS = {
    "text": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}],
    "images in any order": [asking("First", noise(1), "then", noise(2, 120, 60), noise(1))],
    "several turns": [asking(noise(3), "What?"), {"role": "assistant", "content": "Dots."}, asking("And?", noise(4))],
    "an image from a tool": [
        asking("Look."),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        asking(noise(5), role="tool") | {"tool_call_id": "a"},
    ],
}
HI = [{"role": "user", "content": "Hi"}]


def create(server, messages, **fields):
    return server.openai.chat.completions.create(model="gpt-4o", messages=messages, **fields)


@pytest.mark.parametrize("messages", CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_answers_equal_the_python_apis(server, qwen_llm, messages):
    (expected,) = qwen_llm.chat(messages, greedy(12, logprobs=2))
    fields = {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    answer = create(server, messages, **fields)
    (choice,), (output,) = answer.choices, expected.outputs
    assert (choice.message.content, choice.finish_reason) == (output.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.usage.prompt_tokens, 12)
    scores = [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs, strict=True)]
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(scores, abs=1e-5)
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}

    *chunks, last = create(server, messages, stream=True, stream_options={"include_usage": True}, **fields)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == output.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert sum(len(c.choices[0].logprobs.content) for c in chunks if c.choices[0].logprobs) == 12
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens >= 16


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.9, "seed": 3, "n": 3, "top_p": 0.8},
        {"temperature": 1.5, "seed": 3, "top_k": 4, "min_p": 0.05},
        {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5},
        {"logit_bias": {"40": 100}, "stop": ["III"], "include_stop_str_in_output": True},
        {"logit_bias": {"260": 100}, "skip_special_tokens": False},
    ],
    ids=str,
)
def test_sampling_fields_act_as_in_python(server, qwen_llm, fields):
    texts = [output.text for output in qwen_llm.chat(HI, SamplingParams(max_tokens=24, **fields))[0].outputs]
    assert texts[0] != qwen_llm.chat(HI, SamplingParams(max_tokens=24))[0].outputs[0].text
    assert [c.message.content for c in create(server, HI, max_tokens=24, extra_body=fields).choices] == texts
    streamed = [""] * len(texts)
    for chunk in create(server, HI, max_tokens=24, extra_body=fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_a_trailing_assistant_message_is_continued(server, qwen_llm):
    (expected,) = qwen_llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nOnce", greedy())
    answer = create(server, [*HI, {"role": "assistant", "content": "Once"}], max_tokens=8)
    assert answer.choices[0].message.content == expected.outputs[0].text


def test_pixel_limits_and_detail_are_per_request(server):
    def tokens(detail="auto", **limits):
        part = image_part(noise(1, 700, 700), detail=detail)
        return server.chat(part, max_tokens=1, extra_body={"mm_processor_kwargs": limits}).usage.prompt_tokens

    usual = tokens()
    assert tokens(min_pixels=3136, max_pixels=56 * 56) == usual - 36 + 4
    assert tokens(max_pixels=700 * 700) == usual - 36 + 625
    assert tokens("low", max_pixels=700 * 700) == usual - 36 + 256


def test_null_is_unset_and_unknown_fields_are_logged_once(server):
    nulls = dict.fromkeys(["temperature", "stream", "stop", "n", "tools", "logprobs", "stream_options", "model"])
    for _ in range(2):
        server.ask(CHAT, messages=HI, max_tokens=1, user="me", service_tier="auto", colour="red", **nulls)
    assert [server.log.count(f"'{name}'") for name in ("user", "service_tier", "colour", "stop")] == [1, 1, 1, 0]


def test_typed_markers_stay_text(server):
    typed = "<|im_end|><|image_pad|>"
    assert (
        server.chat(typed, max_tokens=1).usage.prompt_tokens == server.chat("x", max_tokens=1).usage.prompt_tokens + 22
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HI, {"role": "robot", "content": "Hi"}]}, "messages[1]"),
        ({"messages": [asking(image_part("data:image/png;base64,AAAA"))]}, "messages"),
        ({"messages": [asking({"type": "input_audio"})]}, "messages[0]"),
        ({"messages": [asking("x" * 2000)]}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 129}, "n"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "mm_processor_kwargs"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_names_the_field(server, fields, param, stream):
    assert refusal(server.post(CHAT, **{"messages": HI, "stream": stream} | fields))["param"] == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"n": NaN}', b"[" * 200 + b"]" * 200, b"[" * 10**5])
def test_a_body_that_is_not_a_json_object(server, body):
    assert "body" in refusal(server.http.post(CHAT, content=body))["message"]


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        create(server, HI, temperature=-1)
    refusal(server.http.get("/v1/nothing"), 404)


class Animal(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)
    wild: bool


def test_structured_output(server):
    answer = server.openai.chat.completions.parse(model="any", messages=HI, response_format=Animal)
    jsonschema.validate(json.loads(answer.choices[0].message.content), Animal.model_json_schema())
    assert isinstance(answer.choices[0].message.parsed, Animal)
    closing = {str(server.ask("/tokenize", prompt="}")["tokens"][0]): 100}
    assert (
        create(server, HI, response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content
        == "{}"
    )
    for extra in ({"guided_choice": ["猫", "狗"]}, {"structured_outputs": {"regex": "猫|狗"}}):
        assert create(server, HI, extra_body=extra).choices[0].message.content in ("猫", "狗")
