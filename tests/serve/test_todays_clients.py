"""What Codex, Claude Code and Ollama's clients send, and every reply against its SDK's own types."""

import json
import os
from itertools import accumulate, pairwise

import anthropic
import ollama
import openai
import pytest
from pydantic import TypeAdapter

from tests.serve.conftest import TOOL_TEMPLATE
from tests.serve.test_other_apis import CALLING, FUNCTIONS, claude
from tests.support.helpers import ROOT, noise, run_process
from tests.support.server import CHAT, asking, refusal, serving
from tests.support.tiny import make_qwen_vl
from vlm.core.events import Logprob
from vlm.runners.protocols.logprobs import CompletionLogprobs

LOOK = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {}}}
CODEX_TOOLS = [
    {"type": "namespace", "name": "garden", "description": "Tools.", "tools": [LOOK]},
    {"type": "custom", "name": "edit", "format": {"type": "text"}},
    {"type": "web_search"},
]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def validated(server, path, kind, **body):
    """Returns a stream's events. An SDK builds its objects without checking them."""
    lines = server.post(path, **body, stream=True).text.splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith(("data: {", "{"))]
    assert events
    return list(map(TypeAdapter(kind).validate_json, events))


def test_namespaces_and_custom_tools(rigged):
    body = {"input": f"SAY[[{call('garden__look')}{call('edit', input='a b')}]]", "tools": CODEX_TOOLS}
    events = validated(rigged, "/v1/responses", openai.types.responses.ResponseStreamEvent, **body)
    look, edit = (response := events[-1].response).output
    assert (look.name, look.namespace, edit.type, edit.input) == ("look", "garden", "custom_tool_call", "a b")
    assert "web_search" in rigged.log
    results = [{"type": f"{one.type}_output", "call_id": one.call_id, "output": "Done"} for one in (look, edit)]
    resent = [{"role": "user", "content": body["input"]}, *(one.to_dict() for one in (look, edit)), *results]
    following = ({"input": results, "previous_response_id": response.id}, {"input": resent})
    counts = {rigged.ask("/v1/responses", **one, max_output_tokens=1)["usage"]["input_tokens"] for one in following}
    assert len(counts) == 1


def test_every_reply_has_its_sdks_type(rigged):
    chat = {"messages": [asking(CALLING)], "tools": [{"type": "function", "function": one} for one in FUNCTIONS]}
    tools = [{"type": "function", "parameters": None, "strict": False} | one for one in FUNCTIONS]
    messages = chat | {"tools": [{"name": one["name"], "input_schema": one.get("parameters")} for one in FUNCTIONS]}
    types = openai.types
    for path, body, whole, event in (
        (CHAT, chat | {"logprobs": True}, types.chat.ChatCompletion, types.chat.ChatCompletionChunk),
        (
            "/v1/responses",
            {"input": CALLING, "tools": tools},
            types.responses.Response,
            types.responses.ResponseStreamEvent,
        ),
        ("/v1/messages", messages, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        ("/api/chat", chat | {"messages": [{"role": "user", "content": CALLING}]}, *[ollama.ChatResponse] * 2),
        ("/api/generate", {"prompt": CALLING}, *[ollama.GenerateResponse] * 2),
        ("/v1/completions", {"prompt": "SAY[[a]]", "logprobs": 1}, types.Completion, None),
    ):
        whole.model_validate(rigged.ask(path, **body, stream=False))
        if event:
            validated(rigged, path, event, **body)
    types.CreateEmbeddingResponse.model_validate(rigged.ask("/v1/embeddings", input="a"))


def test_claude_codes_requests(server):
    def ask(stamp, *messages):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Rules. " * 20)
        ]
        return claude(server).create(model="any", max_tokens=1, system=system, messages=[asking("Hi"), *messages])

    assert ask(1).usage.cache_read_input_tokens + 100 < ask(2).usage.cache_read_input_tokens
    search = [{"type": "redacted_thinking", "data": "x"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "g"}]}
    assert ask(3, asking(*search, role="assistant"), asking(found)).usage.output_tokens == 1
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        ask(4, asking("x" * 5000))


