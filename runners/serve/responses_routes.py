"""The routes of OpenAI's Responses API."""

from functools import partial

from starlette.responses import Response

from vlm.core.errors import shorten
from vlm.runners.protocols.chat import Chat
from vlm.runners.protocols.context import blaming
from vlm.runners.protocols.conversations import Stored
from vlm.runners.protocols.responses_body import Items, ResponsesBody
from vlm.runners.protocols.responses_reply import ResponseWriter
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve.owners import current_owner, is_visible
from vlm.runners.serve.replying import reply
from vlm.runners.serve.responses import ApiError, json_response, named_event_stream, to_bytes
from vlm.runners.serve.service import CallDependency, Hub, new_router

router = new_router()


def _found(hub: Hub, response_id: str, param: str | None = None) -> Stored:
    if (stored := hub.responses.get(response_id)) is None or not is_visible(stored.owner, hub.options):
        reason = "The server keeps only the latest responses (response_store_size), and none over a restart."
        raise ApiError(404, f"There is no response '{shorten(response_id)}'. {reason}", param)
    return stored


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, call: CallDependency) -> Response:
    store, earlier = call.hub.responses, Stored()
    if previous := body.previous_response_id:
        earlier = _found(call.hub, previous, "previous_response_id")
    asked = body.messages()

    def keep(response: Json) -> None:
        if body.store:
            turn = asked + Items.model_validate({"input": response["output"]}).messages()
            size = call.body_size + 2 * len(to_bytes(response))
            store.add(earlier.followed_by(response, turn, size, current_owner.get()))

    writer = ResponseWriter(body, call.model_name(body), keep)
    with blaming({None: "input", "messages": "input"}):
        chat = Chat(as_chat := body.as_chat(earlier.messages + asked), call.service.context)
        group = await call.submit(await call.service.read(as_chat, chat.requests), body.stream)
        return await reply(chat, group, writer, partial(named_event_stream, "/v1/responses") if body.stream else None)


@router.get("/v1/responses/{response_id}")
async def get_response(response_id: str, call: CallDependency) -> Response:
    return json_response(_found(call.hub, response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: CallDependency) -> Response:
    _found(call.hub, response_id)
    call.hub.responses.remove(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
