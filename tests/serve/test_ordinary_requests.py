"""Requests that are valid for OpenAI, or that vLLM's clients send."""

import json

import jsonschema
import openai
import pytest

from tests.support.server import asking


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
