"""The bodies that read a prompt and generate nothing: OpenAI's embeddings, and vLLM's pooling and tokenize."""

import base64
from collections.abc import Sequence
from typing import Any

from vlm.core.errors import InputError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Pooling, Prompt, Request, pooling_task
from vlm.core.sampling import SamplingParams
from vlm.runners.protocols.context import Context, usage_of
from vlm.runners.protocols.reading import chat_prompt, raw_prompts
from vlm.runners.protocols.schemas import Json, PoolingBody, PromptBody, Prompts


def encode_states(states: Any, encoding_format: str) -> Any:
    return base64.b64encode(states.astype("<f4").tobytes()).decode() if encoding_format == "base64" else states.tolist()


def prompt_requests(
    context: Context, body: PromptBody, text: Prompts | None, text_field: str, expects_answer: bool, **more: Any
) -> list[Request]:
    """Returns a request for each of the body's texts, or one for its messages."""
    prompts: Sequence[Prompt]
    if text is not None and body.messages is None:
        prompts = raw_prompts(text)
    elif text is None and body.messages is not None:
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
        prompts = [chat_prompt(context, body, body.messages, tools, expects_answer)]
    else:
        raise InputError(f"Give either {text_field} or messages.", text_field)
    params = SamplingParams(add_special_tokens=body.add_special_tokens)
    return [Request("", prompt, params, body.mm_processor_kwargs or {}, **more) for prompt in prompts]


class PooledStates:
    """Translates one body of /pooling."""

    id_prefix, kind = "pool", "list"
    _default_task, _item_kind, _item_key = "token_embed", "pooling", "data"

    def __init__(self, body: PoolingBody, context: Context) -> None:
        self._body, self._context = body, context
        self.blame: dict[str | None, str] = {None: "input" if body.messages is None else "messages"}

    def requests(self) -> list[Request]:
        body = self._body
        pooling = Pooling(pooling_task(body.task or self._default_task), body.normalize, body.dimensions)
        more = {"pooling": pooling, "truncate": body.truncate_prompt_tokens}
        return prompt_requests(self._context, body, body.input, "input", expects_answer=False, **more)

    def response(self, results: Sequence[RequestOutput]) -> Json:
        vectors = (encode_states(result.pooled, self._body.encoding_format) for result in results)
        data = [{"index": i, "object": self._item_kind, self._item_key: vector} for i, vector in enumerate(vectors)]
        return {"data": data, "usage": usage_of(results)}


class Embeddings(PooledStates):
    """Translates one body of /v1/embeddings."""

    id_prefix = "embd"
    _default_task, _item_kind, _item_key = "embed", "embedding", "embedding"

    def requests(self) -> list[Request]:
        if self._body.task not in (None, "embed"):
            raise InputError("This route's task is embed. /pooling has the others.", "task")
        return super().requests()
