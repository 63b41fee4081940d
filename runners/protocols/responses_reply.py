"""The replies of OpenAI's Responses API."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from vlm.runners.protocols.other_apis import Ending
from vlm.runners.protocols.replies import Piece, Thought
from vlm.runners.protocols.responses_body import ResponsesBody
from vlm.runners.protocols.responses_tools import flat_tools
from vlm.runners.protocols.schemas import Json


def _new_id(prefix: str) -> str:
    """Not made from X-Request-Id, which a client chooses: whoever knows a response's id can read it."""
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseWriter:
    """Writes a reply as a list of items."""

    streams_calls = True

    def __init__(self, body: ResponsesBody, model: str, on_finish: Callable[[Json], None]) -> None:
        self._items: list[Json] = []
        self._numbers, self._on_finish = itertools.count(), on_finish
        self._tools = {tool.name: tool for tool in flat_tools(body.tools)}
        echoed = body.model_dump(by_alias=True, exclude={"input", "stream", *(body.model_extra or ())})
        self.whole: Json = echoed | {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self.whole |= {"model": model, "status": "in_progress", "output": self._items}
        self.whole |= {"error": None, "incomplete_details": None, "usage": None}

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self.whole | {"output": []})
        yield self._event("in_progress", response=self.whole | {"output": []})

    def add(self, piece: Piece) -> Iterator[Json]:
        if not isinstance(piece, str | Thought):
            if not piece.continues:
                yield from self._open("fc", call_id=piece.id, **self._tools[piece.name].call_fields())
            item = self._items[-1]
            item["arguments"] = item.get("arguments", "") + piece.arguments
            if item["type"] == "function_call":
                yield self._in_item("function_call_arguments.delta", delta=piece.arguments)
            return
        kind, text = ("message", piece) if isinstance(piece, str) else ("reasoning", piece.text)
        if not self._items or self._items[-1]["type"] != kind:
            if kind == "message":
                yield from self._open("msg", type=kind, role="assistant", content=[])
                part: Json = {"type": "output_text", "text": "", "annotations": []}
            else:
                yield from self._open("rs", type=kind, summary=[], content=[])
                part = {"type": "reasoning_text", "text": ""}
            self._items[-1]["content"].append(dict(part))
            yield self._in_item("content_part.added", content_index=0, part=part)
        (part,) = self._items[-1]["content"]
        part["text"] += text
        yield self._in_item(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def finish(self, ending: Ending) -> Iterator[Json]:
        if not self._items:
            yield from self.add("")
        counts, status = ending.result.usage, "incomplete" if ending.reason == "length" else "completed"
        yield from self._close(status)
        self.whole["status"] = status
        self.whole["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.whole["usage"] = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},  # not counted apart
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        self._on_finish(self.whole)  # before the client hears of it, and asks to go on
        yield self._event(status, response=self.whole)

    def _open(self, prefix: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._items.append(item := {"id": _new_id(prefix), "status": "in_progress", **fields})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=deepcopy(item))

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            if item["type"] == "function_call":
                yield self._in_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            elif item["type"] == "custom_tool_call":  # the model has written its text as JSON
                with suppress(ValueError):  # it was cut short
                    item["input"] = json.loads(item.pop("arguments"))["input"]
                yield self._in_item("custom_tool_call_input.delta", delta=item["input"])
                yield self._in_item("custom_tool_call_input.done", input=item["input"])
            for part in item.get("content", ()):
                yield self._in_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._in_item("content_part.done", content_index=0, part=part)
            item["status"] = status
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _in_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
