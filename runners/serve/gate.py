"""What happens around every request: the key, the size limit, hang-ups, and the log line."""

import asyncio
import hmac
import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPMethod
from urllib.parse import quote

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm.configs.server import ServerSettings
from vlm.core.errors import VlmError, shorten
from vlm.core.outputs import Usage
from vlm.core.text import format_size
from vlm.core.version import version
from vlm.runners.serve.host import RequestGroup
from vlm.runners.serve.keys import ApiKey
from vlm.runners.serve.owners import current_owner, owner_of
from vlm.runners.serve.responses import ApiError, ShuttingDown, error_response, handle_error, route_of

logger = logging.getLogger(__name__)

_OPEN_PATHS, _PROBES = ("/health", "/ready", "/"), ("/health", "/ready", "/metrics")
_SHUTTING_DOWN = "The server is shutting down."
_LAST_UPLOAD_SECONDS = 2
_HUNG_UP = 499


def gated_app(
    routers: Sequence[APIRouter], options: ServerSettings, keys: Sequence[ApiKey] = ()
) -> tuple[FastAPI, "Gate"]:
    """Returns an app with these routes, and the same behind the gate."""
    # FastAPI's own pages load their scripts from a CDN.
    app = FastAPI(title="vlm", version=version(), docs_url=None, redoc_url=None)
    for router in routers:
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, VlmError, Exception):
        app.add_exception_handler(kind, handle_error)
    app.state.statuses = (gate := Gate(app, options, keys)).statuses
    return app, gate


@dataclass(eq=False)
class HttpExchange:
    """One HTTP request. Its engine requests end with it, however it ends."""

    id: str
    body: bytes = b""
    groups: list[RequestGroup] = field(default_factory=list)
    status: int = _HUNG_UP
    key: ApiKey | None = None
    model: str | None = None


