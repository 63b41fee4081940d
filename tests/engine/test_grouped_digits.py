"""Numbers under a schema. The model is made to like one text best, and the grammar has to make JSON of it."""

import json
from contextvars import copy_context
from random import Random
from unittest.mock import patch

import jsonschema
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageDraw

from tests.support.helpers import SMOLVLM, user
from vlm import LLM, InputError, SamplingParams
from vlm.core.notices import Notices, caller_notices
from vlm.engine.sampler import Sampler

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture(scope="module", params=["tiny_text", "old_llama", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def say(request):
    """One tokenizer has a token for each byte, one is SentencePiece, and one joins marks, as in `,"`."""
    name, script, sample = request.param, [], Sampler.__call__

    def scripted(sampler, logits, samples):
        for row, generated in zip(logits, samples.lengths - sampler.table.prompt_lengths[samples.rows], strict=True):
            row[script[min(generated, len(script) - 1)]] = 1000
        return sample(sampler, logits, samples)

    with LLM(name if "/" in name else request.getfixturevalue(name)) as llm:
        tokenizer = llm.get_tokenizer()

        def answer(text, **fields):
            script[:] = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            with patch.object(Sampler, "__call__", scripted):
                (result,) = llm.generate("Go", SamplingParams(max_tokens=99, **fields))
            return result.error or result.outputs[0].text

        yield answer


@pytest.mark.parametrize(
    ("written", "number"),
    [
        ("1,234.50", "1234.50"),
        ("1.234,50", "1234.50"),
        ("1 234", "1234"),
        ("-12,345,678", "-12345678"),
        ("1.234.567", "1234567"),
        ("1'000.5", "1000.5"),
        ("12,34,567", "1234567"),
        ("12,50", "12.50"),
        ("1.234", "1.234"),
        ("1.5e-3", "1.5e-3"),
    ],
)
def test_first_and_last_in_an_object_and_alone(say, written, number):
    assert (
        say(f'{{"a": {written},"b": {written}}}', schema=having(a=NUMBER, b=NUMBER))
        == f'{{"a": {number},"b": {number}}}'
    )
    assert say(written, schema=NUMBER) == number


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("[100,200,300,400]", [100, 200, 300, 400]),
        ("[1,2, 3,400]", [1, 2, 3, 400]),
        ("[950, 1,200, 1,500]", [950, 1200, 1500]),
        ("[1,234.50, 99]", [1234.5, 99]),
        ("[1,050]", [1050]),
        ("[1 234,5]", [1234.5]),
    ],
)
def test_in_a_list_a_comma_parts_items_unless_it_cannot(say, written, meant):
    assert json.loads(say(written, schema={"type": "array", "items": NUMBER})) == meant


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_number_in_quotes(say, separators):
    written = {"a": "$1,234.50", "b": ["1,200", "-7", "1.234,5"], "c": "1,000", "d": "12"}
    schema = having(a=NUMBER, b={"type": "array", "items": NUMBER}, c={"type": "string"}, d=INTEGER)
    answer = say(json.dumps(written, separators=separators), schema=schema)
    assert json.loads(answer) == {"a": 1234.5, "b": [1200, -7, 1234.5], "c": "1,000", "d": 12}


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_model_likes_the_answer_fits_its_schema_or_fails(say, seed):
    random, pieces = (
        Random(seed),
        ['"', '"', ",", ",", ".", " ", "$", "-", "0", "1", "234", "50", "e", "null", "]", "}"],
    )
    schema = having(a={"type": ["number", "null"]}, b={"type": "array", "items": INTEGER, "maxItems": 2})
    noise = ["".join(random.choices(pieces, k=random.randint(1, 8))) for _ in range(2)]
    answer = say('{{"a": {}, "b": [{}]}}'.format(*noise), schema=schema)
    if isinstance(answer, str) and answer.endswith("}"):
        jsonschema.validate(json.loads(answer), schema)
    else:  # it has run into max_tokens, or the number is named
        assert isinstance(answer, str) or "the model wrote" in str(answer)


def test_whole_numbers_text_and_a_number_that_does_not_fit(say):
    assert (
        say('{"a": 1.234, "b": "1,234 猫"}', schema=having(a=INTEGER, b={"type": "string"}))
        == '{"a": 1234, "b": "1,234 猫"}'
    )
    assert say('{"a": 2,000.00}', json_object=True) == '{"a": 2000.00}'
    assert say('{"a": 12, "more": 1}', schema=having(a=NUMBER)) == '{"a": 12}'
    assert say('{"a": 1234}', schema=having(a=INTEGER | {"maximum": 999})) == '{"a": 123}'  # as any constraint does
    error = say('{"a": 1,234}', schema=having(a=INTEGER | {"maximum": 999}))
    assert (type(error), "wrote 1,234" in str(error)) == (InputError, True)


def test_each_caller_hears_that_a_fraction_was_cut(say):
    for heard in ([], []):
        context = copy_context()
        context.run(caller_notices.set, Notices(heard.append))
        assert context.run(say, '{"a": 1,234.50}', schema=having(a=INTEGER)) == '{"a": 1234}'
        assert heard == ["The model wrote 1,234.50 where the schema takes a whole number."]


@settings(max_examples=25)
@given(
    st.recursive(
        st.integers(-(10**7), 10**7)
        | st.floats(allow_nan=False, allow_infinity=False, width=16)
        | st.text('1,. "\\', max_size=5),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
        max_leaves=3,
    ),
    st.sampled_from([(",", ":"), (", ", ": ")]),
)
def test_json_that_is_right_already_stays_as_it_is(say, value, separators):
    text = json.dumps({"a": value}, separators=separators)
    assert say(text, json_object=True) == text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"total": "number", "title": "text"}, "example of the answer"),
        ({"name": "a", "schema": NUMBER}, "under 'schema'"),
    ],
)
def test_a_schema_that_constrains_nothing_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        SamplingParams(schema=schema)


@pytest.mark.full
def test_the_default_model_reads_a_receipt():
    draw = ImageDraw.Draw(receipt := PIL.Image.new("RGB", (512, 512), "white"))
    for number, line in enumerate(["RECEIPT", "Oak Furniture", "", "Total: $1,234.50", "", "PAID"]):
        draw.text((30, 40 + number * 64), line, fill="black", font_size=42)
    question = [user(receipt, "What is the total, and is it paid? Answer in JSON.")]
    with LLM(SMOLVLM) as llm:
        (result,) = llm.chat(
            question, SamplingParams(schema=having(total=NUMBER, paid={"type": "boolean"})), detail="low"
        )
    assert json.loads(result.outputs[0].text)["total"] == 1234.5
