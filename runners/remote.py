"""An engine behind `vlm serve`, on any machine. It imports no torch."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from vlm.configs.settings import Settings
from vlm.core import wire
from vlm.core.errors import InputError, SettingsError, VlmError, shorten, summary
from vlm.core.events import EngineFacts, Finished, Listener, ModelFacts
from vlm.core.requests import RawPrompt, Request
from vlm.inputs.messages import write_image, write_messages

_RETRY_WAITS = (0.5, 2, 5)  # seconds, for a connection that fails or a proxy whose server is away
_BUSY_WAIT = 1.0
_MOST_AT_ONCE = 256
_REQUESTS = "/vlm/requests"


class _Unreachable(VlmError):
    """No other request would fare better."""


class RemoteClient:
    def __init__(self, url: str, api_key: str | None, settings: Settings) -> None:
        base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not base.startswith(("http://", "https://")):
            raise SettingsError(f"--server must be a URL, such as http://localhost:8000, not '{shorten(url)}'.")
        try:
            self._http = httpx.Client(
                base_url=base,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=None),
                verify=base.startswith("https"),  # loading the certificates takes longer than a short answer
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise SettingsError(f"--server or its key cannot be used: {summary(error)}.") from None
        self._name, self._settings = str(self._http.base_url.copy_with(userinfo=b"")), settings
        self._slots, self._running = threading.Semaphore(_MOST_AT_ONCE), set[str]()
        self._failure: VlmError | None = None
        with self._exchange("GET", "/vlm/engine", None, waits=()) as response:
            self.about: dict[str, Any] = _document(response)
        if self.about.get("version") != wire.VERSION:
            raise VlmError(f"{self._name} is not a server of this version of vlm.")

    def facts(self) -> ModelFacts:
        return ModelFacts(**self.about["facts"])

    def engines(self) -> list[EngineFacts]:
        return [EngineFacts(**engine) for engine in self.about["engines"]]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        with self._exchange("POST", "/detokenize", {"tokens": list(token_ids)}) as response:
            return str(_document(response)["prompt"])

    def check(self, request: Request) -> None:
        with self._exchange("POST", _REQUESTS, self._body(request) | {"check_only": True}) as response:
            response.read()

    def start(self) -> None:
        """It runs already."""

    def failure(self) -> VlmError | None:
        return self._failure

    def submit(self, request: Request, listener: Listener) -> None:
        self._running.add(request.id)
        threading.Thread(target=self._run, args=(request, listener), name="vlm-remote", daemon=True).start()

    def abort(self, request_id: str) -> None:
        """The server ends a request whose client hangs up."""
        self._running.discard(request_id)

    def close(self) -> None:
        self._running.clear()

    def _run(self, request: Request, listener: Listener) -> None:
        try:
            with self._slots:
                ending = self._relay(request, listener) if request.id in self._running else Finished(aborted=True)
        except VlmError as error:
            self._failure = error if isinstance(error, _Unreachable) else self._failure
            ending = Finished(error)
        self._running.discard(request.id)
        listener(ending)

    def _relay(self, request: Request, listener: Listener) -> Finished:
        with self._exchange("POST", _REQUESTS, self._body(request)) as response:
            rest = b""
            for chunk in response.iter_bytes():  # iter_lines would also split at a line separator within a token
                *messages, rest = (rest + chunk).split(b"\n\n")
                for message in messages:
                    if message == b"data: [DONE]" or request.id not in self._running:
                        return Finished(aborted=request.id not in self._running)
                    if "error" in (document := json.loads(message.removeprefix(b"data: "))):
                        is_ours = document["error"]["type"] == "invalid_request_error"
                        raise (InputError if is_ours else VlmError)(document["error"]["message"])
                    listener(wire.read_event(document["event"]))
        raise _Unreachable(f"{self._name} hung up before the answer was complete.")

    def _body(self, request: Request) -> dict[str, Any]:
        prompt, pooling = request.prompt, request.pooling
        body: dict[str, Any] = {
            "sampling": request.params.given(),
            "mm_processor_kwargs": request.processor_kwargs,
            "truncate_prompt_tokens": request.truncate,
        }
        body |= (
            {"task": pooling.task, "normalize": pooling.normalize, "dimensions": pooling.dimensions} if pooling else {}
        )
        if isinstance(prompt, RawPrompt):
            return body | {"prompt": prompt.content, "images": [write_image(i, self._settings) for i in prompt.images]}
        return body | {
            "messages": write_messages(prompt.messages, self._settings),
            "add_generation_prompt": prompt.add_generation_prompt,
            "continue_final_message": prompt.continue_final_message,
            "chat_template": prompt.template,
            "chat_template_kwargs": prompt.template_variables,
        }

    @contextmanager
    def _exchange(
        self, method: str, path: str, body: object, waits: Sequence[float] = _RETRY_WAITS
    ) -> Iterator[httpx.Response]:
        content = None if body is None else json.dumps(body).encode()
        request = self._http.build_request(method, path, content=content, headers={"Content-Type": "application/json"})
        left = list(waits)
        while True:
            try:
                response = self._send(request)
                break
            except (httpx.HTTPError, ConnectionError) as error:
                if not left:
                    raise _Unreachable(f"Cannot reach {self._name}: {summary(error)}.") from None
                time.sleep(left.pop(0))
        try:
            yield response
        except (httpx.HTTPError, json.JSONDecodeError) as error:
            raise _Unreachable(f"The connection to {self._name} broke: {summary(error)}.") from None
        finally:
            response.close()

    def _send(self, request: httpx.Request) -> httpx.Response:
        while not (response := self._http.send(request, stream=True)).is_success:
            status, error = response.status_code, _document(response).get("error")
            message = error.get("message") if isinstance(error, dict) else None
            if status == 429:
                time.sleep(_BUSY_WAIT)
            elif status in (400, 413):
                raise InputError(message or f"The server refused it with {status}.")
            elif status in (401, 403):
                raise _Unreachable(f"{self._name} wants another key. Give it as --api-key or VLM_API_KEY.")
            elif status == 500:
                raise VlmError(message or "The server failed on this request.")
            elif status > 500:
                raise ConnectionError(message or f"it answered {status}")
            else:
                raise _Unreachable(f"{self._name} answered {status}. --server needs the address of `vlm serve`.")
        return response


def _document(response: httpx.Response) -> dict[str, Any]:
    try:
        document = json.loads(response.read())
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
