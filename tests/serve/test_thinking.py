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
        ("Q", "[THINK]a[1][/THINK]b", ("a[1]", "b")),
        ("Q", "<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes")),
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


@pytest.mark.parametrize("thinker", [[]], indirect=True)
def test_a_budget_ends_the_thought_and_a_job_has_it_apart(thinker, rigged, cli):
    letters = {"allowed_token_ids": [65, 66], "thinking_token_budget": 5}
    message = thinker.chat("Hi", max_tokens=16, extra_body=letters).choices[0].message
    assert (len(message.reasoning), len(message.content)) == (5, 16 - 5 - len("</think>"))
    unopened = rigged.chat("SAY[[<think>abcdefghijklmnop]]", extra_body={"thinking_token_budget": 3})
    assert (unopened.choices[0].message.reasoning, unopened.choices[0].message.content) == ("abc", "lmnop")
    asking = ["generate", "--server", thinker.url, "--schema", '{"const": 1}']
    row = json.loads(cli(*asking, "--input", "-", stdin=b"SAY[[Hm.</think>1]]").out)
    assert (row["reasoning"], row["text"], row["json"]) == ("Hm.", "1", 1)
    done = cli(*asking, "SAY[[Hm.</think>1]]")
    assert (done.out, "Hm.\n" in done.err) == ("1\n", True)
    assert "reasoning" not in json.loads(cli(*asking, "Hi", "--reasoning-effort", "none", "--json").out)
