"""JSON, streams, and errors in each API's shape."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Scope

from vlm.core.errors import ContextLengthError, InputError, VlmError
from vlm.runners.protocols import anthropic
from vlm.runners.protocols.context import invalid_body
from vlm.runners.protocols.schemas import Json

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_WORKER_ROUTES = ("/worker_generate", "/worker_generate_stream", "/worker_get_embeddings", "/count_token")
_ENCODER = msgspec.json.Encoder()
_INTERNAL_ERROR, _OUT_OF_MEMORY, _OVERLOADED = 50001, 50002, 42903


class ApiError(HTTPException):
    """An error with its HTTP status, and the field that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param, self.code = param, code or HTTPStatus(status).name.lower()
        self.lengths: tuple[int, int] | None = None


class ShuttingDown(VlmError):
    """The server is stopping, and the request has not finished in time."""


def to_bytes(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)  # it holds the GIL for a tenth as long
    except UnicodeEncodeError:  # a client's text may hold half a surrogate pair, which only an escape can carry
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=msgspec.structs.asdict)
        return text.encode(errors="backslashreplace")


def _lines(values: list[Json]) -> bytes:
    try:
        return _ENCODER.encode_lines(values)
    except UnicodeEncodeError:
        return b"".join(to_bytes(value) + b"\n" for value in values)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_bytes(value), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return as_api_error(invalid_body(error.errors(), skip=1))
        case ContextLengthError():  # clients shorten their history on this code
            known = ApiError(400, str(error), error.field, code="context_length_exceeded")
            known.lengths = error.lengths
            return known
        case ShuttingDown():
            return ApiError(503, str(error))
        case VlmError():
            return ApiError(400 if isinstance(error, InputError) else 500, str(error), error.field)
    return ApiError(500, "The server failed on this request. Its log says why.")


def route_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def error_body(error: ApiError, route: str) -> Json:
    status = error.status_code
    if route.startswith("/api/"):
        return {"error": error.detail}
    if route.startswith("/v1/messages"):
        return anthropic.error_of(status, error.detail, error.lengths)
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": error.detail, "type": kind, "param": error.param, "code": error.code}}


def worker_failure(error: VlmError | ApiError) -> Json:
    """Returns an error in the shape of FastChat's workers."""
    reason = error.detail if isinstance(error, ApiError) else str(error)
    is_full = isinstance(error, ApiError) and error.status_code == 429
    is_memory = not isinstance(error, InputError) and "memory" in reason.lower()
    code = _OVERLOADED if is_full else _OUT_OF_MEMORY if is_memory else _INTERNAL_ERROR
    return {"text": f"The request failed.\n\n({reason})", "error_code": code}


def error_response(error: Exception, scope: Scope) -> Response:
    known = as_api_error(error)
    if route_of(scope) in _WORKER_ROUTES and known.status_code == 400:  # FastChat reads errors only from the body
        ending = b"\0" if route_of(scope).endswith("stream") else b""
        return Response(to_bytes(worker_failure(known)) + ending, media_type="application/json")
    return json_response(error_body(known, route_of(scope)), known.status_code, known.headers)


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


def event_stream(batches: AsyncIterator[list[Json]]) -> Response:
    """Streams server-sent events as OpenAI's chat does."""

    def framed(chunks: list[Json]) -> bytes:
        return b"data: %s\n\n" % _lines(chunks)[:-1].replace(b"\n", b"\n\ndata: ")

    return _stream(batches, "", framed, b"data: [DONE]\n\n")


def named_event_stream(route: str, batches: AsyncIterator[list[Json]]) -> Response:
    """Streams server-sent events, each named by its type."""

    def framed(event: Json) -> bytes:
        if "type" not in event:  # an error of Responses, whose clients look for its fields in either place
            event = event["error"] | event | {"type": "error"}
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_bytes(event))

    return _stream(batches, route, lambda events: b"".join(map(framed, events)))


def line_stream(batches: AsyncIterator[list[Json]]) -> Response:
    """Streams a line of JSON for each event, as Ollama does."""
    return _stream(batches, "/api/", _lines, media_type="application/x-ndjson")


def _stream(
    batches: AsyncIterator[list[Json]],
    route: str,
    framed: Callable[[list[Json]], bytes],
    last: bytes = b"",
    media_type: str = "text/event-stream",
) -> Response:
    """The status has gone out before an error can happen, so that is an event too."""

    async def body() -> AsyncIterator[bytes]:
        try:
            async for events in batches:
                if events:
                    yield framed(events)
        except VlmError as error:
            yield framed([error_body(as_api_error(error), route)])
        yield last

    return StreamingResponse(
        body(), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type
    )
