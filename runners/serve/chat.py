"""/v1/chat/completions"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from vlm.core.errors import InputError, shorten
from vlm.core.events import Accepted, Prefilled, Token
from vlm.core.outputs import CompletionOutput
from vlm.core.requests import Request
from vlm.core.sampling import CONSTRAINTS, SamplingParams
from vlm.runners.serve import logprobs
from vlm.runners.serve.host import Job
from vlm.runners.serve.reading import chat_prompt, checked_params, constraint_names, sampling_fields
from vlm.runners.serve.responses import Json, event_stream, json_response
from vlm.runners.serve.schemas import ChatBody, Function, Tool
from vlm.runners.serve.service import CallDependency, Service, blaming, new_router, usage_of
from vlm.runners.serve.tool_calls import ToolCall, ToolCallParser, call_grammar

router = new_router()


@dataclass(frozen=True)
class _Tools:
    functions: list[Json]  # those that the answer may call
    must_call: bool
    several: bool
    is_legacy: bool  # asked for as `functions`, and answered as `function_call`

    def parser(self) -> ToolCallParser:
        return ToolCallParser({function["name"] for function in self.functions}, self.several)

    def finish_reason(self, engines: str | None, parser: ToolCallParser) -> str | None:
        return engines if engines != "stop" or not parser.calls else "function_call" if self.is_legacy else "tool_calls"

    def fields(self, calls: list[ToolCall], streaming: bool) -> Json:
        entries: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": call.index} if streaming else {})
            for call in calls
        ]
        if not calls:
            return {}
        return {"function_call": entries[0]["function"]} if self.is_legacy else {"tool_calls": entries}


def _read_tools(body: ChatBody, service: Service) -> _Tools:
    if body.tools and body.functions:
        raise InputError("tools and functions cannot be used together.", "functions")
    is_legacy = bool(body.functions or body.function_call)
    field, choice = ("function_call", body.function_call) if is_legacy else ("tool_choice", body.tool_choice)
    offered = body.functions or [tool.function for tool in body.tools or ()]
    named = choice.function if isinstance(choice, Tool) else choice if isinstance(choice, Function) else None
    callable_ones = [f for f in offered if choice != "none" and (named is None or f.name == named.name)]
    must_call = named is not None or choice == "required"
    if must_call and not callable_ones:
        wanted = f"the tool '{shorten(named.name)}'" if named else "a tool"
        raise InputError(f"{field} asks for {wanted}, and the request offers no such tool.", field)
    if callable_ones and not must_call and not (service.client.facts().carries_tools or body.chat_template):
        remedy = 'Set tool_choice to "required" or to a named tool, which work on any model.'
        raise InputError(f"This model's chat template has no place for tools, so it cannot choose one. {remedy}", field)
    several = body.parallel_tool_calls and not is_legacy and named is None
    return _Tools([function.model_dump(exclude_none=True) for function in callable_ones], must_call, several, is_legacy)


def _read_params(body: ChatBody, tools: _Tools, service: Service) -> SamplingParams:
    fields: dict[str, Any] = sampling_fields(body)
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.logprobs:
        fields["logprobs"] = body.top_logprobs or 0
    params = checked_params(service, fields)
    schema = {"type": "object"} if params.json_object else params.schema
    if tools.functions and (params.regex or params.choice or params.grammar):
        raise InputError("tools cannot be used with a regex, choice or grammar.", "tools")
    if tools.must_call or (tools.functions and schema is not None):
        grammar = call_grammar(tools.functions, tools.several, None if tools.must_call else schema)
        return SamplingParams(**params.given() | dict.fromkeys(CONSTRAINTS) | {"grammar": grammar})
    return params


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, call: CallDependency) -> Response:
    envelope, service = call.envelope(body, "chatcmpl", "chat.completion"), call.service
    tools = _read_tools(body, service)
    renamed = constraint_names(body) | ({"grammar": "tools"} if tools.functions else {})
    with blaming("messages", logprobs="top_logprobs", **renamed):
        params = _read_params(body, tools, service)
        shown = [{"type": "function", "function": function} for function in tools.functions]
        prompt = await chat_prompt(service, body, body.messages, shown, expects_answer=True)
        request = Request("", prompt, params, body.mm_processor_kwargs or {}, truncate=body.truncate_prompt_tokens)
        job = await call.submit([request], body.stream)
        if body.stream:
            return event_stream(_chunks(job, envelope | {"object": "chat.completion.chunk"}, body, tools))
        (result,) = await job.finished()
    answer: Json = {"choices": [_choice(output, body, tools) for output in result.outputs], "usage": usage_of([result])}
    if result.prompt_logprobs is not None:
        answer["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
    return json_response(envelope | answer)


def _split(parser: ToolCallParser, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
    pieces = list(parser.feed(text, is_last))
    return "".join(p for p in pieces if isinstance(p, str)), [p for p in pieces if isinstance(p, ToolCall)]


def _choice(output: CompletionOutput, body: ChatBody, tools: _Tools) -> Json:
    parser = tools.parser()
    text, calls = _split(parser, output.text, is_last=True)
    scores = output.logprobs if body.logprobs else None
    return {
        "index": output.index,
        "message": {"role": "assistant", "content": text if text or not calls else None, "refusal": None}
        | tools.fields(calls, streaming=False),
        "logprobs": scores and logprobs.for_chat(output.token_ids, scores, body.top_logprobs or 0),
        "finish_reason": tools.finish_reason(output.finish_reason, parser),
        "stop_reason": output.stop_reason,
    }


async def _chunks(job: Job, envelope: Json, body: ChatBody, tools: _Tools) -> AsyncIterator[list[Json]]:
    with_usage = body.stream_options.include_usage
    envelope |= {"usage": None} if with_usage else {}

    def chunk(index: int, delta: Json, **more: Any) -> Json:
        return envelope | {
            "choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | more]
        }

    parsers: list[ToolCallParser] = []
    async for batch in job.batches():
        chunks = []
        for _, event in batch:
            if isinstance(event, Accepted):
                parsers = [tools.parser() for _ in range(event.n)]
                chunks += [chunk(index, {"role": "assistant", "content": ""}) for index in range(event.n)]
            elif isinstance(event, Prefilled) and event.prompt_logprobs is not None:
                chunks.append(chunk(0, {}) | {"prompt_logprobs": logprobs.for_prompt(event.prompt_logprobs)})
            elif isinstance(event, Token):
                text, calls = _split(parsers[event.index], event.text, is_last=event.finish_reason is not None)
                delta = ({"content": text} if text else {}) | tools.fields(calls, streaming=True)
                top = body.top_logprobs or 0
                scores = (
                    logprobs.for_chat([event.token_id], [event.logprobs], top)
                    if body.logprobs and event.logprobs
                    else None
                )
                if delta or scores:
                    chunks.append(chunk(event.index, delta, logprobs=scores))
                if reason := tools.finish_reason(event.finish_reason, parsers[event.index]):
                    chunks.append(chunk(event.index, {}, finish_reason=reason, stop_reason=event.stop_reason))
        yield chunks
    if with_usage:
        yield [envelope | {"choices": [], "usage": usage_of(job.results)}]
