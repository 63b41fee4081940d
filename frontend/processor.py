"""Turns a request into what the engine runs, or says what is wrong with it. It needs no weights."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from vlm.core.boxes import CONVENTIONS, View
from vlm.core.errors import InputError, SettingsError
from vlm.core.events import ModelFacts
from vlm.core.notices import Notices
from vlm.core.requests import CALLER_SEPARATOR, ChatPrompt, Media, Request
from vlm.core.sampling import Sampling, resolve_sampling
from vlm.core.text import count
from vlm.core.thinking import open_mark
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.request import Pooler, PreparedRequest
from vlm.frontend.chat import ChatFormat, NamedFormat, read_template
from vlm.frontend.exchange import Exchange
from vlm.frontend.fitting import ImageMarker
from vlm.frontend.labels import spell_labels
from vlm.frontend.pooling import choose_pooler
from vlm.frontend.video import KNOWS_FRAMES, with_frames
from vlm.inputs.messages import check_image_count
from vlm.inputs.prompt_formats import format_template, guess_format
from vlm.models.loader import ModelLoader
from vlm.models.prepared import PreparedPrompt
from vlm.models.prompts.length import LengthLimit
from vlm.models.prompts.preprocessor import FormattedPrompt, Preprocessor
from vlm.models.prompts.tokenizer import Escaper, visible

logger = logging.getLogger(__name__)

_LETTERS_AN_ITEM, _LETTERS_A_TOKEN = 64, 8
# Some models have special tokens for the marks around their thinking and their tool calls.
_REPLY_MARKS = """<think> </think> [THINK] [/THINK] <|channel> <channel|> <tool_call> </tool_call> <|tool_call>
<tool_call|> <|"|> <|tool_call_start|> <|tool_call_end|> [TOOL_CALLS] [CALL_ID] [ARGS]""".split()  # noqa: SIM905
_GLM_WRAPPER = ("<|begin_of_box|>", "<|end_of_box|>", "<answer>", "</answer>")  # which its files do not call special


