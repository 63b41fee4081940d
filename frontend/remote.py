"""The client of an engine that a server or the keep-alive daemon owns. It imports no torch."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

import msgspec

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError, summary
from vlm.core.events import EngineFacts, Finished, Listener, ModelFacts, Pooled, Progress
from vlm.core.notices import Notices
from vlm.core.requests import RawPrompt, Request
from vlm.frontend.connection import Connection, Unreachable
from vlm.inputs.messages import write_image, write_messages

VERSION = 6  # of the /vlm/ routes
_MOST_AT_ONCE = 256


class Description(msgspec.Struct, frozen=True):
    """The served model, with all that a job needs in order to give the rows of a local run."""

    facts: ModelFacts
    engines: list[EngineFacts]
    names: list[str]
    prompt: str
    sampling: dict[str, Any]
    recipe: dict[str, Any]
    ocr: dict[str, Any]
    digest: str  # of the recipe. A request carries it, and is refused once the server has another model
    version: int = VERSION


class RemoteClient:
    """A JobClient that makes an HTTP request, on a thread of its own, for each of its requests."""

    def __init__(self, connection: Connection, settings: Settings, model: str | None = None) -> None:
        self._connection, self._settings, self._model = connection, settings, model or ""
        self.adapter: str | None = None  # for requests that name none
        self._lock, self._slots = threading.RLock(), threading.Semaphore(_MOST_AT_ONCE)
        self._listeners: dict[str, Listener] = {}
        self._failure: VlmError | None = None
        self._warn_once = Notices().warn_once
        # The daemon loads the weights only once a request has passed its check.
        self.description = self._describe(load=not connection.is_local)

    def facts(self) -> ModelFacts:
        return self.description.facts

    def engines(self) -> list[EngineFacts]:
        return self.description.engines

    def detokenize(self, token_ids: Sequence[int]) -> str:
        body = {"tokens": list(token_ids), "model": self.description.names[0]}
        return str(self._connection.ask("/detokenize", body)["prompt"])

    def check(self, request: Request) -> None:
        self._warn(self._connection.ask("/vlm/requests", self._body(request) | {"check_only": True}))

    def start(self) -> None:
        if not self.description.engines:
            self.description = self._describe(load=True)

    def failure(self) -> VlmError | None:
        return self._failure

    def submit(self, request: Request, listener: Listener) -> None:
        with self._lock:
            if self._failure:
                raise self._failure
            self._listeners[request.id] = listener
        threading.Thread(target=self._run, args=(request,), name="vlm-remote", daemon=True).start()

    def abort(self, request_id: str) -> None:
        self._finish([request_id], Finished(aborted=True))

    def close(self) -> None:
        self._finish(list(self._listeners), Finished(aborted=True))
        self._connection.close()

    def _describe(self, load: bool) -> Description:
        about = self._connection.ask(f"/vlm/engine?{urlencode({'model': self._model, 'load': load})}", retries=False)
        if about.get("version") != VERSION:
            raise VlmError(f"{self._connection.name} is not a server of this version of vlm.")
        return msgspec.convert(about, Description)

    def _run(self, request: Request) -> None:
        try:
            with self._slots:
                self._relay(request)
            self._finish([request.id], Finished())
        except Unreachable as error:
            with self._lock:
                self._failure = self._failure or error
                self._finish(list(self._listeners), Finished(self._failure))
        except VlmError as error:
            self._finish([request.id], Finished(error))
        except Exception as error:
            failure = VlmError(f"The exchange with {self._connection.name} failed: {summary(error)}.")
            self._finish([request.id], Finished(failure))

    def _relay(self, request: Request) -> None:
        """Passes on a request's events as the server streams them, until it ends or is aborted."""
        for document in (
            self._connection.stream("/vlm/requests", self._body(request)) if request.id in self._listeners else ()
        ):
            if self._warn(document):
                continue
            event = _read_event(document)
            with self._lock:
                if not (listener := self._listeners.get(request.id)):
                    return
                listener(event)

    def _warn(self, document: dict[str, Any]) -> bool:
        for warning in document.get("warnings", ()):
            self._warn_once(warning)
        return "warnings" in document

    def _finish(self, request_ids: list[str], ending: Finished) -> None:
        with self._lock:
            for request_id in request_ids:
                if listener := self._listeners.pop(request_id, None):
                    listener(ending)

    def _body(self, request: Request) -> dict[str, Any]:
        prompt, writing = request.prompt, (self._settings, self._connection.is_local)
        body: dict[str, Any] = {
            "id": request.id,
            "model": request.adapter or self.adapter or self.description.names[0],
            "sampling": request.params.given(),
            "mm_processor_kwargs": request.processor_kwargs,
            "pooling": request.pooling and asdict(request.pooling),
            "truncate_prompt_tokens": request.truncate,
            "may_think": request.may_think,
            "grammar_after": request.grammar_after,
            "digest": self.description.digest,
        }
        if isinstance(prompt, RawPrompt):
            return body | {"prompt": prompt.content, "images": [write_image(image, *writing) for image in prompt.media]}
        return body | {
            "messages": write_messages(prompt.messages, *writing),
            "add_generation_prompt": prompt.add_generation_prompt,
            "continue_final_message": prompt.continue_final_message,
            "chat_template": prompt.template,
            "chat_template_kwargs": prompt.template_variables,
        }


def _read_event(document: dict[str, Any]) -> Progress:
    if error := document.get("error"):
        raise (InputError if error["type"] == "invalid_request_error" else VlmError)(error["message"])
    event: Progress = msgspec.convert(document, Progress, str_keys=True)
    if isinstance(event, Pooled):
        import numpy as np  # only embeddings need it

        return Pooled(np.array(event.states, np.float32))
    return event
