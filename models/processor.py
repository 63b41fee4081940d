"""Turns a request into what the engine runs, or says what is wrong with it. It needs no weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError
from vlm.core.events import ModelFacts
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import Sampling, resolve_sampling
from vlm.core.text import count
from vlm.inputs.messages import check_image_count
from vlm.inputs.prompt_formats import format_template, guess_format
from vlm.models.architecture import Architecture
from vlm.models.chat import ChatFormat, NamedFormat, read_template
from vlm.models.cutters import CutImage
from vlm.models.files import ModelFiles
from vlm.models.frames import knows_frames, with_frames
from vlm.models.grammar import Grammar, GrammarCompiler
from vlm.models.image_processor import ImageProcessor
from vlm.models.pooling import Pooler, choose_pooler
from vlm.models.prepared import ImageUnit, PlacedUnit, PreparedPrompt, grid_positions
from vlm.models.tokenizer import Tokenizer, load_transformers_tokenizer, visible
from vlm.models.whole_prompt import BLANK, WholePromptProcessor

logger = logging.getLogger(__name__)

_LONGEST_TOKEN = 256  # characters; it lets a huge prompt be refused before it is tokenised


@dataclass(frozen=True)
class PreparedRequest:
    id: str
    prompt: PreparedPrompt
    sampling: Sampling
    bad_token_runs: tuple[tuple[int, ...], ...] = ()
    grammar: Grammar | None = None
    pooler: Pooler | None = None
    resumed: dict[int, list[int]] = field(default_factory=dict)  # by answer, what another replica had generated


def load_image_side(
    files: ModelFiles, architecture: Architecture, tokenizer: Any, settings: Settings
) -> ImageProcessor | WholePromptProcessor | None:
    kind = WholePromptProcessor if architecture.vision == "whole" else ImageProcessor
    return kind(files, architecture, tokenizer, settings) if architecture.vision else None


class Processor:
    def __init__(self, files: ModelFiles, architecture: Architecture, settings: Settings) -> None:
        self._files, self._architecture, self._settings = files, architecture, settings
        self.context = architecture.context  # lowered later if the KV cache turns out to hold less
        self.tokenizer_folder = files.tokenizer_folder(settings)
        source = load_transformers_tokenizer(self.tokenizer_folder, settings.trust_remote_code)
        self._vision = vision = load_image_side(files, architecture, source, settings)
        self._images = vision if isinstance(vision, ImageProcessor) else None
        if settings.mm_processor_kwargs and not vision:
            raise SettingsError(f"mm_processor_kwargs is set, but '{files.name}' is a text model.")
        self.tokenizer = Tokenizer(source)
        if settings.prompt_format and settings.chat_template:
            logger.warning("prompt_format has no effect, since chat_template is set.")
        own_template = None if settings.prompt_format else (vision and vision.chat_template) or source.chat_template
        template = read_template(settings.chat_template) if settings.chat_template else own_template
        self._chat = ChatFormat(self.tokenizer, template, self._named_format, vision.control_tokens() if vision else ())
        self._warnings: dict[str, object] = {}
        # The first is the usual end of an answer.
        eos = (self.tokenizer.eos_token_id, *architecture.eos_token_ids)
        self.eos_token_ids = tuple(dict.fromkeys(i for i in eos if i is not None and 0 <= i < architecture.vocab_size))
        self._grammars = GrammarCompiler(self.tokenizer, architecture.vocab_size, self.eos_token_ids)

    def facts(self) -> ModelFacts:
        has_format = self._chat.has_template or bool(self._settings.prompt_format)
        return ModelFacts(
            self.context, self._vision.raw_marker if self._vision else None, has_format, self._chat.carries_tools
        )

    def tokenize(self, request: Request) -> list[int]:
        """The prompt's tokens, however many, and where possible without resizing any image."""
        request = self._with_frames(request)
        content, overrides = self._content(request), request.processor_kwargs
        if whole := self._whole_prompt(request, content):
            return whole.token_ids
        layouts = [self._images.layout(image, overrides) for image in request.prompt.images] if self._images else []
        return self._token_ids(request, content, layouts)

    def formatted(self, prompt: ChatPrompt) -> tuple[str, bool]:
        """Its text, and whether a tokenizer should add its start token."""
        text, add_start = visible(self._chat.render(prompt)), self._adds_start(Request("", prompt))
        return text, self.tokenizer.lacks_start(text) if add_start is None else add_start

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._check_token_ids("tokens", token_ids)
        return self.tokenizer.decode(token_ids)

    def check(self, request: Request) -> None:
        """Raises what `prepare` would."""
        self._grammars.compile(self._sampling(request))
        self._pooler(request)
        self._fitted(self.tokenize(request), request)

    def prepare(self, request: Request) -> PreparedRequest:
        request = self._with_frames(request)
        sampling, pooler, content = self._sampling(request), self._pooler(request), self._content(request)
        grammar, prompt = self._grammars.compile(sampling), self._whole_prompt(request, content)
        if prompt:
            self._fitted(prompt.token_ids, request)
        prompt = replace(
            prompt or self._cut_prompt(request, content), text=visible(content) if isinstance(content, str) else None
        )
        # A word is tokenised differently after a space.
        spellings = (text for word in sampling.bad_words for text in (word, " " + word.lstrip()))
        bad_runs = {tuple(self.tokenizer.encode(text)) for text in spellings} - {()}
        return PreparedRequest(request.id, prompt, sampling, tuple(bad_runs), grammar, pooler)

    def with_grammar(self, request: PreparedRequest) -> PreparedRequest:
        return replace(request, grammar=self._grammars.compile(request.sampling))

    def _with_frames(self, request: Request) -> Request:
        images = request.prompt.images
        check_image_count(len(images), self._settings)
        if not self._vision:
            return request
        if any(image.video_format for image in images) and not knows_frames(self._vision.source):
            self._warn_once("This model is shown a video as separate images, each with its time.")
        return with_frames(request, self._vision.source, self._settings)

    def _cut_prompt(self, request: Request, content: str | tuple[int, ...]) -> PreparedPrompt:
        cuts: list[CutImage] = []
        for image in request.prompt.images:
            assert self._images
            cuts.append(self._images.cut(image, request.processor_kwargs, self.context))
            self._check_length(sum(unit.tokens for cut in cuts for unit in cut.units), request, "at least ")
        token_ids = self._fitted(self._token_ids(request, content, [cut.text for cut in cuts]), request)
        units = self._place(token_ids, [unit for cut in cuts for unit in cut.units])
        positions = grid_positions(len(token_ids), units) if units and self._architecture.vision == "grid" else None
        return PreparedPrompt(token_ids, units, rope_positions=positions)

    def _whole_prompt(self, request: Request, content: str | tuple[int, ...]) -> PreparedPrompt | None:
        vision, images = self._vision, request.prompt.images
        if not isinstance(vision, WholePromptProcessor) or not (images or vision.needs_image):
            return None
        text = self._as_text(content)
        self._check_length(len(text) // _LONGEST_TOKEN, request, "at least ")
        if not images:
            self._warn_once("This model needs an image, so a prompt without one gets a black square.")
            text, images = vision.raw_marker + text, (BLANK,)
        add_start = self._adds_start(request)
        add_start = self.tokenizer.lacks_start(text) if add_start is None else add_start
        return vision.prepare(text, images, request.processor_kwargs, add_start, self.tokenizer)

    def _named_format(self) -> NamedFormat:
        name, vision = self._settings.prompt_format, self._vision
        if not name:
            usual = "bare" if vision and vision.places_images else "vicuna"
            name = guess_format(Path(self._files.name).name, self._architecture.config.model_type) or usual
            self._warn_once(f"This model has no chat template, so prompt_format '{name}' is a guess. --raw uses none.")
        return NamedFormat(format_template(name), vision.raw_marker if vision else "")

    def _warn_once(self, message: str) -> None:
        if self._warnings.setdefault(message, mine := object()) is mine:  # several threads prepare requests
            logger.warning("%s", message)

    def _adds_start(self, request: Request) -> bool | None:
        add_start = (self._settings.sampling | request.params.given()).get("add_special_tokens")
        if (
            add_start is None
            and isinstance(request.prompt, ChatPrompt)
            and not self._vision
            and self._chat.has_template
        ):
            return False  # as in transformers, a text model's template writes its own
        return add_start

    def _pooler(self, request: Request) -> Pooler | None:
        config = self._architecture.config
        width = getattr(config.get_text_config(), "hidden_size", 0)
        if request.pooling is None and not self._architecture.generates:
            raise InputError(f"'{self._settings.model}' is an embedding model, and cannot generate.", "model")
        if config.is_encoder_decoder and (request.pooling or request.params.prompt_logprobs is not None):
            raise InputError("An encoder-decoder model has no hidden states or log-probabilities for its prompt.")
        if request.pooling is None:
            return None
        return choose_pooler(request.pooling, self._settings.pooling, self._files.with_pooling_files(), width)

    def _sampling(self, request: Request) -> Sampling:
        config = {} if request.pooling else self._settings.sampling
        sampling = resolve_sampling(request.params, config, self._architecture.sampling)
        if sampling.n > self._settings.max_n:
            raise InputError(f"n is {sampling.n}, and the limit is {self._settings.max_n}. Raise max_n.", "n")
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_token_ids(name, list(getattr(sampling, name) or ()))
        return sampling

    def _check_token_ids(self, name: str, token_ids: Sequence[int]) -> None:
        size = self._architecture.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            field = None if " " in name else name
            outside = next(token_id for token_id in token_ids if not 0 <= token_id < size)
            raise InputError(
                f"{name} has the token id {outside}, and this model's ids run from 0 to {size - 1}.", field
            )

    def _content(self, request: Request) -> str | tuple[int, ...]:
        """The formatted prompt, with one marker for each image."""
        prompt, images = request.prompt, len(request.prompt.images)
        if self._vision:
            self._vision.checked(request.processor_kwargs)
        elif images or request.processor_kwargs:
            raise InputError(f"'{self._settings.model}' is a text model, and takes no images or processor settings.")
        content = self._chat.render(prompt) if isinstance(prompt, ChatPrompt) else prompt.content
        if self._vision and (marker := self._vision.marker):
            if self._images and not isinstance(content, str):
                markers = content.count(self._images.cutter.marker_id)
            else:
                markers = self._as_text(content).count(marker)
            if markers != images and (markers or not self._vision.places_images):
                writer = "The chat template wrote" if isinstance(prompt, ChatPrompt) else "The prompt has"
                found = count(markers, f"{marker} marker")
                raise InputError(f"{writer} {found} for {count(images, 'image')}. Each image needs exactly one.")
        return content

    def _as_text(self, content: str | tuple[int, ...]) -> str:
        if isinstance(content, str):
            return content
        self._check_token_ids("The prompt", content)
        return self.tokenizer.decode(content)

    def _token_ids(self, request: Request, content: str | tuple[int, ...], layouts: Sequence[str]) -> list[int]:
        if not isinstance(content, str):
            marker_id, expansions = self._images and self._images.cutter.marker_id, map(self.tokenizer.encode, layouts)
            return [new for old in content for new in (next(expansions) if old == marker_id else (old,))]
        if len(content) > (longest := self.context * _LONGEST_TOKEN):
            if request.truncate is None or layouts:
                self._check_length(len(content) // _LONGEST_TOKEN + 1, request, "at least ")
            content = content[:longest] if request.pooling else content[-longest:]
        pieces = content.split(self._images.cutter.marker) if self._images else [content]
        text = "".join(chain.from_iterable(zip(pieces, [*layouts, ""], strict=True)))
        return self.tokenizer.encode(text, self._adds_start(request))

    def _fitted(self, token_ids: list[int], request: Request) -> list[int]:
        if (keep := request.truncate) is not None:
            field = "truncate_prompt_tokens"
            if keep != -1 and not 1 <= keep <= self.context:
                raise InputError(f"{field} must be -1, or from 1 to the context's {self.context}, not {keep}.", field)
            keep = self._room(request) if keep == -1 else min(keep, self._room(request))
            kept = token_ids[:keep] if request.pooling else token_ids[-keep:]
            if not self._architecture.generates and token_ids and token_ids[-1] in self.tokenizer.special_ids:
                kept[-1] = token_ids[-1]  # an encoder expects its closing token
            if self._cuts_an_image(request, token_ids, kept):
                raise InputError(f"{field} would cut into an image: the prompt has {len(token_ids):,} tokens.", field)
            token_ids = kept
        if not token_ids:
            raise InputError("The prompt is empty.")
        self._check_length(len(token_ids), request)
        self._check_token_ids("The prompt", token_ids)
        return token_ids

    def _cuts_an_image(self, request: Request, token_ids: list[int], kept: list[int]) -> bool:
        if self._images:
            return kept.count(self._images.cutter.marker_id) < token_ids.count(self._images.cutter.marker_id)
        return bool(self._vision and (request.prompt.images or self._vision.needs_image)) and kept != token_ids

    def _room(self, request: Request) -> int:
        return self.context if request.pooling else self.context - 1

    def _check_length(self, tokens: int, request: Request, qualifier: str = "") -> None:
        if tokens > self._room(request):
            need = f"{qualifier}{tokens:,} tokens{'' if request.pooling else ' and one for the answer'}"
            remedy = "Shorten it, or use fewer images or detail low." if request.prompt.images else "Shorten it."
            raise InputError(
                f"The prompt needs {need}, but the context holds {self.context:,} (max_model_len). {remedy}"
            )

    def _place(self, token_ids: list[int], units: Sequence[ImageUnit]) -> tuple[PlacedUnit, ...]:
        placed: list[PlacedUnit] = []
        for unit in units:
            assert self._images
            placed.append(
                PlacedUnit(unit, token_ids.index(self._images.cutter.marker_id, placed[-1].end if placed else 0))
            )
        return tuple(placed)
