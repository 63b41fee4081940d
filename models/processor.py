"""Turns a request into what the engine runs, or says what is wrong with it. It needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError
from vlm.core.events import ModelFacts
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import Sampling, resolve_sampling
from vlm.core.text import count
from vlm.inputs.messages import check_image_count
from vlm.models.architecture import Architecture
from vlm.models.chat import ChatFormat, read_template
from vlm.models.cutters import CutImage
from vlm.models.files import ModelFiles
from vlm.models.grammar import Grammar, GrammarCompiler
from vlm.models.image_processor import ImageProcessor
from vlm.models.pooling import Pooler, choose_pooler
from vlm.models.prepared import ImageUnit, PlacedUnit, PreparedPrompt, grid_positions
from vlm.models.tokenizer import Tokenizer, load_transformers_tokenizer, visible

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


class Processor:
    def __init__(self, files: ModelFiles, architecture: Architecture, settings: Settings) -> None:
        self._files, self._architecture, self._settings = files, architecture, settings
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
        self._grammars = GrammarCompiler(self.tokenizer, architecture.vocab_size, self.eos_token_ids)

    def facts(self) -> ModelFacts:
        marker = self._images.cutter.raw_marker() if self._images else None
        return ModelFacts(self.context, marker, self._chat.has_template, self._chat.carries_tools)

    def tokenize(self, request: Request) -> list[int]:
        """The prompt's tokens, however many, without resizing any image."""
        content, overrides = self._content(request), request.processor_kwargs
        layouts = [self._images.layout(image, overrides) for image in request.prompt.images] if self._images else []
        return self._token_ids(request, content, layouts)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._check_token_ids("tokens", token_ids)
        return self.tokenizer.decode(token_ids)

    def check(self, request: Request) -> None:
        """Raises what `prepare` would."""
        self._grammars.compile(self._sampling(request))
        self._pooler(request)
        self._fitted(self.tokenize(request), request)

    def prepare(self, request: Request) -> PreparedRequest:
        sampling, pooler, content = self._sampling(request), self._pooler(request), self._content(request)
        grammar, images, overrides = self._grammars.compile(sampling), request.prompt.images, request.processor_kwargs
        cuts: list[CutImage] = []
        for image in images:
            assert self._images
            cuts.append(self._images.cut(image, overrides, self.context))
            self._check_length(sum(unit.tokens for cut in cuts for unit in cut.units), request, "at least ")
        token_ids = self._fitted(self._token_ids(request, content, [cut.text for cut in cuts]), request)
        units = self._place(token_ids, [unit for cut in cuts for unit in cut.units])
        positions = grid_positions(len(token_ids), units) if units and self._architecture.vision == "grid" else None
        prompt = PreparedPrompt(token_ids, units, visible(content) if isinstance(content, str) else None, positions)
        # A word is tokenised differently after a space.
        spellings = (text for word in sampling.bad_words for text in (word, " " + word.lstrip()))
        bad_runs = {tuple(self.tokenizer.encode(text)) for text in spellings} - {()}
        return PreparedRequest(request.id, prompt, sampling, tuple(bad_runs), grammar, pooler)

    def with_grammar(self, request: PreparedRequest) -> PreparedRequest:
        return replace(request, grammar=self._grammars.compile(request.sampling))

    def _pooler(self, request: Request) -> Pooler | None:
        width = self._architecture.config.get_text_config().hidden_size
        if request.pooling is None:
            return None
        return choose_pooler(request.pooling, self._settings.pooling, self._files.folder, width)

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
        add_start = (self._settings.sampling | request.params.given()).get("add_special_tokens")
        if add_start is None and isinstance(request.prompt, ChatPrompt) and not self._images:
            add_start = False  # as in transformers, a text model's template writes its own
        return self.tokenizer.encode(text, add_start)

    def _fitted(self, token_ids: list[int], request: Request) -> list[int]:
        if (keep := request.truncate) is not None:
            field = "truncate_prompt_tokens"
            if keep != -1 and not 1 <= keep <= self.context:
                raise InputError(f"{field} must be -1, or from 1 to the context's {self.context}, not {keep}.", field)
            keep = self._room(request) if keep == -1 else min(keep, self._room(request))
            kept = token_ids[:keep] if request.pooling else token_ids[-keep:]
            if self._images and kept.count(marker := self._images.cutter.marker_id) < token_ids.count(marker):
                raise InputError(f"{field} would cut into an image: the prompt has {len(token_ids):,} tokens.", field)
            token_ids = kept
        if not token_ids:
            raise InputError("The prompt is empty.")
        self._check_length(len(token_ids), request)
        self._check_token_ids("The prompt", token_ids)
        return token_ids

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
