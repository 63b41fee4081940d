"""How a model is asked about a page."""

from dataclasses import dataclass
from typing import Any

from vlm.configs.server import OcrSettings
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.sampling import SamplingParams, resolve_sampling


@dataclass(frozen=True)
class Asking:
    """The prompt, the sampling, and the markup that the model answers in."""

    prompt: str
    markup: str
    params: SamplingParams
    dpi: int
    drafts: bool = True  # from the text layer

    @classmethod
    def of(
        cls, settings: Settings, given: SamplingParams, prompt: str | None = None, dpi: int | None = None
    ) -> "Asking":
        """Fills in what reading a page needs: room, no chance, and no penalty on a page's own repeats."""
        own = OcrSettings(**settings.ocr)
        usual: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "loop_guard": True}
        usual |= {"skip_special_tokens": False} if own.format == "doctags" else {}
        usual = {name: value for name, value in usual.items() if name not in settings.sampling}
        params = SamplingParams(**usual | {"max_tokens": own.max_tokens} | given.given())
        decided = resolve_sampling(params, settings.sampling, {})
        if decided.n > 1 or decided.constraint or decided.logprobs is not None or decided.prompt_logprobs is not None:
            raise InputError(
                "A page gets one free answer, and no log-probabilities. For others, use vlm generate --input."
            )
        return cls(prompt or own.prompt, own.format, params, dpi or own.dpi)