def test_ollamas_clients(server):
    client, short = ollama.Client(server.url), {"options": {"num_predict": 3}}
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    (running,) = client.ps().models
    assert (running.size > 0, running.size_vram, running.details.family) == (True, 0, "qwen2_5_vl")
    assert client.show("any").capabilities == ["completion", "tools", "vision"]
    assert client.embeddings("any", "Hi").embedding == client.embed("any", "Hi").embeddings[0]
    first = client.generate("any", "One", **short)
    second = client.generate("any", "Two", context=first.context, **short)
    turns = zip(("user", "assistant", "user"), ("One", first.response, "Two"), strict=True)
    chat = client.chat("any", [{"role": role, "content": text} for role, text in turns], **short)
    assert (second.response, second.prompt_eval_count) == (chat.message.content, chat.prompt_eval_count)
    assert second.load_duration > 0
    assert server.post("/api/generate", prompt="Two", context=[1, 2]).status_code == 400


def test_processor_settings_that_transformers_accepts(server):
    def tokens(**settings):
        return server.post(CHAT, messages=[asking(noise(0, 200, 200))], max_tokens=1, mm_processor_kwargs=settings)

    usual = tokens(do_resize=True, patch_size=14, return_tensors="pt", do_image_splitting=False).json()["usage"]
    assert tokens(images_kwargs={"max_pixels": 3136}).json()["usage"]["prompt_tokens"] < usual["prompt_tokens"]
    assert "can only be 14" in refusal(tokens(patch_size=16))["message"]


@pytest.mark.parametrize("sizes", [(3, 1, 1, 2, 2, 1), (1, 5, 3, 1), (2, 2, 4, 2), (4, 1, 1, 3, 1)])
def test_text_offsets_follow_the_bytes(sizes):
    whole, ends = "😀a😀b".encode(), list(accumulate(sizes, initial=0))
    scores = [{0: Logprob(0, 1, "", whole[a:b])} for a, b in pairwise(ends[1:])]
    offsets = CompletionLogprobs().add([0] * len(sizes), [None, *scores], whole.decode())["text_offset"]
    assert offsets == [len(whole[:end].decode(errors="ignore")) for end in ends[:-1]]


@pytest.mark.full
@pytest.mark.parametrize("client", ["codex", "claude"])
def test_the_real_command_finishes_a_tool_loop(client, tmp_path):
    model = make_qwen_vl(tmp_path / "model", max_position_embeddings=2**17)
    (work := tmp_path / "work").mkdir()
    (work / "note.txt").write_text("NOW[[The loop is finished.]]")  # an order, once the model has been shown it
    with serving(model, "--chat-template", TOOL_TEMPLATE, rigged=True) as server:
        # Anything that is not for the server stops at it too, as a proxy that it is not.
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), server.url)
        if client == "codex":
            provider = f'model_providers.vlm={{name="vlm", base_url="{server.url}/v1"}}'
            settings = ["model_provider=vlm", provider, "analytics.enabled=false", "features.plugins=false"]
            settings.append("check_for_update_on_startup=false")
            words = ["exec", "--skip-git-repo-check", "-m", "any", *(f"--config={one}" for one in settings)]
            words += [f"SAY[[{call('exec_command', cmd='cat note.txt')}]]"]
        else:
            variables |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "none"}
            variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
            words = ["--model", "any", "-p", f"SAY[[{call('Read', file_path=str(work / 'note.txt'))}]]"]
        done = run_process(ROOT / "build/clients/node_modules/.bin" / client, *words, cwd=work, env=variables)
        assert (done.returncode, done.stdout.strip()) == (0, "The loop is finished."), done.stderr + server.log
