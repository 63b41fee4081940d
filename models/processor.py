"""Turns a request into what the engine runs, or says what is wrong with it. It needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import Sampling, resolve_sampling
from vlm.core.text import count
from vlm.inputs.messages import check_image_count
from vlm.models.architecture import Architecture
from vlm.models.chat import ChatFormat, read_template
from vlm.models.files import ModelFiles
from vlm.models.image_processor import ImageProcessor
from vlm.models.prepared import ImageUnit, PlacedUnit, PreparedPrompt, grid_positions
from vlm.models.tokenizer import Tokenizer, load_transformers_tokenizer, visible

_LONGEST_TOKEN = 256  # characters; it lets a huge prompt be refused before it is tokenised


@dataclass(frozen=True)
class PreparedRequest:
    id: str
    prompt: PreparedPrompt
    sampling: Sampling
    bad_token_runs: tuple[tuple[int, ...], ...] = ()


class Processor:
    def __init__(self, files: ModelFiles, architecture: Architecture, settings: Settings) -> None:
        self._architecture, self._settings = architecture, settings
        self.context = architecture.context  # lowered later if the KV cache turns out to hold less
        self.tokenizer_folder = files.tokenizer_folder(settings)
        source = load_transformers_tokenizer(self.tokenizer_folder, settings.trust_remote_code)
        self._images = ImageProcessor(files, architecture, source, settings) if architecture.vision else None
        if settings.mm_processor_kwargs and not self._images:
            raise SettingsError(f"mm_processor_kwargs is set, but '{files.name}' is a text model.")
        self.tokenizer = Tokenizer(source)
        own_template = (self._images and self._images.chat_template) or source.chat_template
        template = read_template(settings.chat_template) if settings.chat_template else own_template
        self._chat = ChatFormat(self.tokenizer, template, self._images.cutter.control_tokens() if self._images else ())
        # The first is the usual end of an answer.
        eos = (self.tokenizer.eos_token_id, *architecture.eos_token_ids)
        self.eos_token_ids = tuple(dict.fromkeys(i for i in eos if i is not None and 0 <= i < architecture.vocab_size))

    def check(self, request: Request) -> None:
        """Raises what `prepare` would, without resizing any image."""
        sampling, content = self._sampling(request), self._content(request)
        images, overrides = request.prompt.images, request.processor_kwargs
        layouts = [self._images.layout(image, overrides) for image in images] if self._images else []
        self._token_ids(request, content, layouts, sampling)

    def prepare(self, request: Request) -> PreparedRequest:
        sampling, content = self._sampling(request), self._content(request)
        images, overrides = request.prompt.images, request.processor_kwargs
        cuts = [self._images.cut(image, overrides, self.context) for image in images] if self._images else []
        token_ids = self._token_ids(request, content, [cut.text for cut in cuts], sampling)
        units = self._place(token_ids, [unit for cut in cuts for unit in cut.units])
        positions = grid_positions(len(token_ids), units) if units and self._architecture.vision == "grid" else None
        prompt = PreparedPrompt(token_ids, units, visible(content) if isinstance(content, str) else None, positions)
        # A word is tokenised differently after a space.
        spellings = (text for word in sampling.bad_words for text in (word, " " + word.lstrip()))
        bad_runs = {tuple(self.tokenizer.encode(text)) for text in spellings} - {()}
        return PreparedRequest(request.id, prompt, sampling, tuple(bad_runs))

    def _sampling(self, request: Request) -> Sampling:
        sampling = resolve_sampling(request.params, self._settings.sampling, self._architecture.sampling)
        if sampling.n > self._settings.max_n:
            raise InputError(f"n is {sampling.n}, and the limit is {self._settings.max_n}. Raise max_n.")
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_token_ids(name, list(getattr(sampling, name) or ()))
        return sampling

    def _check_token_ids(self, name: str, token_ids: Sequence[int]) -> None:
        size = self._architecture.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            outside = next(token_id for token_id in token_ids if not 0 <= token_id < size)
            raise InputError(f"{name} has the token id {outside}, and this model's ids run from 0 to {size - 1}.")

    def _content(self, request: Request) -> str | tuple[int, ...]:
        """The formatted prompt, with one marker for each image."""
        prompt, images = request.prompt, len(request.prompt.images)
        check_image_count(images, self._settings)
        if self._images:
            self._images.cutter.checked(request.processor_kwargs)
        elif images or request.processor_kwargs:
            raise InputError(f"'{self._settings.model}' is a text model, and takes no images or processor settings.")
        content = self._chat.render(prompt) if isinstance(prompt, ChatPrompt) else prompt.content
        if self._images:
            cutter = self._images.cutter
            markers = content.count(cutter.marker) if isinstance(content, str) else content.count(cutter.marker_id)
            if markers != images:
                writer = "The chat template wrote" if isinstance(prompt, ChatPrompt) else "The prompt has"
                found = count(markers, f"{cutter.marker} marker")
                raise InputError(f"{writer} {found} for {count(images, 'image')}. Each image needs exactly one.")
        return content

    def _token_ids(
        self, request: Request, content: str | tuple[int, ...], layouts: Sequence[str], sampling: Sampling
    ) -> list[int]:
        if isinstance(content, str):
            self._check_length(len(content) // _LONGEST_TOKEN, request, "at least ")
            pieces = content.split(self._images.cutter.marker) if self._images else [content]
            text = "".join(chain.from_iterable(zip(pieces, [*layouts, ""], strict=True)))
            add_start = sampling.add_special_tokens
            if add_start is None and isinstance(request.prompt, ChatPrompt) and not self._images:
                add_start = False  # as in transformers, a text model's template writes its own
            token_ids = self.tokenizer.encode(text, add_start)
        else:
            marker_id, expansions = self._images and self._images.cutter.marker_id, map(self.tokenizer.encode, layouts)
            token_ids = [new for old in content for new in (next(expansions) if old == marker_id else (old,))]
        if not token_ids:
            raise InputError("The prompt is empty.")
        self._check_length(len(token_ids), request)
        self._check_token_ids("The prompt", token_ids)
        return token_ids

    def _check_length(self, tokens: int, request: Request, qualifier: str = "") -> None:
        if tokens >= self.context:
            remedy = "Shorten it, or use fewer images or detail low." if request.prompt.images else "Shorten it."
            raise InputError(
                f"The prompt needs {qualifier}{tokens:,} tokens and one for the answer, but the context holds "
                f"{self.context:,} (max_model_len). {remedy}"
            )

    def _place(self, token_ids: list[int], units: Sequence[ImageUnit]) -> tuple[PlacedUnit, ...]:
        placed: list[PlacedUnit] = []
        for unit in units:
            assert self._images
            placed.append(
                PlacedUnit(unit, token_ids.index(self._images.cutter.marker_id, placed[-1].end if placed else 0))
            )
        return tuple(placed)
