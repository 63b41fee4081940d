"""Runs a chat for an API that has its own form of reply."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import Response

from vlm.core.events import Accepted, Token
from vlm.runners.protocols.chat import Chat
from vlm.runners.protocols.other_apis import Ending, Writer
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve.host import RequestGroup
from vlm.runners.serve.responses import json_response

Stream = Callable[[AsyncIterator[list[Json]]], Response]


async def reply(chat: Chat, group: RequestGroup, writer: Writer, stream: Stream | None) -> Response:
    if stream:
        return stream(_events(chat, group, writer, writer.streams_calls))
    async for _ in _events(chat, group, writer, in_stretches=False):
        pass
    return json_response(writer.whole)


async def _events(chat: Chat, group: RequestGroup, writer: Writer, in_stretches: bool) -> AsyncIterator[list[Json]]:
    parser, (result,) = chat.parser(None, in_stretches), group.results
    async for events in group.batches():
        written: list[Json] = []
        for _, event in events:
            if isinstance(event, Accepted):
                parser = chat.parser(event.prompt, in_stretches)
                written += writer.start(len(event.prompt_token_ids))
            elif isinstance(event, Token):
                for piece in parser.feed(event.text, is_last=event.finish_reason is not None):
                    written += writer.add(piece)
        yield written
    yield list(writer.finish(Ending(chat.finish_reason(result.outputs[0].finish_reason, parser), result)))
