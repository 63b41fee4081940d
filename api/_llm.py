"""The offline API, shaped like vLLM's and xLLM's."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from vlm._lora import LoRARequest
from vlm._pooling import PoolingParams, PoolingRequestOutput, pooling_output
from vlm._prompts import is_conversation, one_or_many, read_prompt
from vlm.configs.loader import load_settings
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import EngineStats, Finished, Token
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Prompt, Request
from vlm.core.sampling import SamplingParams
from vlm.frontend.client import EngineClient, open_client
from vlm.inputs.messages import read_detail, read_messages
from vlm.runners.generate import drive
from vlm.runners.generate.progress import BatchProgress

if TYPE_CHECKING:
    from vlm.runners.ocr.writing import OcrResult

logger = logging.getLogger(__name__)

Adapter = LoRARequest | str | None
Adapters = Adapter | Sequence[Adapter]
Params = SamplingParams | Sequence[SamplingParams] | None
Reader = Callable[[Any], tuple[Prompt, dict[str, Any]]]


class LLM:
    """A loaded model. The keywords are the engine settings of `vlm generate --help`, and None means unset."""

    def __init__(self, model: Any = None, tokenizer: Any = None, **settings: Any) -> None:
        self._settings = load_settings({"model": model, "tokenizer": tokenizer, **settings})
        client = open_client(self._settings, will_start=True)
        self._client: EngineClient | None = client
        self._close = weakref.finalize(self, client.close)  # runs at exit, too
        self._ids, self._ids_lock = itertools.count(), threading.Lock()
        self._tokenizer: Any = None
        self._reloading = threading.Lock()
        client.start()

    def generate(
        self,
        prompts: Any = None,
        sampling_params: Params = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        use_tqdm: bool = True,
        detail: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        request_params: Params = None,
        wait_for_schedule: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Continues prompts that are already formatted. All are checked before any runs."""
        # xLLM's third positional argument is wait_for_schedule.
        if not wait_for_schedule or prompt_token_ids is False:  # type: ignore[comparison-overlap]
            raise InputError("wait_for_schedule=False is not supported: generate() returns the results.")
        if prompt_token_ids is not None and prompt_token_ids is not True:  # type: ignore[comparison-overlap]
            if prompts is not None:
                raise InputError("Give prompts or prompt_token_ids, not both.")
            prompts = prompt_token_ids
        if sampling_params is not None and request_params is not None:
            raise InputError("request_params is another name for sampling_params. Give one of them.")
        params = request_params if sampling_params is None else sampling_params
        requests = self._requests(one_or_many(prompts), self._raw(detail), params, mm_processor_kwargs, lora_request)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        detail: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them, in OpenAI's message format."""
        if add_generation_prompt and continue_final_message:
            raise InputError("add_generation_prompt and continue_final_message cannot both be true.")
        shape = ChatPrompt(
            messages=(),
            add_generation_prompt=not continue_final_message and add_generation_prompt is not False,
            continue_final_message=continue_final_message,
            template=chat_template,
            template_variables={**(chat_template_kwargs or {}), **({"tools": list(tools)} if tools else {})},
        )
        is_several = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages)
        conversations = messages if is_several else [messages]
        requests = self._requests(
            conversations, self._chat(shape, detail), sampling_params, mm_processor_kwargs, lora_request
        )
        return self._run(requests, use_tqdm)

    def stream(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        *,
        detail: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapter = None,
    ) -> Iterator[str]:
        """Yields the answer to one prompt or conversation in pieces. Closing the iterator cancels the request."""
        read = self._chat(ChatPrompt(()), detail) if is_conversation(prompt) else self._raw(detail)
        (request,) = self._requests([prompt], read, sampling_params, mm_processor_kwargs, lora_request)
        if (request.params.n or self._settings.sampling.get("n", 1)) > 1:
            raise InputError("stream() gives one answer. For n above 1, use generate() or chat().")
        return self._pieces(request)

    def embed(
        self, prompts: Any, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        """Returns one vector for each prompt or conversation, in `.outputs.embedding`. It takes `encode`'s options."""
        return self.encode(prompts, pooling_params, pooling_task="embed", **options)

    def encode(
        self,
        prompts: Any,
        pooling_params: PoolingParams | None = None,
        *,
        pooling_task: str = "token_embed",
        use_tqdm: bool = True,
        detail: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: Adapters = None,
    ) -> list[PoolingRequestOutput]:
        """Returns each token's final hidden state, as a tensor in `.outputs.data`."""
        params = pooling_params or PoolingParams()
        raw, chat = self._raw(detail), self._chat(ChatPrompt((), add_generation_prompt=False), detail)
        inputs = [prompts] if is_conversation(prompts) else one_or_many(prompts)
        requests = self._requests(
            inputs,
            lambda item: chat(item) if is_conversation(item) else raw(item),
            None,
            mm_processor_kwargs,
            lora_request,
            pooling=params.for_task(pooling_task),
            truncate=params.truncate_prompt_tokens if truncate_prompt_tokens is None else truncate_prompt_tokens,
        )
        return list(map(pooling_output, self._run(requests, use_tqdm)))

    def ocr(self, documents: Any, sampling_params: SamplingParams | None = None, **options: Any) -> "list[OcrResult]":
        """Reads a PDF, a scan or a photo, or a list of them. The options: pages, dpi, detail, prompt and figures."""
        from vlm._ocr import read_documents

        return read_documents(self._engine(), self._settings, documents, sampling_params, **options)

    def get_tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = self._engine().load_tokenizer()
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the YAML config's values. Whatever is unset in them is filled when a request runs."""
        return SamplingParams(**self._settings.sampling)

    def reset_prefix_cache(self) -> None:
        self._engine().reset_prefix_cache()

    def stats(self) -> EngineStats:
        """Returns the engine's counters since it started."""
        return self._engine().stats()

    def finish(self) -> None:
        """Frees the model. It is safe to call twice, or never."""
        self._close()
        self._client = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def _engine(self) -> EngineClient:
        if self._client is None:
            raise VlmError("This LLM is finished. Make a new one.")
        return self._client

    def _adapter_names(self, adapters: Sequence[Any]) -> list[str | None]:
        """Returns each adapter's name in the engine, after loading any that is new."""
        with self._reloading:
            modules, names = self._settings.named_adapters, []
            for adapter in adapters:
                name = getattr(adapter, "lora_name", adapter)  # vLLM's own class will do
                if not isinstance(name, str | None):
                    raise InputError(f"lora_request must be a LoRARequest or a name, not {type(adapter).__name__}.")
                if path := os.fspath(getattr(adapter, "lora_path", None) or ""):
                    name = next((known for known in modules if modules[known] == path), f"adapter {len(modules)}")
                    modules[name] = path
                names.append(name)
            if modules != self._settings.named_adapters:
                self._reload(replace(self._settings, lora_modules=tuple(map("=".join, modules.items()))))
        return names

    def _reload(self, settings: Settings) -> None:
        if (stats := self.stats()).running or stats.waiting:
            raise InputError("A new adapter cannot be loaded while requests run. Name it in LLM(lora_modules=...).")
        client = open_client(settings)  # it refuses a bad adapter while the model is still there
        logger.info("Loading the model again, with a new adapter. LLM(lora_modules=...) avoids this.")
        self.finish()
        self._close = weakref.finalize(self, client.close)
        client.start()
        self._client, self._settings = client, settings

    def _raw(self, detail: str | None) -> Reader:
        level = read_detail(detail)
        return lambda prompt: read_prompt(prompt, self._settings, level)

    def _chat(self, shape: ChatPrompt, detail: str | None) -> Reader:
        level = read_detail(detail)
        return lambda messages: (replace(shape, messages=read_messages(messages, self._settings, level)), {})

    def _requests(
        self,
        inputs: Sequence[Any],
        read: Reader,
        params: Params,
        processor_kwargs: Mapping[str, Any] | None,
        adapters: Adapters,
        **more: Any,
    ) -> list[Request]:
        each = params if isinstance(params, list | tuple) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise InputError(f"There are {len(inputs)} prompts and {len(each)} sampling params. Give one, or one each.")
        names = self._adapter_names(adapters if isinstance(adapters, list | tuple) else [adapters] * len(inputs))
        if len(names) != len(inputs):
            raise InputError(f"There are {len(inputs)} prompts and {len(names)} LoRA requests. Give one, or one each.")
        requests = []
        for index, (item, own_params, adapter) in enumerate(zip(inputs, each, names, strict=True)):
            try:
                if not isinstance(own_params, SamplingParams | None):
                    raise InputError(f"sampling_params must be a SamplingParams, not {type(own_params).__name__}.")
                prompt, own_kwargs = read(item)
                copied = SamplingParams(**own_params.given() if own_params else {})
            except InputError as error:
                raise InputError(f"Prompt {index}: {error}") from None
            requests.append(
                Request("", prompt, copied, {**(processor_kwargs or {}), **own_kwargs}, adapter=adapter, **more)
            )
        drive.check_all(self._engine(), requests)
        # Scripts index their lists by these, so a refused call takes none.
        with self._ids_lock:
            return [replace(request, id=str(next(self._ids))) for request in requests]

    def _run(self, requests: Sequence[Request], show_progress: bool) -> list[RequestOutput]:
        if not show_progress:
            return drive.run_all(self._engine(), requests)
        with BatchProgress(self._engine(), len(requests)) as progress:
            return drive.run_all(self._engine(), requests, progress)

    def _pieces(self, request: Request) -> Iterator[str]:
        with closing(drive.stream(self._engine(), request)) as events:
            for event in events:
                if isinstance(event, Token) and event.text:
                    yield event.text
                elif isinstance(event, Finished) and (event.error or event.aborted):
                    raise event.error or VlmError("The LLM was finished before the answer was.")


VLM = LLM
RequestParams = SamplingParams
