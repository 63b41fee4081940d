"""Reads one question from the command line and stdin, and prints its answer."""

import logging
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from vlm.cli import piped
from vlm.cli.console import write, write_json
from vlm.cli.target import Target
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import Accepted, Prefilled, Token
from vlm.core.outputs import RequestOutput, part_thinking, record, require_json, result_row
from vlm.core.requests import ChatPrompt, Media, Message, Prompt, RawPrompt, Request
from vlm.core.sampling import resolve_sampling, with_probabilities
from vlm.core.text import count, decode_text
from vlm.core.thinking import ThinkingSplitter, effort_variables
from vlm.frontend.client import JobClient
from vlm.inputs.chunks import is_text_document, read_text_document
from vlm.inputs.documents import PageChoice
from vlm.inputs.messages import check_image_count, document_images, drawn, read_detail, usual_prompt, with_schema
from vlm.inputs.sources import open_media
from vlm.runners.generate.drive import stream
from vlm.runners.generate.progress import EncodingProgress
from vlm.runners.generate.question import Question

logger = logging.getLogger(__name__)

_ROW_ID = "1"


class _TextWriter:
    """Drops leading whitespace, and ends in exactly one newline. Any thinking goes to stderr."""

    def __init__(self) -> None:
        self._started, self._newlines, self._is_thinking = False, "", False
        self.splitter: ThinkingSplitter | None = None

    def write(self, text: str, is_last: bool) -> None:
        thought, text = self.splitter.feed(text, is_last) if self.splitter else ("", text)
        if (thought or self._is_thinking) and logger.isEnabledFor(logging.INFO):
            self._is_thinking = not (text or is_last)
            print(thought, end="" if self._is_thinking else "\n", file=sys.stderr, flush=True)
        text = self._newlines + text if self._started else text.lstrip()
        body = text.rstrip("\n")
        self._started, self._newlines = self._started or bool(body), text[len(body) :]
        if body:
            write(body)

    def close(self, even_if_empty: bool = True) -> None:
        if self._started or even_if_empty:
            write("\n")


@dataclass(frozen=True)
class Attached:
    """What the command line gives beside the prompt."""

    images: list[str]
    videos: list[str]
    files: list[str]
    encoding: str | None  # of text files and of stdin


def answer(question: Question, given: Attached, target: Target, as_json: bool) -> None:
    settings = target.settings
    if settings.lora_modules:
        logger.warning("lora_modules has no effect on one prompt, which cannot pick an adapter. Use --lora.")
    # Whatever can be refused without torch is, and whatever can be refused without the weights comes next.
    schema = resolve_sampling(question.params, settings.sampling, {}).schema
    prompt = with_schema(_read_prompt(question, given, settings), schema if question.shows_schema else None)
    request = Request(_ROW_ID, prompt, question.params, target.frames, may_think=not question.raw)
    if target.is_own and request.prompt.media:
        from vlm.inputs.decode import decode_image

        for image in request.prompt.media:
            decode_image(image, settings)
    client = target.connect()
    if target.is_own:
        client.check(request)
    client.start()
    try:
        hint = "" if question.detail == "low" or given.videos else "(--detail low is much faster)"
        result = print_answer(client, request, settings, as_json, hint)
    except Exception:  # not an interrupt, which must not wait for the step to end
        client.close()
        raise
    client.close()
    if result.error:
        raise result.error


def _read_prompt(question: Question, attached: Attached, settings: Settings) -> Prompt:
    stills, videos, encoding = attached.images, attached.videos, attached.encoding
    sources = [(source, kind) for kind, given in (("image", stills), ("video", videos)) for source in given]
    check_image_count(len(sources), settings)
    stdin_uses = [*stills, *videos, *attached.files, question.text].count("-")
    if stdin_uses > 1:
        raise InputError("stdin can be read only once, and '-' is given more than once.")
    images = tuple(_read_image(source, kind, question.detail, settings) for source, kind in sources)
    pages, documents = _read_files(question, attached, settings, len(images))
    images, text = (*images, *pages), question.text
    if text == "-" or (text is None and not stdin_uses and sys.stdin and not sys.stdin.isatty()):
        text = _decoded(piped.read_all(), question.raw, encoding)
    elif not stdin_uses and (document := _decoded(piped.read_if_ours(), question.raw, encoding)):
        if question.raw:
            raise InputError(
                "Piped text cannot be added to a --raw prompt. Pipe in the whole prompt, or add </dev/null."
            )
        text = f"{document}\n\n{text}"
    elif encoding and not documents:
        raise InputError("--encoding needs --input, a text --file, or text on stdin.")
    if text is None and (question.raw or documents or not images):
        raise InputError('There is no prompt. Try: vlm generate "What is this?" --image photo.jpg')
    if question.raw:
        return RawPrompt(text or "", images)
    if text is not None and not text.strip() and not images:
        raise InputError("The prompt is empty.")
    user = Message(
        "user", (*images, usual_prompt(images, settings) if text is None else "\n\n".join([*documents, text]))
    )
    messages = (user,) if question.system is None else (Message("system", (question.system,)), user)
    return ChatPrompt(messages, template_variables=effort_variables(question.effort))


