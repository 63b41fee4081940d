"""Anthropic's routes."""

from functools import partial

from starlette.responses import Response

from vlm.runners.protocols.anthropic import MessagesBody, MessageWriter
from vlm.runners.protocols.chat import Chat
from vlm.runners.serve.replying import reply
from vlm.runners.serve.responses import json_response, named_event_stream
from vlm.runners.serve.service import CallDependency, new_router

router = new_router()


@router.post("/v1/messages")
async def messages(body: MessagesBody, call: CallDependency) -> Response:
    writer = MessageWriter(call.id, call.model_name(body))
    chat = Chat(as_chat := body.as_chat(), call.service.context)
    group = await call.submit(await call.service.read(as_chat, chat.requests), body.stream)
    return await reply(chat, group, writer, partial(named_event_stream, "/v1/messages") if body.stream else None)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, call: CallDependency) -> Response:
    call.model_name(body)
    service, as_chat = call.service, body.as_chat()
    (request,) = await service.read(as_chat, Chat(as_chat, service.context).requests)
    return json_response({"input_tokens": len(await service.off_loop(service.client.tokenize, request))})
