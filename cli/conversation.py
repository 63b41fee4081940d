"""The loop of `vlm chat`: messages and commands in, answers out."""

import itertools
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

from vlm.cli.answer import print_answer
from vlm.cli.console import complain
from vlm.cli.target import Target
from vlm.core.errors import ContextLengthError, InputError, VlmError, suggestion
from vlm.core.requests import ChatPrompt, Media, Message, Request
from vlm.core.sampling import resolve_sampling
from vlm.core.text import count
from vlm.core.thinking import effort_variables
from vlm.frontend.client import JobClient
from vlm.inputs.documents import PageChoice, pages_of
from vlm.inputs.messages import check_image_count, read_detail, with_schema
from vlm.inputs.sources import open_media
from vlm.runners.generate.question import Question

logger = logging.getLogger(__name__)

_HELP = """/image FILE  attach an image, a video or a PDF to the next message
/undo        take back the last message and its answer
/new         start again
/exit        leave; so does Ctrl-D. Ctrl-C stops an answer
End a line with \\ to go on in the next. Start it with // to send a /."""
_COMMANDS = ("/image", "/undo", "/new", "/exit", "/help")
_SYNONYMS = {"/clear": "/new", "/quit": "/exit", "/bye": "/exit", "/?": "/help"}


class Conversation:
    """Keeps the turns so far, and the images that wait for the next message."""

    def __init__(self, question: Question, target: Target) -> None:
        self._question, self._target, self._ids = question, target, itertools.count()
        self._schema = resolve_sampling(question.params, target.settings.sampling, {}).schema
        self._turns: list[Message] = []
        self._attached: list[Media] = []
        self._is_typed = sys.stdin.isatty()

    def attach(self, source: str) -> None:
        from vlm.inputs.decode import decode_image

        settings, detail = self._target.settings, read_detail(self._question.detail)
        media = open_media(source, settings, detail)
        pages = None if media.video_format else pages_of(media.content, media.name, PageChoice(), settings)
        earlier = len(ChatPrompt(tuple(self._turns)).media) + len(self._attached)
        check_image_count(earlier + len(pages or [media]), settings)
        if pages is None:
            decode_image(media, settings)  # a bad file is refused now, before a message is typed for it
        self._attached += [page.render(settings, detail) for page in pages] if pages else [media]

    def run(self) -> bool:
        """Talks until the input ends. Returns False if a piped line failed."""
        client, is_sound = self._target.connect(), True
        client.start()
        if self._is_typed:
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` editing and history)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # here it ends an answer, and not the run
            print("Type a message, or /help.", file=sys.stderr)
        for line in self._lines():
            try:
                if not line.startswith("/") or line.startswith("//"):
                    self._say(client, line.removeprefix("/"))
                elif not self._handle(*line.strip().partition(" ")[::2]):
                    break
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                print("\nStopped. That message is taken back.", file=sys.stderr)
            except VlmError as error:
                if client.failure():
                    raise
                complain(f"{error}{' /new starts again.' if isinstance(error, ContextLengthError) else ''}")
                is_sound = self._is_typed
        client.close()
        return is_sound

    def _lines(self) -> Iterator[str]:
        text = ""
        while True:
            try:
                text += input("... " if text else "> ") if self._is_typed else input()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                text = ""
                print(file=sys.stderr)
            if text.endswith("\\"):
                text = text[:-1] + "\n"
                continue
            if text := text.removeprefix("\ufeff").strip():
                yield text
            text = ""

    def _handle(self, name: str, argument: str) -> bool:
        """Carries out a command, and says whether to go on."""
        match _SYNONYMS.get(name.lower(), name.lower()):
            case "/image" if argument:
                for source in _sources(argument.strip()):
                    self.attach(source)
                logger.info("%s will go with the next message.", count(len(self._attached), "image"))
            case "/image":
                raise InputError("Name the file: /image photo.jpg")
            case "/undo":
                del self._turns[-2:]
            case "/new":
                self._turns, self._attached = [], []
            case "/help":
                print(_HELP, file=sys.stderr)
            case "/exit":
                return False
            case _:
                raise InputError(f"There is no command {name}{suggestion(name, _COMMANDS)} To send it, start with //.")
        return True

    def _say(self, client: JobClient, text: str) -> None:
        question, asked = self._question, Message("user", (*self._attached, text))
        system = () if question.system is None else (Message("system", (question.system,)),)
        prompt = ChatPrompt((*system, *self._turns, asked), template_variables=effort_variables(question.effort))
        shown = with_schema(prompt, self._schema)
        request = Request(str(next(self._ids)), shown, question.params, self._target.frames, may_think=True)
        hint = "" if question.detail == "low" else "(--detail low is much faster)"
        result = print_answer(client, request, self._target.settings, False, hint)
        if result.error:
            raise result.error
        self._turns += [asked, Message("assistant", (result.outputs[0].text.strip(),))]
        self._attached = []


def _sources(argument: str) -> list[str]:
    """Returns one path as it was typed, or else the words as a shell reads them, as for a file that was dragged in."""
    if os.path.exists(os.path.expanduser(argument)):  # noqa: PTH110, PTH111 (it may be too long for a path)
        return [argument]
    try:
        return shlex.split(argument)
    except ValueError:
        return [argument]