def _read_files(
    question: Question, attached: Attached, settings: Settings, images: int
) -> tuple[list[Media], list[str]]:
    """Returns the pages of the files that are documents or pictures, and the text of the others."""
    pages, texts = list[Media](), list[str]()
    for name in attached.files:
        path = Path(name).expanduser()
        if "://" not in name and is_text_document(path):
            if question.pages and question.pages.ranges:
                raise InputError(f"--pages cannot pick pages of the text file {name}.")
            texts.append(read_text_document(path, name, attached.encoding)[1].strip())
        else:
            whole = _read_image(name, "file", question.detail, settings)
            pages += document_images(whole, question.pages or PageChoice(), settings)
    check_image_count(images + len(pages), settings)
    return [drawn(page, settings) for page in pages], texts


def _read_image(source: str, kind: str, detail: str, settings: Settings) -> Media:
    if source == "-" and (not sys.stdin or sys.stdin.isatty()):
        raise InputError(f"--{kind} - reads stdin, and nothing is piped in.")
    given = sys.stdin.buffer if source == "-" else source
    return open_media(given, settings, read_detail(detail), expects_video=kind == "video")


def _decoded(content: bytes, is_raw: bool, encoding: str | None) -> str | None:
    try:
        text = decode_text(content, encoding)
    except ValueError as error:
        raise InputError(f"The text on stdin {error} Or name its --encoding. For an image, use --image -.") from None
    return (text if is_raw else text.rstrip("\n")) if text.strip() else None


def print_answer(client: JobClient, request: Request, settings: Settings, as_json: bool, hint: str) -> RequestOutput:
    """Runs a request, and prints its answer as it comes, or its result row."""
    result, writer = RequestOutput(request.id, model=settings.model), _TextWriter()
    sampling = resolve_sampling(request.params, settings.sampling, {})
    request = replace(request, params=with_probabilities(request.params, settings.sampling)) if as_json else request
    start = first_token = time.perf_counter()
    with EncodingProgress(hint) as progress:
        for event in stream(client, request):
            if logger.isEnabledFor(logging.INFO):
                progress(event)
            if event is not None:
                record(result, event)
            if isinstance(event, Accepted) and request.may_think:
                writer.splitter = ThinkingSplitter(event.prompt)
            elif isinstance(event, Prefilled):
                first_token = time.perf_counter()
            elif isinstance(event, Token) and event.index == 0 and not as_json:
                writer.write(event.text, is_last=event.finish_reason is not None)
    end = time.perf_counter()
    if result.cancelled:
        result.error = VlmError("The engine stopped before the answer was complete.")
    if request.may_think:
        part_thinking(result)
    if sampling.wants_json:
        require_json(result)
    if as_json:
        write_json(result_row(result, sampling.wants_json, sampling.logprobs is not None))
    else:
        writer.close(even_if_empty=not result.error)
        for other in () if result.error else result.outputs[1:]:
            write("\n" + other.text.lstrip().rstrip("\n") + "\n")
    if not result.error:
        _report(result, first_token - start, end - first_token)
    return result


def _report(result: RequestOutput, waited: float, decoded: float) -> None:
    usage = result.usage
    if cut_short := [output for output in result.outputs if output.finish_reason == "length"]:
        tokens = count(len(cut_short[0].token_ids), "token")
        logger.warning("The answer was cut off after %s, by --max-tokens or the end of the context.", tokens)
    if any(output.finish_reason == "repetition" for output in result.outputs):
        logger.warning("The answer was ended, since it had fallen into a loop. --no-loop-guard lets it go on.")
    later_tokens = usage.completion_tokens - len(result.outputs)
    logger.info(
        "%s (%d cached), %s. First token after %.2f s%s.",
        count(usage.prompt_tokens, "prompt token"),
        usage.cached_tokens,
        count(usage.completion_tokens, "new token"),
        waited,
        f", then {later_tokens / decoded:.1f} tokens/s" if later_tokens else "",
    )
