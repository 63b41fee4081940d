"""A job whose rows are pages to read."""

from dataclasses import replace

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import Request
from vlm.inputs.documents import Page
from vlm.inputs.rows import Row
from vlm.inputs.sources import open_media
from vlm.runners.generate.drive import advance
from vlm.runners.generate.question import Question
from vlm.runners.generate.tasks import Task, TaskReader
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.reading import Sheet, read_page


class PageReader(TaskReader):
    """Gives each page the steps that read it, in place of one request."""

    def __init__(self, question: Question, settings: Settings, asking: Asking) -> None:
        super().__init__(question, settings, for_report=False)
        self._asking = asking

    def sheet(self, row: Row) -> Sheet:
        if isinstance(row.fields, InputError) or row.problem:
            raise row.problem or row.fields  # type: ignore[misc]
        if isinstance(source := row.fields["image"], Page):
            return Sheet.of(source.render(self._settings, self._detail), self._settings, source)
        return Sheet(open_media(source, self._settings, self._detail), self._settings)

    def _ask(self, task: Task, request: Request) -> None:
        assert isinstance(task.row.fields, dict)
        page = source if isinstance(source := task.row.fields["image"], Page) else None
        sheet = Sheet.of(request.prompt.media[0], self._settings, page)
        task.steps = read_page(replace(request, id=task.row.id), sheet, self._asking)
        task.request = advance(task.steps, None)
