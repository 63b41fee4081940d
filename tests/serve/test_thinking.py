import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.serve.conftest import TOOL_TEMPLATE
from tests.serve.test_tools import TOOLS, both_ways, calls_of
from tests.support.server import asking, serving
from vlm.core.thinking import ThinkingSplitter

CALL = '<tool_call>{"name": "time", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module", params=[[], pytest.param(["--enable-shm"], marks=pytest.mark.full)])
def thinker(tiny_qwen, request):
    """Its template opens the thought, as Qwen3.5's does."""
    template = TOOL_TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}"
    with serving(tiny_qwen, "--chat-template", template, *request.param, rigged=not request.param) as started:
        yield started


def split(prompt, pieces):
    splitter = ThinkingSplitter(prompt)
    parts = [*(splitter.feed(piece, False) for piece in pieces), splitter.feed("", True)]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("Q", "\n<think>\n1 < 2\n</think>\n\nYes. ", ("1 < 2", "Yes. ")),
        ("Q<think>\n", "Hm.</think>A </think>", ("Hm.", "A </think>")),
        ("Q<think>", "Cut short </thi", ("Cut short </thi", "")),
        ("Q<think></think>", " Write <think>.", ("", " Write <think>.")),
        (None, " <thi", ("", " <thi")),
    ],
)
def test_what_is_thinking(prompt, text, expected):
    assert split(prompt, [text]) == split(prompt, text) == expected


@given(
    st.sampled_from(["", "<think>"]), st.lists(st.sampled_from(["<think>", "</think>", "</", "think>", "<", " ", "a"]))
)
def test_it_does_not_matter_how_the_text_arrives(prompt, pieces):
    assert split(prompt, pieces) == split(prompt, ["".join(pieces)]) == split(prompt, "".join(pieces))


def test_a_call_inside_the_thinking_is_no_call(rigged):
    prompt = f"SAY[[<think>{CALL}</think>\n\nNo need.]]"
    message = both_ways(rigged, prompt).message
    assert (message.reasoning, message.reasoning_content, message.content) == (CALL, CALL, "No need.")
    assert message.tool_calls is None
    stream = rigged.chat(prompt, stream=True, max_tokens=99)
    assert "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in stream) == CALL


def test_a_constraint_waits_for_the_end_of_the_thinking(thinker):
    end = thinker.ask("/tokenize", prompt="<|im_end|>")["tokens"][0]
    fields = {"extra_body": {"guided_choice": ["yes"]}, "logit_bias": {end: 100}, "max_tokens": 9}
    (choice,) = thinker.chat("Hi", **fields).choices
    assert (choice.message.content, choice.finish_reason) == ("", "length")
    assert thinker.chat("Hi", reasoning_effort="none", **fields).choices[0].message.content == "yes"


@pytest.mark.parametrize("thinker", [[]], indirect=True)
def test_schemas_and_forced_calls_after_thinking(thinker):
    prompt, schema = "SAY[[Not {JSON.</think>Prose]]", {"properties": {"a": {"const": 1}}, "required": ["a"]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"type": "object"}}}
    message = thinker.chat(prompt, response_format=form).choices[0].message
    assert (message.reasoning, json.loads(message.content)) == ("Not {JSON.", {"a": 1})
    message = both_ways(thinker, prompt, tool_choice=TOOLS[1]).message
    assert (message.reasoning, calls_of(message)) == ("Not {JSON.", [("time", {})])
    tokens = thinker.ask("/tokenize", messages=[asking("Hi")], reasoning_effort="none")
    assert "<think>" not in thinker.ask("/detokenize", **tokens)["prompt"]
