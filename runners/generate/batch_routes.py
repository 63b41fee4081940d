"""Answers batch lines with the server's own routes, called in this process, so the two cannot differ."""

import asyncio
import json
import logging
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

import httpx

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError, shorten
from vlm.core.events import EngineStats, Finished, Listener
from vlm.core.requests import CALLER_SEPARATOR, Request
from vlm.runners.client import EngineClient, JobClient
from vlm.runners.generate.batch_lines import BatchCall
from vlm.runners.serve import gate
from vlm.runners.serve.app import create_app
from vlm.runners.serve.service import Service

logger = logging.getLogger(__name__)

_PREFIX = f"batch{CALLER_SEPARATOR}"  # ordinary rows of the same job have numbers for ids too
_CAN_RUN = "It can run."
# The file is the user's own, so the limits that guard a server against its clients are lifted.
_OPTIONS = ServerSettings(
    trust_request_chat_template=True, max_request_size=sys.maxsize, max_waiting_requests=2**30, max_logprobs=-1
)


class _Borrowed:
    """As much of an engine as the three routes use."""

    def __init__(self, client: JobClient, checks_only: bool) -> None:
        self.facts, self.detokenize, self._client = client.facts, client.detokenize, client
        self.stats, self.engines = EngineStats, list
        self._checks_only = checks_only

    def submit(self, request: Request, listener: Listener) -> None:
        if not self._checks_only:
            self._client.submit(replace(request, id=_PREFIX + request.id), listener)
            return
        try:
            self._client.check(request)
        except InputError as error:
            listener(Finished(error))
        else:  # later, so that a refusal of the line's next prompt comes first
            asyncio.get_running_loop().call_soon(listener, Finished(VlmError(_CAN_RUN)))

    def abort(self, request_id: str) -> None:
        if not self._checks_only:
            self._client.abort(_PREFIX + request_id)


class BatchRoutes:
    def __init__(self, client: JobClient, settings: Settings, checks_only: bool) -> None:
        gate.logger.setLevel(logging.WARNING)  # its line for each request
        self._model, self._has_warned = settings.model, False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vlm-batch", daemon=True).start()
        service = Service(cast(EngineClient, _Borrowed(client, checks_only)), settings, _OPTIONS)
        app = asyncio.run_coroutine_threadsafe(create_app(service), self._loop).result()
        self._http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vlm")

    def call(self, call: BatchCall) -> Future[dict[str, Any] | VlmError]:
        if (asked := shorten(call.body.get("model") or self._model)) != shorten(self._model) and not self._has_warned:
            self._has_warned = True
            logger.warning("A line names the model '%s'. Every line is answered by %s.", asked, self._model)
        return asyncio.run_coroutine_threadsafe(self._post(call), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _post(self, call: BatchCall) -> dict[str, Any] | VlmError:
        response = await self._http.post(call.url, content=json.dumps(call.body).encode())
        if response.is_success:
            return dict(response.json())
        if (message := response.json()["error"]["message"]) == _CAN_RUN:
            return {}
        return (InputError if response.is_client_error else VlmError)(message)
