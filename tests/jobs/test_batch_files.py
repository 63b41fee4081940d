import json
from pathlib import Path

from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.support.helpers import greedy, noise, user
from tests.support.server import CHAT, asking, image_part

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"const": {"a": 1}}}}


def line(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body})


def write_batch(photos):
    lines = [
        line("chat", messages=[asking(image_part("a.png"), "What?")]),
        line("text", "/v1/completions", prompt=["One", "Two"], max_tokens=3),
        line("vector", "/v1/embeddings", input="Hello"),
        line(
            "tool",
            messages=[asking("Go")],
            tools=[TOOL],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=200,
        ),
        "",
        line("stream", messages=[asking("Hi")], stream=True),
        line("hot", messages=[asking("Hi")], temperature=-1),
        line("long", "/v1/completions", prompt=["Short", "x" * 2000]),
        line("where", "/v1/audio/speech"),
        '{"custom_id": "torn',
    ]
    (photos / "batch.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")


def test_a_batch_file_is_answered_in_its_own_format(job, photos, qwen_llm):
    write_batch(photos)
    flags = ("--input", "photos/batch.jsonl", "--output", "out.jsonl", "--report", "page.html")
    done = job(*flags)
    assert (done.code, done.err.count("names the model 'gpt-4o'"), "POST" in done.err.replace("must POST", "")) == (
        1,
        1,
        False,
    )
    rows = list(map(json.loads, Path("out.jsonl").read_bytes().splitlines()))
    assert {frozenset(row) for row in rows} == {frozenset({"id", "custom_id", "response", "error"})}
    assert [row["response"]["status_code"] for row in rows] == [200] * 4 + [400] * 5
    assert [row["custom_id"] for row in rows[:5]] == ["chat", "text", "vector", "tool", "stream"]
    chat, text, vector, tool, *_ = (row["response"]["body"] for row in rows)
    (expected,) = qwen_llm.chat([user(photos / "a.png", "What?")], greedy(5, ignore_eos=False))
    assert ChatCompletion.model_validate(chat).choices[0].message.content == expected.outputs[0].text
    assert Completion.model_validate(text).usage.completion_tokens == 6
    assert (
        CreateEmbeddingResponse.model_validate(vector).data[0].embedding == qwen_llm.embed("Hello")[0].outputs.embedding
    )
    assert json.loads(tool["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
    for row, cause in zip(
        rows[4:], [":6: A batch", ":7: temperature", ":8: The prompt needs", ":9: A batch", ":10: "], strict=True
    ):
        assert cause in row["error"]["message"]
    noise(3).save(photos / "a.png")
    assert "1 succeeded, 3 done before, 5 failed" in job(*flags).err


def test_a_dry_run_finds_the_same_bad_lines(job, photos):
    write_batch(photos)
    done = job("--input", "photos/batch.jsonl", "--dry-run")
    assert ("4 can run, 5 failed" in done.err, " route" in done.err) == (True, False), done.err


def test_a_damaged_first_line_and_a_wrong_method_are_answered_as_batch_lines(job, photos):
    good = line("good", messages=[asking("Hi")])
    (photos / "batch.jsonl").write_text(
        "\n".join(["# exported", good.replace("POST", "GET"), good.replace("good", "b")])
    )
    rows = list(map(json.loads, job("--input", "photos/batch.jsonl").out.split("\n")[:-1]))
    problems = {row["custom_id"]: row["error"] and row["error"]["message"] for row in rows}
    assert (":1: " in problems["1"], "not 'GET'" in problems["good"], problems["b"]) == (True, True, None)
