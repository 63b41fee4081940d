"""Ollama's routes."""

import hashlib
import secrets
import time
from dataclasses import replace

from starlette.responses import Response

from vlm.core.errors import InputError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import RawPrompt
from vlm.models.loading.files import deciding_files, folder_on_disk
from vlm.runners.protocols.chat import Chat
from vlm.runners.protocols.conversations import Stored
from vlm.runners.protocols.ollama import (
    EmbedBody,
    GenerateBody,
    LineWriter,
    OllamaChatBody,
    OneEmbeddingBody,
    ShowBody,
    timestamp,
)
from vlm.runners.protocols.pooling import Embeddings
from vlm.runners.protocols.schemas import Body, ChatBody, Json, PoolingBody
from vlm.runners.serve.owners import current_owner, is_visible
from vlm.runners.serve.replying import reply
from vlm.runners.serve.responses import json_response, line_stream
from vlm.runners.serve.service import Call, CallDependency, Service, new_router

router = new_router()

_OLLAMA_VERSION = "0.12.0"  # whose API this is. Clients refuse an old one
_FOR_EVER_SECONDS = 100 * 365 * 86400


def _model_name(body: Body, call: Call) -> str:
    """Ollama's clients add a tag to a name that has none."""
    if body.model and body.model not in call.hub.names:
        body.model = body.model.removesuffix(":latest")
    return call.model_name(body)


@router.post("/api/chat")
async def chat(body: OllamaChatBody, call: CallDependency) -> Response:
    return await _answer(body.as_chat(), call, LineWriter(_model_name(body, call), is_chat=True), body.stream)


@router.post("/api/generate")
async def generate(body: GenerateBody, call: CallDependency) -> Response:
    """Ollama's `context` is the conversation's tokens. Ours is a key to the conversation, which keeps its images."""
    if body.raw and (body.images or body.system or body.context):
        raise InputError("raw cannot be used with images, system or context.", "raw")
    store = call.hub.contexts
    earlier = store.get(str(body.context)) if body.context else Stored()
    if earlier is None or not is_visible(earlier.owner, call.hub.options):
        raise InputError("This context is not one of the latest from this server (response_store_size).", "context")

    def keep(answer: str) -> list[int]:
        context = [secrets.randbits(31) for _ in range(4)]
        turn = [body.question().model_dump(), {"role": "assistant", "content": answer}]
        store.add(
            earlier.followed_by(
                {"id": str(context)}, turn, call.body_size + 4 * len(answer) + 1000, current_owner.get()
            )
        )
        return context

    writer = LineWriter(_model_name(body, call), False, None if body.raw else keep)
    raw = RawPrompt(body.prompt) if body.raw else None
    return await _answer(body.as_chat(earlier.messages), call, writer, body.stream, raw)


async def _answer(
    as_chat: ChatBody | None, call: Call, writer: LineWriter, streams: bool, raw: RawPrompt | None = None
) -> Response:
    if not as_chat:
        return json_response(writer.whole)
    translation = Chat(as_chat, call.service.context)
    (request,) = await call.service.read(as_chat, translation.requests)
    # Always as a stream, for the time of the first token.
    group = await call.submit([replace(request, prompt=raw) if raw else request], streaming=True)
    return await reply(translation, group, writer, line_stream if streams else None)


async def _embedded(body: EmbedBody, call: Call) -> list[RequestOutput]:
    most = call.service.client.facts().context if body.truncate else None
    pooling = PoolingBody(input=body.input, dimensions=body.dimensions, truncate_prompt_tokens=most)
    return await call.run(Embeddings(pooling, call.service.context).requests()) if body.input else []


@router.post("/api/embed")
async def embed(body: EmbedBody, call: CallDependency) -> Response:
    started, model = time.monotonic_ns(), _model_name(body, call)
    await call.service.host.load()
    loaded, results = time.monotonic_ns(), await _embedded(body, call)
    fields = {"model": model, "prompt_eval_count": sum(result.usage.prompt_tokens for result in results)}
    fields |= {"total_duration": time.monotonic_ns() - started, "load_duration": loaded - started}
    return await call.service.off_loop(
        lambda: json_response(fields | {"embeddings": [result.pooled.tolist() for result in results]})
    )


@router.post("/api/embeddings")
async def one_embedding(body: OneEmbeddingBody, call: CallDependency) -> Response:
    _model_name(body, call)
    results = await _embedded(EmbedBody(input=body.prompt, truncate=False), call)
    return json_response({"embedding": results[0].pooled.tolist() if results else []})


def _card(service: Service) -> Json:
    precision = next((engine.precision for engine in service.host.engines), "")  # it is known once it has loaded
    family = service.client.facts().model_type
    details = {"parent_model": "", "format": "safetensors", "family": family, "families": [family]}
    details |= {"parameter_size": "", "quantization_level": precision}
    return {"modified_at": timestamp(service.started), "details": details}


def _entry(name: str, service: Service) -> Json:
    digest = hashlib.sha256(name.encode()).hexdigest()  # clients use it as a key
    folder = folder_on_disk(service.settings.model, service.settings.revision)
    size = sum(path.stat().st_size for path in deciding_files(folder, True, True)) if folder else 0
    return {"name": name, "model": name, "digest": digest, "size": size} | _card(service)


@router.get("/api/tags")
async def tags(call: CallDependency) -> Response:
    return json_response({"models": [_entry(*pair) for pair in call.hub.listed()]})


@router.get("/api/ps")
async def loaded_models(call: CallDependency) -> Response:
    def running(name: str, service: Service) -> Json:
        entry, host, timer = _entry(name, service), service.host, call.hub.options.unload_timer
        left = timer - (time.monotonic() - host.last_active) if timer else _FOR_EVER_SECONDS
        on_card = any(not engine.device.startswith("cpu") for engine in host.engines)
        context = service.client.facts().context
        return entry | {
            "size_vram": entry["size"] * on_card,
            "expires_at": timestamp(time.time() + left),
            "context_length": context,
        }

    return json_response({"models": [running(name, one) for name, one in call.hub.listed() if one.host.is_loaded]})


@router.post("/api/show")
async def show(body: ShowBody, call: CallDependency) -> Response:
    name, facts = _model_name(body, call), call.service.client.facts()
    able = {"completion": facts.generates, "tools": facts.generates, "embedding": not facts.generates}
    able |= {"vision": facts.image_marker is not None, "thinking": facts.thinks}
    info = {"general.architecture": "vlm", "general.basename": name, "vlm.context_length": facts.context}
    fields = dict.fromkeys(("modelfile", "parameters", "template", "license"), "")
    capabilities = [name for name, is_able in able.items() if is_able]
    return json_response(_card(call.service) | fields | {"model_info": info, "capabilities": capabilities})


@router.get("/api/version")
async def ollama_version() -> Response:
    return json_response({"version": _OLLAMA_VERSION})
