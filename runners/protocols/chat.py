"""OpenAI's chat completions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from vlm.core.errors import InputError, shorten
from vlm.core.events import Accepted, Event, Prefilled, Token
from vlm.core.outputs import CompletionOutput, RequestOutput
from vlm.core.requests import Request
from vlm.core.sampling import CONSTRAINTS, SamplingParams
from vlm.runners.protocols import logprobs
from vlm.runners.protocols.call_formats import HERMES
from vlm.runners.protocols.context import Context, api_finish_reason, probabilities_of, usage_of
from vlm.runners.protocols.reading import chat_prompt, checked_params, constraint_names, sampling_fields
from vlm.runners.protocols.replies import Piece, ReplyParser, Thought
from vlm.runners.protocols.schemas import AllowedTools, ChatBody, Function, Json, Tool
from vlm.runners.protocols.tool_calls import ToolCall, ToolCallParser, call_grammar, has_grammar

_JSON_FIELDS = {"schema", "json_object", "guided_json", "structured_outputs"}


class _TextChoice(Struct, gc=False):
    """A chunk's choice that only adds text. It is quicker to make and to encode than a dict."""

    index: int
    delta: Json
    logprobs: None = None
    finish_reason: None = None


@dataclass(frozen=True)
class _Tools:
    functions: list[Json]  # those that the answer may call
    must_call: bool
    several: bool
    is_legacy: bool  # asked for as `functions`, and answered as `function_call`
    grammar_after: str | None  # the mark from which a grammar writes each call. It is empty for the whole answer

    def parser(self, prompt: str | None, in_stretches: bool = False) -> ReplyParser:
        schemas = {function["name"]: function.get("parameters") for function in self.functions}
        return ReplyParser(prompt, ToolCallParser(schemas, self.several, self.grammar_after if in_stretches else None))

    def finish_reason(self, engines: str | None, parser: ReplyParser) -> str | None:
        if engines != "stop" or not parser.tools.calls:
            return api_finish_reason(engines)
        return "function_call" if self.is_legacy else "tool_calls"

    def fields(self, calls: list[ToolCall], streaming: bool) -> Json:
        entries: dict[int, Json] = {}
        for call in calls:
            opening = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
            entry = entries.setdefault(call.index, {"function": {"arguments": ""}} if call.continues else opening)
            entry["function"]["arguments"] += call.arguments
            entry |= {"index": call.index} if streaming else {}
        if not calls:
            return {}
        return {"function_call": entries[0]["function"]} if self.is_legacy else {"tool_calls": list(entries.values())}


def _read_tools(body: ChatBody, context: Context) -> _Tools:
    if body.tools and body.functions:
        raise InputError("tools and functions cannot be used together.", "functions")
    is_legacy = bool(body.functions or body.function_call)
    field, choice = ("function_call", body.function_call) if is_legacy else ("tool_choice", body.tool_choice)
    offered = body.functions or [tool.function for tool in body.tools or ()]
    if isinstance(choice, AllowedTools):
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        offered, choice = [function for function in offered if function.name in allowed], choice.allowed_tools.mode
    named = choice.function if isinstance(choice, Tool) else choice if isinstance(choice, Function) else None
    callable_ones = [f for f in offered if choice != "none" and (named is None or f.name == named.name)]
    must_call = named is not None or choice == "required"
    if must_call and not callable_ones:
        wanted = f"the tool '{shorten(named.name)}'" if named else "a tool"
        raise InputError(f"{field} asks for {wanted}, and the request offers no such tool.", field)
    # A model that was not trained to call tools needs the grammar's help, even where it may also just answer.
    functions, grammar_after = [function.model_dump(exclude_none=True) for function in callable_ones], None
    if functions:
        facts, constraints = context.facts(), sampling_fields(body).keys() & _JSON_FIELDS
        if must_call or constraints or not (facts.carries_tools or body.chat_template):
            grammar_after = ""
        elif facts.calls_in_json and not body.chat_template and has_grammar(functions):
            grammar_after = HERMES
    several = body.parallel_tool_calls and not is_legacy and named is None
    return _Tools(functions, must_call, several, is_legacy, grammar_after)


def _read_params(body: ChatBody, tools: _Tools, context: Context) -> SamplingParams:
    fields: dict[str, Any] = sampling_fields(body)
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.logprobs:
        fields["logprobs"] = body.top_logprobs or 0
    params = checked_params(context, fields)
    schema = {"type": "object"} if params.json_object else params.schema
    if tools.functions and (params.regex or params.choice or params.grammar):
        raise InputError("tools cannot be used with a regex, choice or grammar.", "tools")
    if tools.grammar_after is None:
        return params
    if tools.grammar_after:
        grammar = call_grammar(tools.functions, several=False)
    else:
        or_text = not tools.must_call and schema is None
        grammar = call_grammar(tools.functions, tools.several, None if tools.must_call else schema, or_text)
    return SamplingParams(**params.given() | dict.fromkeys(CONSTRAINTS) | {"grammar": grammar})


