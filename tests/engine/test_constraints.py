"""Constrained output. A random model has no wish to comply, so whatever complies is the grammar's doing."""

import json
import re

import jsonschema
import pytest

from vlm import LLM, GuidedDecodingParams, InputError, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "名字": {"type": "string", "maxLength": 4},
        "total": {"type": "integer", "minimum": 1, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["名字", "total", "tags"],
    "additionalProperties": False,
}


def texts(llm, **fields):
    (result,) = llm.generate("Go", SamplingParams(**{"n": 8, "seed": 1, "max_tokens": 200} | fields))
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [output.text for output in result.outputs]


@pytest.fixture(scope="module", params=["tiny_text", "old_llama"])
def llm(request):
    with LLM(request.getfixturevalue(request.param)) as loaded:
        yield loaded


def test_a_schema(llm):
    answers = texts(llm, schema=SCHEMA)
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 1


def test_patterns_choices_and_grammars(llm):
    assert all(re.fullmatch(r"[0-9]{3}-(猫|狗)+!", text) for text in texts(llm, regex=r"[0-9]{3}-(猫|狗){1,3}!"))
    choices = ['say "yes"', "a|b", "a|b\\c", "不"]
    assert set(texts(llm, guided_decoding=GuidedDecodingParams(choice=choices), n=32, temperature=9)) <= set(choices)
    for grammar in ('root ::= "x" [0-9]', 'start: "x" /[0-9]/'):
        assert all(re.fullmatch("x[0-9]", text) for text in texts(llm, grammar=grammar))


def test_whitespace_cannot_run_away(text_llm):
    tokenizer = text_llm.get_tokenizer()
    blanks = {tokenizer.encode(blank)[0]: 100 for blank in " \n\t\r"}
    for answer in texts(text_llm, schema=SCHEMA, logit_bias=blanks):
        assert answer == json.dumps(json.loads(answer), ensure_ascii=False)


def test_a_constraint_that_cannot_be_met_fails_alone(text_llm):
    impossible, fine = text_llm.generate(
        ["Go"] * 2, [SamplingParams(regex="a", allowed_token_ids=[0]), SamplingParams(regex="a")]
    )
    assert "rules out every token" in str(impossible.error)
    assert fine.outputs[0].text == "a"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "("}, "regex cannot be used"),
        ({"schema": {"type": "colour"}}, "colour"),
        ({"schema": {"$ref": "#/$defs/gone"}}, "schema cannot be used"),
        ({"grammar": "start: nothing"}, "grammar cannot be used"),
        ({"regex": "a", "choice": ["a"]}, "together"),
    ],
)
def test_a_bad_constraint_is_refused(text_llm, fields, cause):
    with pytest.raises(InputError, match=cause):
        text_llm.generate("Go", SamplingParams(**fields))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_schema_flag(cli, tiny_text, tmp_path, encoding):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    row = json.loads(cli("generate", "Go", "-m", tiny_text, "--schema", tmp_path / "schema.json", "--json").out)
    jsonschema.validate(row["json"], SCHEMA)
    assert json.loads(row["text"]) == row["json"]


def test_json_that_is_cut_short_fails_the_row(cli, tiny_text):
    done = cli("generate", "Go", "-m", tiny_text, "--schema", json.dumps(SCHEMA), "--max-tokens", 5, "--json")
    assert (done.code, json.loads(done.out)["json"]) == (1, None)
    assert "max_tokens" in done.err