class Processor:
    """Applies a model's chat template, tokenizer and preprocessor to requests. It is safe from several threads."""

    def __init__(self, loader: ModelLoader) -> None:
        self._files, self._architecture, self._settings = files, architecture, settings = (
            loader.files, loader.architecture, loader.settings,
        )  # fmt: skip
        self._tower_adapters = loader.source.tower_adapters()
        self.tokenizer, self.vision = tokenizer, vision = loader.prompt_parts
        self.context = architecture.context  # lowered later if the KV cache turns out to hold less
        if settings.mm_processor_kwargs and not vision:
            raise SettingsError(f"mm_processor_kwargs is set, but '{files.name}' is a text model.")
        if settings.prompt_format and settings.chat_template:
            logger.warning("prompt_format has no effect, since chat_template is set.")
        own_template = None if settings.prompt_format else (vision and vision.chat_template) or tokenizer.chat_template
        template = read_template(settings.chat_template) if settings.chat_template else own_template
        marker = (
            ImageMarker(vision.marker, vision.raw_marker)
            if vision and vision.marker and not vision.places_images
            else None
        )
        self._chat = ChatFormat(
            tokenizer, template, self._named_format, vision.control_tokens() if vision else (), marker
        )
        self._warn_once = Notices().warn_once
        self.grammars = GrammarCompiler(tokenizer, architecture)
        marks = {tokenizer.special_id(mark) for mark in _REPLY_MARKS if mark in tokenizer.added}
        wrapper = _GLM_WRAPPER if all(mark in tokenizer.added for mark in _GLM_WRAPPER[:2]) else ()
        self._special_but_marks = tokenizer.special_ids - marks
        self._special_but_marks |= {tokenizer.special_id(mark) for mark in wrapper if mark in tokenizer.added}

    def facts(self) -> ModelFacts:
        has_format = self._chat.has_template or bool(self._settings.prompt_format)
        marker, adapters = self.vision.raw_marker if self.vision else None, tuple(self._settings.named_adapters)
        chat, scores_pairs = self._chat, self._architecture.scores_pairs
        return ModelFacts(
            self.context,
            marker,
            has_format,
            chat.carries_tools,
            adapters,
            chat.calls_in_json,
            scores_pairs,
            generates=self._architecture.generates,
            thinks=chat.has_thinking,
            model_type=self._architecture.model_type,
        )

    def tokenize(self, request: Request) -> list[int]:
        """Returns the prompt's tokens, however many, and where possible without resizing any image."""
        formatted = self._formatted(request)
        return self._token_ids(replace(formatted, limit=replace(formatted.limit, encode=None)))

    def chat_text(self, prompt: ChatPrompt) -> tuple[str, bool]:
        """Returns the rendered messages, and whether a tokenizer should add its start token to them."""
        text, add_start = visible(self._chat.render(prompt)), self._adds_start(Request("", prompt))
        return text, self.tokenizer.lacks_start(text) if add_start is None else add_start

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._check_token_ids("tokens", token_ids)
        return self.tokenizer.decode(token_ids)

    def check(self, request: Request) -> None:
        """Raises what `prepare` would."""
        if not (sampling := self._sampling(request)).choice:
            self.grammars.compile(sampling)
        self._pooler(request)
        self._settings.adapter_number(request.adapter)
        self._check_token_ids("The prompt", self._fitted(self._formatted(request)))

    def prepare(self, request: Request) -> Exchange:
        sampling, pooler, formatted = self._sampling(request), self._pooler(request), self._formatted(request)
        thinks_first = request.may_think and isinstance(formatted.content, str) and bool(open_mark(formatted.content))
        # A bad constraint is refused before the images are decoded.
        grammar = (
            None if sampling.choice else self.grammars.compile(sampling, thinks_first or bool(request.grammar_after))
        )
        vision = self._vision_for(formatted)
        if request.pooling and request.pooling.task == "score":
            prompt = self._pair(request.pooling.query, formatted)
        else:
            prompt = vision.prepare(formatted) if vision else PreparedPrompt(self._fitted(formatted))
        self._check_token_ids("The prompt", prompt.token_ids)
        prompt = replace(prompt, text=visible(formatted.content) if isinstance(formatted.content, str) else None)
        prompt = replace(prompt, view=self._view(request, prompt))
        if adapter := self._settings.adapter_number(request.adapter):
            prompt = prompt.with_adapter(adapter, self._tower_adapters.get(adapter))
        if sampling.cache_salt:
            prompt = prompt.with_salt(sampling.cache_salt)
        room = self.context - len(prompt.token_ids)
        labels = None if thinks_first else spell_labels(sampling, self.tokenizer, self.grammars.eos_token_ids, room)
        if sampling.choice and not labels:
            grammar = self.grammars.compile(sampling, thinks_first)
        # A word is tokenised differently after a space.
        spellings = (text for word in sampling.bad_words for text in (word, " " + word.lstrip()))
        bad_runs = {tuple(self.tokenizer.encode(text)) for text in spellings} - {()}
        prepared = PreparedRequest(
            *(prompt, sampling, self.grammars.eos_token_ids, tuple(bad_runs), grammar, pooler),
            seed=self._seed(request, sampling),
            thinks_first=thinks_first,
            grammar_after=request.grammar_after,
        )
        special_ids = self._special_but_marks if request.may_think else self.tokenizer.special_ids
        return Exchange(prepared, labels, self.tokenizer, special_ids)

    def _view(self, request: Request, prompt: PreparedPrompt) -> View | None:
        """Coordinates can be placed only if the last message with images has just one."""
        convention, given = CONVENTIONS.get(self._architecture.model_type), request.prompt
        groups = [message.parts for message in given.messages] if isinstance(given, ChatPrompt) else [given.media]
        counts = [count for parts in groups if (count := sum(isinstance(part, Media) for part in parts))]
        if not (convention and prompt.last_image_size and counts[-1:] == [1]):
            return None
        _, height, width, _ = prompt.encoder_inputs[-1].input.arrays["pixels"].shape
        return View(convention, prompt.last_image_size, (width, height))

    def _seed(self, request: Request, sampling: Sampling) -> int | str | None:
        """Returns the request's own seed, or one made from the engine's seed and the request's id."""
        if sampling.seed is not None or self._settings.seed is None:
            return sampling.seed
        return f"{self._settings.seed}/{request.id.rpartition(CALLER_SEPARATOR)[2]}"

    def _formatted(self, request: Request) -> FormattedPrompt:
        request = self._with_frames(request)
        prompt, images = request.prompt, request.prompt.media
        if self.vision:
            self.vision.checked(request.processor_kwargs)
        elif images or request.processor_kwargs:
            raise InputError(f"'{self._settings.model}' is a text model, and takes no images or processor settings.")
        content = self._chat.render(prompt) if isinstance(prompt, ChatPrompt) else prompt.content
        images = self._by_marker(content, images, is_chat=isinstance(prompt, ChatPrompt))
        closing_ids = () if self._architecture.generates else self.tokenizer.special_ids
        limit = LengthLimit(request, self.context, closing_ids, self.tokenizer.encode)
        return FormattedPrompt(content, images, request.processor_kwargs, self._adds_start(request), limit)

    def _by_marker(self, content: str | tuple[int, ...], media: tuple[Media, ...], is_chat: bool) -> tuple[Media, ...]:
        """Returns the images and videos in the order of their markers, after checking that each has one."""
        if not (self.vision and (marker := self.vision.marker)):
            return media
        kinds = {marker: ("image", [one for one in media if not one.video_format])}
        if self.vision.video_marker:
            kinds[self.vision.video_marker] = "video", [one for one in media if one.video_format]
        if isinstance(content, str):
            found = re.findall("|".join(map(re.escape, kinds)), content)
        else:
            self._check_token_ids("The prompt", content)
            found = [name for name in map(self.tokenizer.token_name, content) if name in kinds]
        if not found and self.vision.places_images:
            return media
        for text, (kind, own) in kinds.items():
            if found.count(text) != len(own):
                writer, markers = (
                    "The chat template wrote" if is_chat else "The prompt has",
                    count(found.count(text), f"{text} marker"),
                )
                raise InputError(f"{writer} {markers} for {count(len(own), kind)}. Each {kind} needs exactly one.")
        return tuple(kinds[text][1].pop(0) for text in found)

    def _vision_for(self, prompt: FormattedPrompt) -> Preprocessor | None:
        """Returns the preprocessor, unless the prompt is plain text."""
        if not self.vision or not (prompt.images or self.vision.needs_image or self.vision.takes_every_prompt):
            return None
        if isinstance(prompt.content, str):
            prompt.limit.worth_tokenising(prompt.content, may_cut=False)
        if not prompt.images and self.vision.needs_image:
            self._warn_once("This model needs an image, so a prompt without one gets a black square.")
        return self.vision

    def _token_ids(self, prompt: FormattedPrompt) -> list[int]:
        if vision := self._vision_for(prompt):
            return vision.token_ids(prompt)
        if not isinstance(prompt.content, str):
            return list(prompt.content)
        return self.tokenizer.encode(prompt.limit.worth_tokenising(prompt.content, may_cut=True), prompt.add_start)

    def _fitted(self, prompt: FormattedPrompt) -> list[int]:
        vision = self._vision_for(prompt)
        return prompt.limit.fit(self._token_ids(prompt), vision.keeps_images if vision else None)

    def _pair(self, query: str, document: FormattedPrompt) -> PreparedPrompt:
        limit, escape = document.limit, Escaper(self.tokenizer, self.tokenizer.added)
        texts = (escape(limit.worth_tokenising(str(text), may_cut=True)) for text in (query, document.content))
        token_ids, segments = self.tokenizer.encode_pair(*texts)
        kept = limit.fit(token_ids, None)
        return PreparedPrompt(kept, segments=segments[: len(kept)])

    def _with_frames(self, request: Request) -> Request:
        media, model_type = request.prompt.media, self._architecture.model_type
        check_image_count(len(media), self._settings)
        if not self.vision:
            return request
        has_place = not isinstance(request.prompt, ChatPrompt) or self._chat.carries_videos(request.prompt)
        videos = self.vision.videos if has_place else None
        if any(one.video_format for one in media) and not videos and model_type not in KNOWS_FRAMES:
            self._warn_once("This model is shown a video as separate images, each with its time.")
        return with_frames(request, model_type, self._settings, videos)

    def _named_format(self) -> NamedFormat:
        name, vision = self._settings.prompt_format, self.vision
        if not name:
            usual = "bare" if vision and vision.places_images else "vicuna"
            name = guess_format(Path(self._files.name).name, self._architecture.model_type) or usual
            self._warn_once(f"This model has no chat template, so prompt_format '{name}' is a guess. --raw uses none.")
        return NamedFormat(format_template(name), vision.raw_marker if vision else "")

    def _adds_start(self, request: Request) -> bool | None:
        add_start = (self._settings.sampling | request.params.given()).get("add_special_tokens")
        if add_start is None and isinstance(request.prompt, ChatPrompt) and not self.vision and self._chat.has_template:
            return False  # as in transformers, a text model's template writes its own
        return add_start

    def _pooler(self, request: Request) -> Pooler | None:
        architecture = self._architecture
        if request.pooling is None and not architecture.generates:
            raise InputError(f"'{self._settings.model}' is an embedding model, and cannot generate.", "model")
        if architecture.is_encoder_decoder and (request.pooling or request.params.prompt_logprobs is not None):
            raise InputError("An encoder-decoder model has no hidden states or log-probabilities for its prompt.")
        if request.pooling is None:
            return None
        if architecture.is_dual and request.pooling.task != "embed":
            raise InputError("This model gives one vector for a whole image or text. Use the task embed.", "task")
        folder = self._files.with_pooling_files()
        config = self._settings.pooling if request.pooling.config is None else request.pooling.config
        is_trained = architecture.is_dual or config or (folder / "modules.json").is_file()
        if request.pooling.task == "embed" and not is_trained:
            self._warn_once(
                "Nothing shows that this model was trained for embeddings, so its vectors may be useless for search. "
                "Try --model siglip for photos, or --model minilm for text."
            )
        return choose_pooler(request.pooling, config, folder, architecture.width)

    def _sampling(self, request: Request) -> Sampling:
        config = {} if request.pooling else self._settings.sampling
        usual = self._settings.card_sampling or self._architecture.sampling
        sampling = resolve_sampling(request.params, config, usual, self.context)
        if sampling.prediction:  # no answer could reach the rest
            sampling = replace(sampling, prediction=sampling.prediction[: _LETTERS_A_TOKEN * self.context])
        if sampling.n > self._settings.max_n:
            raise InputError(f"n is {sampling.n}, and the limit is {self._settings.max_n}. Raise max_n.", "n")
        for name in ("stop", "bad_words", "choice", "logit_bias"):
            self._check_list(name, getattr(sampling, name) or ())
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_token_ids(name, list(getattr(sampling, name) or ()))
        return sampling

    def _check_list(self, name: str, items: Collection[object]) -> None:
        most = self._settings.max_list_length
        if len(items) > most:
            raise InputError(
                f"{name} has {len(items):,} items, and the limit is {most:,}. Raise max_list_length.", name
            )
        if sum(len(item) for item in items if isinstance(item, str)) > most * _LETTERS_AN_ITEM:
            raise InputError(f"{name} has over {most * _LETTERS_AN_ITEM:,} characters. Raise max_list_length.", name)

    def _check_token_ids(self, name: str, token_ids: Sequence[int]) -> None:
        size = self._architecture.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            field = None if " " in name else name
            outside = next(token_id for token_id in token_ids if not 0 <= token_id < size)
            raise InputError(
                f"{name} has the token id {outside}, and this model's ids run from 0 to {size - 1}.", field
            )