class Chat:
    """Translates one body of /v1/chat/completions, whole or as a stream."""

    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        self._body, self._context, self._tools = body, context, _read_tools(body, context)
        self.blame = constraint_names(body) | {None: "messages", "logprobs": "top_logprobs"}
        if self._tools.functions:
            self.blame["grammar"] = "tools"
        self._parsers: list[ReplyParser] = []

    def requests(self) -> list[Request]:
        body, params = self._body, _read_params(self._body, self._tools, self._context)
        shown = [{"type": "function", "function": function} for function in self._tools.functions]
        prompt = chat_prompt(self._context, body, body.messages, shown, expects_answer=True)
        kwargs = body.mm_processor_kwargs or {}
        request = Request("", prompt, params, kwargs, truncate=body.truncate_prompt_tokens, may_think=True)
        return [replace(request, grammar_after=self._tools.grammar_after or "")]

    def response(self, results: Sequence[RequestOutput]) -> Json:
        (result,) = results
        choices = [
            _choice(output, result.prompt, self._body, self._tools) | _boxes(result, output.index)
            for output in result.outputs
        ]
        answer: Json = {"choices": choices, "usage": self.usage(results)}
        if result.prompt_logprobs is not None:
            answer["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
        return answer

    def chunks(self, events: Sequence[tuple[int, Event]], results: Sequence[RequestOutput]) -> list[Json]:
        """Returns the chunks for new events, each of which comes with the index of its request."""
        chunks = []
        for _, event in events:
            if isinstance(event, Token):
                if event.finish_reason or event.logprobs or not self._parsers[event.index].is_plain:
                    chunks += self._token_chunks(event, results[0])
                elif event.text:  # most tokens
                    chunks.append({"choices": [_TextChoice(event.index, {"content": event.text})]})
            elif isinstance(event, Accepted):
                self._parsers = [self._tools.parser(event.prompt, in_stretches=True) for _ in range(event.n)]
                chunks += [_chunk(index, {"role": "assistant", "content": ""}) for index in range(event.n)]
            elif isinstance(event, Prefilled) and event.prompt_logprobs is not None:
                chunks.append(_chunk(0, {}) | {"prompt_logprobs": logprobs.for_prompt(event.prompt_logprobs)})
        return chunks

    def usage(self, results: Sequence[RequestOutput]) -> Json:
        return usage_of(results)

    def parser(self, prompt: str | None, in_stretches: bool) -> ReplyParser:
        """With `in_stretches`, a call may come out as it is written."""
        return self._tools.parser(prompt, in_stretches)

    def finish_reason(self, engines: str | None, parser: ReplyParser) -> str | None:
        return self._tools.finish_reason(engines, parser)

    def _token_chunks(self, token: Token, result: RequestOutput) -> list[Json]:
        parser, scores = self._parsers[token.index], None
        thinking, text, calls = _sorted(parser.feed(token.text, is_last=token.finish_reason is not None))
        delta = thinking | ({"content": text} if text else {}) | self._tools.fields(calls, streaming=True)
        if self._body.logprobs and token.logprobs:
            scores = logprobs.for_chat([token.token_id], [token.logprobs], self._body.top_logprobs or 0)
        chunks = [_chunk(token.index, delta, logprobs=scores)] if delta or scores else []
        if reason := self._tools.finish_reason(token.finish_reason, parser):
            chunks.append(_chunk(token.index, {}, finish_reason=reason, stop_reason=token.stop_reason))
            chunks[-1]["choices"][0] |= probabilities_of(token) | _boxes(result, token.index)
        return chunks


def _chunk(index: int, delta: Json, **more: Any) -> Json:
    return {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | more]}


def _sorted(parsed: Iterable[Piece]) -> tuple[Json, str, list[ToolCall]]:
    """Returns the thinking under both names that clients know it by, the text, and the calls."""
    pieces = list(parsed)
    thought = "".join(piece.text for piece in pieces if isinstance(piece, Thought))
    thinking = {"reasoning": thought, "reasoning_content": thought} if thought else {}
    return thinking, "".join(p for p in pieces if isinstance(p, str)), [p for p in pieces if isinstance(p, ToolCall)]


def _choice(output: CompletionOutput, prompt: str | None, body: ChatBody, tools: _Tools) -> Json:
    parser = tools.parser(prompt)
    thinking, text, calls = _sorted(parser.feed(output.text, is_last=True))
    scores = output.logprobs if body.logprobs else None
    return {
        "index": output.index,
        "message": {"role": "assistant", "content": text if text or not calls else None, "refusal": None}
        | thinking
        | tools.fields(calls, streaming=False),
        "logprobs": scores and logprobs.for_chat(output.token_ids, scores, body.top_logprobs or 0),
        "finish_reason": tools.finish_reason(output.finish_reason, parser),
        "stop_reason": output.stop_reason,
    } | probabilities_of(output)


def _boxes(result: RequestOutput, index: int) -> Json:
    boxes = result.outputs[index].boxes
    return {"boxes": boxes, "image_size": result.view.size} if boxes and result.view else {}
