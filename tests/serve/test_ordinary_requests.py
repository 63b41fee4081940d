"""Requests that are valid for OpenAI, or that vLLM's clients send."""

import base64
import json

import jsonschema
import openai
import pytest

from tests.support.files import one_page
from tests.support.server import CHAT, asking, refusal


def test_top_p_of_zero_and_several_answers_at_temperature_zero_are_greedy(server):
    expected = server.chat("Hi", max_tokens=6, temperature=0).choices[0].message.content
    for fields in ({"top_p": 0, "temperature": 1}, {"n": 2, "temperature": 0}):
        choices = server.chat("Hi", max_tokens=6, **fields).choices
        assert [choice.message.content for choice in choices] == [expected] * fields.get("n", 1)


def test_a_prompt_that_is_too_long_has_its_code(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat("x" * 5000)
    assert caught.value.code == "context_length_exceeded"


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = server.openai.chat.completions.create(
        model="any",
        messages=[asking("Hi")],
        max_tokens=4,
        stream=True,
        stream_options=options,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    counts = [chunk.usage.completion_tokens for chunk in stream]
    assert (counts, counts[-1]) == (sorted(counts), 4)


def test_text_offsets_count_characters(server):
    answer = server.ask("/v1/completions", prompt="a東京 is", max_tokens=0, echo=True, logprobs=0)
    assert answer["choices"][0]["logprobs"]["text_offset"] == [0, 1, 1, 1, 2, 2, 2, 3, 4, 5]


@pytest.mark.parametrize("seed", range(3))
def test_tagged_unions_and_sets_work_and_no_key_is_invented(server, seed):
    kinds = {name: {"type": "object", "properties": {"kind": {"enum": [name]}}, "required": ["kind"]} for name in "ab"}
    properties = {"pet": {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in kinds]}}
    properties["tags"] = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 1}
    schema = {"type": "object", "properties": properties, "required": list(properties), "$defs": kinds}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    comma = server.ask("/tokenize", prompt=",")["tokens"][0]  # which would lead to a further key
    reply = server.chat("Hi", response_format=wanted, temperature=1, seed=seed, max_tokens=80, logit_bias={comma: 100})
    jsonschema.validate(answer := json.loads(reply.choices[0].message.content), schema)
    assert (list(answer), list(answer["pet"])) == (["pet", "tags"], ["kind"])


def test_a_prediction_changes_nothing_and_a_choice_has_its_shares(server):
    prediction = {"type": "content", "content": [{"type": "text", "text": "Hello"}]}
    plain = server.chat("Hi", max_tokens=6).choices[0].message
    assert server.chat("Hi", max_tokens=6, prediction=prediction).choices[0].message == plain
    fields = {"extra_body": {"guided_choice": ["a", "b"]}}
    (choice,) = server.chat("Hi", **fields).choices
    assert choice.message.content == max(choice.probabilities, key=choice.probabilities.get)
    assert list(server.chat("Hi", stream=True, **fields))[-1].choices[0].probabilities == choice.probabilities


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 128, "logprobs": True, "top_logprobs": 20}, "max_total_logprobs"),
        ({"stop": list(map(str, range(5000)))}, "max_list_length"),
        ({"bad_words": ["x" * 200_000]}, "max_list_length"),
        ({"guided_choice": list(map(str, range(50_000)))}, "max_list_length"),
        ({"messages": [asking("word " * 40_000)]}, "at least"),
    ],
)
def test_what_would_hurt_other_requests_is_refused(server, fields, cause):
    assert cause in refusal(server.post(CHAT, **{"messages": [asking("Hi")]} | fields))["message"]


def test_pages_are_counted_before_any_is_drawn(server):
    too_large_to_draw = base64.b64encode(one_page("", "/MediaBox[0 0 14000 14000]")).decode()
    parts = [{"type": "file", "file": {"file_data": too_large_to_draw}}] * 65
    assert "max_images_per_prompt" in refusal(server.post(CHAT, messages=[asking(*parts)]))["message"]


def test_a_pattern_that_only_a_listed_key_matches(server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    comma = server.ask("/tokenize", prompt=",")["tokens"][0]
    fields = {"guided_json": schema | {"patternProperties": {"^a$": {}}}, "logit_bias": {comma: 100}}
    assert json.loads(server.chat("Hi", extra_body=fields).choices[0].message.content) == {"a": 1}


def test_fastchats_null_stop_token(server):
    assert server.ask("/worker_generate", prompt="Hi", max_new_tokens=2, stop_token_ids=[None])["error_code"] == 0
    assert server.ask("/worker_generate", prompt=1)["error_code"] == 50001
