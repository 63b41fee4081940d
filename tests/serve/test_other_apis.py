"""The openai, anthropic and ollama packages, on the APIs that are read as chats."""

import base64
import json

import anthropic
import ollama
import openai
import pydantic
import pytest

from tests.serve.test_tools import TOOLS, TWO_CALLS, WEATHER
from tests.support.helpers import encoded, noise
from tests.support.server import CHAT, asking, data_uri
from vlm.runners.protocols.conversations import ConversationStore, Stored

PICTURE = noise(1)
BASE64 = base64.b64encode(encoded(PICTURE)).decode()
CALLING = f"SAY[[<think>Hm.</think>{TWO_CALLS}]]"
CALLS = [("weather", {"unit": "C"}), ("time", {})]
FUNCTIONS = [tool["function"] for tool in TOOLS]


class Flag(pydantic.BaseModel):
    is_set: bool


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0).messages


def as_chat(server, *messages, **fields):
    """The text and the prompt's length, which an equal prompt must give in any API."""
    answer = server.ask(CHAT, messages=messages, **{"max_tokens": 12} | fields)
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


@pytest.fixture(scope="module")
def expected(server):
    return as_chat(server, asking("Be brief.", role="system"), asking(PICTURE, "What?"))


def after_calls(rigged):
    """The length of the prompt that holds both calls and their results."""
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    reply = {"role": "assistant", "content": "One moment.", "tool_calls": calls}
    results = [asking(PICTURE, "Sunny", role="tool"), asking("Noon", role="tool")]
    return as_chat(rigged, asking(CALLING), reply, *results, tools=TOOLS, max_tokens=1)[1]


def test_anthropic_with_an_image(server, expected):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    fields = {"model": "any", "system": "Be brief.", "messages": [asking(image, "What?")]}
    with claude(server).stream(**fields, max_tokens=12) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, claude(server).create(**fields, max_tokens=12)):
        usage = message.usage
        assert (message.content[0].text, usage.input_tokens + usage.cache_read_input_tokens) == expected
        assert (message.stop_reason, usage.output_tokens) == ("max_tokens", 12)
    assert claude(server).count_tokens(**fields).input_tokens == expected[1]
    parsed = claude(server).parse(**fields, max_tokens=99, output_format=Flag).parsed_output
    assert isinstance(parsed, Flag)