class Gate:
    """Checks each request's key, rate, origin and size, logs it, and aborts its work if the client hangs up."""

    def __init__(self, app: ASGIApp, options: ServerSettings, keys: Sequence[ApiKey]) -> None:
        self._app, self._max_size = app, options.max_request_size
        self._keys = {key.secret.encode(): (key, owner_of(key.secret)) for key in keys}
        self._exchanges, self._uploads = set[HttpExchange](), set[asyncio.Timeout]()
        self.statuses = Counter[tuple[str, str, int]]()  # by route, method and status

    def drain(self, seconds: float) -> None:
        """Refuses the requests that have not arrived whole, and fails the others once the time is up."""
        loop = asyncio.get_running_loop()
        for upload in self._uploads:
            upload.reschedule(loop.time() + _LAST_UPLOAD_SECONDS)

        def fail_all() -> None:
            for group in (group for exchange in self._exchanges for group in exchange.groups):
                group.fail(ShuttingDown(_SHUTTING_DOWN))

        loop.call_later(seconds, fail_all)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, headers = time.monotonic(), Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        exchange = HttpExchange(
            given_id if re.fullmatch(r"[\w.:@=+/-]{1,200}", given_id, re.ASCII) else uuid.uuid4().hex
        )
        scope["exchange"] = exchange
        answered = False

        async def send_and_note(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            self._exchanges.add(exchange)
            exchange.key, owner = self._key(scope, headers)
            current_owner.set(owner)
            if exchange.key and scope["method"] == "POST":
                _count_request(exchange.key)
            if await self._upload(exchange, headers, receive):
                _assume_json(scope, headers)
                await self._run_while_connected(scope, receive, send_and_note)
        except ApiError as error:
            await error_response(error, scope)(scope, receive, send_and_note)
        except Exception:
            logger.exception("Request %s failed.", exchange.id)
        finally:
            for group in exchange.groups:
                group.abort()
            self._exchanges.discard(exchange)
            self._note(scope, exchange, exchange.status if answered else _HUNG_UP, time.monotonic() - started)

    def _note(self, scope: Scope, exchange: HttpExchange, status: int, seconds: float) -> None:
        usages = [result.usage for group in exchange.groups for result in group.results]
        if exchange.key:
            exchange.key.spend("tokens_per_minute", sum(one.prompt_tokens + one.completion_tokens for one in usages))
        if route_of(scope) not in _PROBES:
            # A label takes no text of a client's, or there would be no end to them.
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self.statuses[getattr(scope.get("route"), "path", "none"), method, status] += 1
            _log(scope, exchange, status, seconds, usages)

    def _key(self, scope: Scope, headers: Headers) -> tuple[ApiKey | None, str | None]:
        """Returns the request's key, and the owner of what it stores."""
        if not self._keys or route_of(scope) in _OPEN_PATHS:
            return None, None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))  # the second is Anthropic's
        keys = [text.strip().encode("latin-1") for text in given if text]
        matches = [pair for key in keys for known, pair in self._keys.items() if hmac.compare_digest(key, known)]
        if not matches:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, headers={"WWW-Authenticate": "Bearer"})
        return matches[0]

    async def _upload(self, exchange: HttpExchange, headers: Headers, receive: Receive) -> bool:
        try:
            async with asyncio.timeout(None) as limit:
                self._uploads.add(limit)
                return await self._read_body(exchange, headers, receive)
        except TimeoutError:
            raise ApiError(503, _SHUTTING_DOWN) from None
        finally:
            self._uploads.discard(limit)

    async def _read_body(self, exchange: HttpExchange, headers: Headers, receive: Receive) -> bool:
        """False if the client hung up."""
        chunks, size = [], 0
        while max(size, int(headers.get("content-length", 0))) <= self._max_size:
            message = await receive()
            if message["type"] == "http.disconnect":
                return False
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= self._max_size:
                exchange.body = b"".join(chunks)
                return True
        raise ApiError(413, f"The body is over the limit of {format_size(self._max_size)} (max_request_size).")

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def nothing_more() -> Message:
            return await asyncio.Future[Message]()

        # After the body, the only message that can come is the disconnect.
        working = asyncio.ensure_future(self._app(scope, nothing_more, send))
        watching = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            working.cancel()
        await asyncio.wait((working,))
        if not working.cancelled():
            working.result()


def _assume_json(scope: Scope, headers: Headers) -> None:
    """`curl -d` calls its JSON a form. A browser must say JSON, so that another site's form cannot post here."""
    if "origin" not in headers and not headers.get("content-type", "").startswith("multipart/"):
        others = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*others, (b"content-type", b"application/json")]


def _count_request(key: ApiKey) -> None:
    for name, allowance in key.limits.items():
        if seconds := allowance.seconds_to_wait():
            limit = f"{allowance.per_minute:,} {name.replace('_per_', ' a ')}"
            message = f"This key has used its {limit}. Try again in {seconds} s."
            raise ApiError(429, message, headers={"Retry-After": str(seconds)}, code="rate_limit_exceeded")
    key.spend("requests_per_minute", 1)


def _log(scope: Scope, exchange: HttpExchange, status: int, seconds: float, usages: list[Usage]) -> None:
    path, client = shorten(quote(scope["path"], errors="replace")), (scope.get("client") or ["-"])[0]
    fields = {"client": client, "method": scope["method"], "path": path, "status": status, "seconds": round(seconds, 3)}
    kinds = {"prompt": "prompt_tokens", "cached": "cached_tokens", "new": "completion_tokens"} if usages else {}
    named = {name: sum(getattr(usage, kind) for usage in usages) for name, kind in kinds.items()}
    named |= {"id": exchange.id, "model": exchange.model, "key": exchange.key and exchange.key.name}
    ending = " ".join(f"{name}={value}" for name, value in named.items() if value is not None)
    logger.info("%s %s %s %d %.3fs %s", *fields.values(), ending, extra={"fields": fields | named})
