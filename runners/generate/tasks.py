"""From a job's row to a request, and to a fingerprint of all that its answer depends on."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import ChatPrompt, Clip, Media, Message, Prompt, RawPrompt, Request
from vlm.core.sampling import SPEED_ONLY, SamplingParams, resolve_sampling
from vlm.core.thinking import effort_variables
from vlm.inputs.cells import CellError
from vlm.inputs.documents import Page, file_digest
from vlm.inputs.image_columns import image_sources, is_embedded_image
from vlm.inputs.messages import (
    check_image_count,
    document_images,
    drawn,
    read_detail,
    read_messages,
    usual_prompt,
    with_schema,
    write_messages,
)
from vlm.inputs.rows import Row
from vlm.inputs.sources import file_bytes, open_media
from vlm.inputs.tables import Fields
from vlm.runners.generate.batch_lines import BatchCall, read_call, with_defaults
from vlm.runners.generate.drive import Steps
from vlm.runners.generate.fields import SettingColumns, fill, named_fields, tidied
from vlm.runners.generate.limits import LIMIT_SETTINGS, Limits
from vlm.runners.generate.notes import Notes, Result
from vlm.runners.generate.question import Question
from vlm.runners.generate.values import is_label, plain

_OWN_FIELDS = ("id", "prompt", "image", "images", "video", "messages")
_THUMBNAIL = (240, 240)

IsDone = Callable[[str, Limits], bool]  # by a fingerprint


def _outline(fields: Any) -> str:
    def name(value: Any) -> Any:
        return value.number if isinstance(value, Page) else getattr(value, "name", None)

    return hashlib.sha256(json.dumps(fields, sort_keys=True, default=name).encode()).hexdigest()[:16]


def _named_pages(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_named_pages, value))
    return f"{value.source!s}#page={value.number}" if isinstance(value, Page) else value


@dataclass
class Task:
    """A row, with the request or the error that it was read into."""

    row: Row
    fingerprint: str = ""  # of all that its answer depends on. It is empty if that could not be read
    outline: str = ""  # the same without the content of its files
    limits: Limits = field(default_factory=Limits)
    request: Request | BatchCall | InputError | Result | None = None  # None if the row is done already
    steps: Steps | None = None  # if it takes several requests. They may also give its result at once
    image_path: Path | None = None  # of its only image
    notes: Notes = field(default_factory=Notes)


class TaskReader:
    """Safe from several threads."""

    def __init__(self, question: Question, settings: Settings, for_report: bool) -> None:
        self._question, self._settings, self._for_report = question, settings, for_report
        self._detail = read_detail(question.detail)
        self._named = named_fields(question.text)
        self._given = question.params.given()
        self._columns = SettingColumns(question, _OWN_FIELDS)

    def read(self, row: Row, is_done: IsDone) -> Task:
        task = Task(row, notes=Notes(dict(row.added)))
        try:
            if isinstance(row.fields, InputError):
                raise row.fields
            self._note(task.notes, row.fields)
            (self._fill_batch if row.is_batch else self._fill)(task, row.fields, is_done)
        except InputError as error:
            task.request = error
        return task

    def _note(self, notes: Notes, fields: dict[str, Any]) -> None:
        question, typed = self._question, fields.typed if isinstance(fields, Fields) else fields
        if question.keeps_columns:
            notes.added["input"] = {name: _named_pages(value) for name, value in typed.items()}
        if question.expect:
            given = {name: fields[name] for name in question.expect if name in fields}
            notes.expected = {name: value for name, value in given.items() if is_label(value)}
            notes.tolerance, notes.group = question.tolerance, question.by and plain(fields.get(question.by))

    def _fill(self, task: Task, fields: dict[str, Any], is_done: IsDone) -> None:
        row, question, own = task.row, self._question, self._columns.read(fields, task.row.has_cells)
        task.outline = _outline([own, {name: fields.get(name) for name in self._named.union(_OWN_FIELDS)}])
        if row.problem:
            raise row.problem
        given = self._given | (SamplingParams(**own).given() if own else {})
        params, task.limits = SamplingParams(**given), self._limits(given)
        prompt = self._prompt(fields, images := self._images(fields, row.folder), row.folder)
        # Without adapters, a column called "model" is the user's own data.
        adapter = self._adapter(fields.get("model")) if self._settings.lora_modules else None
        own = {name: value for name, value in own.items() if name not in SPEED_ONLY}
        content = [self._content(prompt), own | ({"model": adapter} if adapter else {})]
        task.fingerprint = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        if len(prompt.media) == 1 and isinstance(prompt.media[0].content, Path):
            task.image_path = prompt.media[0].content
        is_needed = not is_done(task.fingerprint, task.limits) and row.is_wanted
        # Stray spaces make no new question, and a page is not drawn until it is known to be needed.
        tidy = tidied(fields, self._named - {"prompt"}) if row.has_cells else {}
        has_pages = (is_needed or self._for_report) and any(isinstance(image.content, Page) for image in images)
        if tidy or has_pages:
            images = tuple(drawn(image, self._settings) for image in images) if has_pages else images
            prompt = self._prompt(fields | tidy, images, row.folder)
        self._note_for_report(task.notes, prompt)
        if is_needed:
            if question.shows_schema:
                prompt = with_schema(prompt, resolve_sampling(params, self._settings.sampling, {}).schema)
            how = (question.frames, question.pooling, question.truncate, adapter)
            self._ask(task, Request(row.id, prompt, params, *how, may_think=not question.raw))

    def _ask(self, task: Task, request: Request) -> None:
        task.request = request

    def _adapter(self, model: object) -> str | None:
        return None if model in (None, "", self._settings.model) else str(model)

    def _fill_batch(self, task: Task, fields: dict[str, Any], is_done: IsDone) -> None:
        call, task.outline = read_call(fields), _outline(fields["body"])
        content, body = dict(call.body), dict(call.body)
        if "messages" in body:
            # Read here, so that paths start from the file, and the fingerprint covers the images' content.
            prompt = self._prompt({"messages": body["messages"]}, (), task.row.folder)
            assert isinstance(prompt, ChatPrompt)
            content["messages"] = self._content(prompt)
            self._note_for_report(task.notes, prompt)
            body["messages"] = write_messages(prompt.messages, self._settings)
            if self._question.frames and isinstance(own := body.get("mm_processor_kwargs") or {}, dict):
                body["mm_processor_kwargs"] = self._question.frames | own
        task.fingerprint = hashlib.sha256(json.dumps([call.url, content], sort_keys=True).encode()).hexdigest()
        call = with_defaults(BatchCall(call.url, body), self._question.params)
        most = call.body.get("max_completion_tokens") or call.body.get("max_tokens")
        task.limits = self._limits(call.body | {"max_tokens": most if isinstance(most, int) else None})
        if not is_done(task.fingerprint, task.limits):
            task.request = call

    def _limits(self, given: dict[str, Any]) -> Limits:
        settings = self._settings
        most, has_guard = (given.get(name, settings.sampling.get(name)) for name in LIMIT_SETTINGS)
        return Limits(most, settings.max_model_len or settings.usual_context, bool(has_guard))

    def _note_for_report(self, notes: Notes, prompt: Prompt) -> None:
        if self._for_report:
            parts = prompt.messages[-1].parts if isinstance(prompt, ChatPrompt) else [prompt.content]
            text = "\n".join(part for part in parts if isinstance(part, str))
            notes.prompt = None if text == (self._question.text or self._settings.prompt) else text
            notes.thumbnails = tuple(map(self._thumbnail, prompt.media))

    def _thumbnail(self, media: Media) -> bytes:
        from vlm.inputs.decode import decode_image  # NumPy and Pillow are slow to import

        picture, file = decode_image(media, self._settings).copy(), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(file, "JPEG", quality=70)
        return file.getvalue()

    def _images(self, fields: dict[str, Any], folder: Path) -> tuple[Media, ...]:
        sources = [*image_sources(fields.get("image")), *image_sources(fields.get("images"))]
        kinds = [(one["bytes"] or one.get("path") if is_embedded_image(one) else one, False) for one in sources]
        if video := fields.get("video"):
            kinds.append((video, True))
        check_image_count(len(kinds), self._settings)
        images: list[Media] = []
        for source, is_video in kinds:
            if isinstance(source, Page):
                images.append(Media(source, source.name, self._detail))
                continue
            whole, choice = (
                open_media(source, self._settings, self._detail, None, folder, is_video),
                self._question.pages,
            )
            images += document_images(whole, choice, self._settings) if choice else [whole]
        check_image_count(len(images), self._settings)
        return tuple(images)

    def _prompt(self, fields: dict[str, Any], images: tuple[Media, ...], folder: Path) -> Prompt:
        question = self._question
        if "messages" in fields:
            if images or fields.get("prompt") or question.raw:
                raise InputError("A row with messages can have no prompt or image beside them, and cannot be raw.")
            messages = read_messages(fields["messages"], self._settings, self._detail, folder=folder)
        else:
            text = self._text(fields)
            adds_nothing = not images and not fields.get("prompt") and self._named.isdisjoint(fields)
            if adds_nothing or (text is None and (question.raw or not images)):
                raise InputError(
                    f"It has no prompt{'' if images else ' or image'}. Its fields are: {', '.join(fields)}."
                )
            if question.raw or (question.pooling and not images):
                return RawPrompt(text or "", images)
            messages = (
                Message("user", (*images, text or ("" if question.pooling else usual_prompt(images, self._settings)))),
            )
        if question.system is not None and messages[0].role != "system":
            messages = (Message("system", (question.system,)), *messages)
        continues = messages[-1].role == "assistant" and not question.pooling
        variables = effort_variables(question.effort)
        return ChatPrompt(messages, not continues and not question.pooling, continues, template_variables=variables)

    def _text(self, fields: dict[str, Any]) -> str | None:
        if isinstance(own := fields.get("prompt"), CellError):
            raise InputError(f"Its prompt's cell {own.problem}.")
        if not isinstance(own, str | None):
            raise InputError("Its prompt must be text.")
        if self._question.text is None or (own and "prompt" not in self._named):
            return own or None
        return fill(self._question.text, fields)

    def _shown(self, part: str | Media) -> Any:
        if isinstance(part, str):
            return part
        if isinstance(part.content, Page):
            return [part.content.fingerprint()]
        if isinstance(clip := part.content, Clip):
            return [list(map(self._shown, clip.frames)), clip.timestamps, clip.duration]
        if part.video_format and isinstance(part.content, Path):
            return [file_digest(part.content), part.detail]
        return [hashlib.sha256(file_bytes(part, self._settings) or b"").hexdigest(), part.detail]

    def _content(self, prompt: Prompt) -> list[Any]:
        if isinstance(prompt, RawPrompt):
            return [prompt.content, *map(self._shown, prompt.media)]
        return [[message.role, message.extra, *map(self._shown, message.parts)] for message in prompt.messages]