def test_anthropics_tool_loop(rigged):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}, {"name": "time"}]
    fields = {"model": "any", "tools": tools, "messages": [asking(CALLING)]}
    with claude(rigged).stream(**fields, max_tokens=300) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, claude(rigged).create(**fields, max_tokens=300)):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text.strip(), message.stop_reason) == ("Hm.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
    text.text = text.text.strip()
    image = {"type": "image", "source": {"type": "url", "url": data_uri(PICTURE)}}
    contents = zip(calls, (asking(image, "Sunny")["content"], "Noon"), strict=True)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": content} for call, content in contents]
    fields["messages"] += [{"role": "assistant", "content": message.content}, asking(*results)]
    assert claude(rigged).count_tokens(**fields).input_tokens == after_calls(rigged)
    stopped = claude(rigged).create(model="a", messages=[asking("SAY[[a;b]]")], max_tokens=9, stop_sequences=[";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a", "stop_sequence", ";")


def test_ollama_with_an_image(server, expected):
    client, fields = ollama.Client(server.url), {"model": "any:latest", "options": {"num_predict": 12, "num_ctx": 99}}
    images = [encoded(PICTURE)]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What?", "images": images}]
    whole, lines = client.chat(messages=messages, **fields), list(client.chat(messages=messages, stream=True, **fields))
    assert (whole.message.content, whole.prompt_eval_count) == expected
    assert ("".join(line.message.content for line in lines), lines[-1].prompt_eval_count) == expected
    assert (lines[-1].done, lines[-1].done_reason, lines[-1].eval_count) == (True, "length", 12)
    assert client.generate(prompt="What?", system="Be brief.", images=images, **fields).response == expected[0]
    raw = server.ask("/v1/completions", prompt="Once", max_tokens=12)["choices"][0]["text"]
    assert client.generate(prompt="Once", raw=True, **fields).response == raw
    Flag.model_validate_json(client.generate("any", "Hi", format=Flag.model_json_schema()).response)
    assert client.generate("any", "Hi", options={"num_predict": -1, "stop": [raw[:1], "e"]}).done
    assert client.generate("any").done_reason == "load"
    assert "options.num_ctx" in server.log


def test_ollamas_other_routes(server):
    client = ollama.Client(server.url)
    (listed,) = client.list().models
    assert "vision" in client.show(listed.model).capabilities
    vectors = [item["embedding"] for item in server.ask("/v1/embeddings", input=["a", "b"])["data"]]
    assert client.embed(listed.model, ["a", "b"]).embeddings == [pytest.approx(one, abs=1e-5) for one in vectors]


def test_ollamas_tool_loop(rigged):
    client, messages = ollama.Client(rigged.url), [{"role": "user", "content": CALLING}]
    message = client.chat("any", messages, tools=TOOLS).message
    assert (message.thinking, message.content.strip()) == ("Hm.", "One moment.")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    message.content = message.content.strip()
    results = [{"role": "tool", "content": "Sunny", "images": [BASE64]}, {"role": "tool", "content": "Noon"}]
    body = {"messages": [*messages, message.model_dump(), *results], "tools": TOOLS, "options": {"num_predict": 1}}
    assert rigged.ask("/api/chat", **body, stream=False)["prompt_eval_count"] == after_calls(rigged)


def test_responses_with_an_image_and_a_follow_up(server, expected):
    responses, parts = server.openai.responses, [{"type": "input_image", "image_url": data_uri(PICTURE)}]
    question = {"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}
    fields = {"model": "any", "instructions": "Be brief.", "input": [question], "max_output_tokens": 12}
    with responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected[0]
    first = responses.create(**fields)
    for response in (first, events[-1].response, responses.retrieve(first.id)):
        assert (response.output_text, response.usage.input_tokens, response.status) == (*expected, "incomplete")
    second = responses.create(input="Why?", previous_response_id=first.id, max_output_tokens=12, store=False)
    history = [asking(PICTURE, "What?"), asking(expected[0], role="assistant"), asking("Why?")]
    assert (second.output_text, second.usage.input_tokens) == as_chat(server, *history)
    responses.delete(first.id)
    for gone in (first, second):
        with pytest.raises(openai.NotFoundError, match="response_store_size"):
            responses.create(input="Why?", previous_response_id=gone.id)
    assert isinstance(responses.parse(model="any", input="Hi", text_format=Flag).output_parsed, Flag)


def test_the_tool_loop_of_responses(rigged):
    fields = {"model": "any", "tools": [{"type": "function", **function} for function in FUNCTIONS]}
    with rigged.openai.responses.stream(input=CALLING, **fields) as stream:
        first = stream.get_final_response()
    thought, text, *calls = first.output
    assert (thought.content[0].text, first.output_text.strip()) == ("Hm.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    image = {"type": "input_image", "image_url": data_uri(PICTURE)}
    outputs = zip(calls, ([image, {"type": "input_text", "text": "Sunny"}], "Noon"), strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": output} for call, output in outputs]
    spaces = len(first.output_text) - len("One moment.")
    resent = {"input": [{"role": "user", "content": CALLING}, thought, text, *calls, *results]}
    for more in ({"input": results, "previous_response_id": first.id}, resent):
        usage = rigged.openai.responses.create(**fields, **more, max_output_tokens=1).usage
        assert usage.input_tokens == after_calls(rigged) + spaces


def test_the_store_forgets_what_was_used_longest_ago():
    store = ConversationStore(10)
    for name, size in [("a", 4), ("b", 4), ("huge", 11), ("c", 4)]:
        store.add(Stored().followed_by({"id": name}, [], size, None))
        store.get("a")
    assert [bool(store.get(name)) for name in ("a", "b", "huge", "c")] == [True, False, False, True]


def test_a_photo_counts_once_for_as_long_as_any_turn_holds_it():
    store = ConversationStore(10_000)
    store.add(Stored().followed_by({"id": "other"}, [], 1000, None))
    store.add(last := Stored().followed_by({"id": "0"}, [], 6000, None))
    for turn in "12345":
        store.add(last := last.followed_by({"id": turn}, [], 10, None))
    assert all(map(store.get, ["other", "0", "5"]))
    store.remove("0")
    store.add(Stored().followed_by({"id": "new"}, [], 6000, None))
    assert not any(map(store.get, "12345"))


def test_errors_take_each_shape_and_the_media_rules_hold(server, tmp_path):
    PICTURE.save(path := tmp_path / "private.png")
    with pytest.raises(anthropic.BadRequestError, match=r"allowed.local.media.path") as caught:
        image = {"type": "image", "source": {"type": "url", "url": path.as_uri()}}
        claude(server).create(model="any", messages=[asking(image)], max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match=r"allowed.local.media.path"):
        server.openai.responses.create(input=[asking({"type": "input_image", "image_url": path.as_uri()})])
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\].name"):
        server.openai.responses.create(input="Hi", tools=[{"type": "function"}])
    for body, cause in [({"images": [str(path)]}, "data URI"), ({"prompt": "a", "suffix": "b"}, "suffix")]:
        response = server.post("/api/generate", **body)
        assert (response.status_code, cause in response.json()["error"]) == (400, True), response.text


def test_a_failure_in_a_stream_reaches_each_client(rigged):
    with pytest.raises(anthropic.APIStatusError, match="memory"):
        list(claude(rigged).create(model="any", messages=[asking("HUGE")], max_tokens=1, stream=True))
    with pytest.raises(ollama.ResponseError, match="memory"):
        list(ollama.Client(rigged.url).generate("any", "HUGE", stream=True))
    with pytest.raises(openai.APIError, match="memory"):
        list(rigged.openai.responses.create(input="HUGE", stream=True))
