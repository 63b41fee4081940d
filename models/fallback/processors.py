"""Loads transformers' processor for a model, without its video and audio halves."""

import importlib
import inspect
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from vlm.core.errors import SettingsError, summary
from vlm.models.fallback.config import TransformersConfig
from vlm.models.fallback.packages import missing_package
from vlm.models.loading.files import ModelFiles, read_json

_OTHER_MEDIA = ("video_processor", "feature_extractor", "audio_processor")


class _Absent:
    """Some processors copy settings from their video half as they start."""

    def __getattr__(self, name: str) -> None:
        return None


def load_processor(files: ModelFiles, config: TransformersConfig, tokenizer: Any) -> Any:
    try:
        base = None if config.is_remote else _processor_class(files, config)
        if base and set(base.get_attributes()) <= {"image_processor", "tokenizer", *_OTHER_MEDIA}:
            return _for_images_only(base, files, tokenizer)
        processor = transformers.AutoProcessor.from_pretrained(files.folder, trust_remote_code=config.is_remote)
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has none that takes both text and images")
        processor.tokenizer = tokenizer
        return processor
    except Exception as error:
        advice = missing_package(error) or f"{summary(error)}.{config.instead}"
        raise SettingsError(f"Cannot load the image processor of '{files.name}'. {advice}") from error


def _processor_class(files: ModelFiles, config: TransformersConfig) -> Any:
    named = (
        read_json(files.folder / f"{kind}_config.json").get("processor_class") for kind in ("processor", "preprocessor")
    )
    names = (*named, PROCESSOR_MAPPING_NAMES.get(config.pretrained.model_type))
    return next((getattr(transformers, name) for name in names if name and hasattr(transformers, name)), None)


def _for_images_only(base: Any, files: ModelFiles, tokenizer: Any) -> Any:
    stored, _ = base.get_processor_dict(files.folder)
    # The PIL back end even beside torchvision, whose resizing differs: answers must not depend on what is installed.
    images = AutoImageProcessor.from_pretrained(files.folder, backend="pil", trust_remote_code=False)
    if type(images).__name__ == "FuyuImageProcessorPil":  # its processor hands it tensors, which it cannot take
        importlib.import_module("torchvision")
        images = AutoImageProcessor.from_pretrained(files.folder, backend="torchvision", trust_remote_code=False)

    accepted = inspect.signature(base.__init__).parameters
    absent = {name: _Absent() for name in _OTHER_MEDIA if name in accepted}

    class ImagesOnly(transformers.ProcessorMixin):  # type: ignore[misc]
        """The video half needs torchvision, and would stop the whole processor from loading without it."""

        def __init__(self, *_: Any, chat_template: Any = None, **__: Any) -> None:
            super().__init__(images, tokenizer, chat_template=chat_template)
            self.__dict__.update(absent)

        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    given = {name: value for name, value in stored.items() if name in accepted or name == "chat_template"}
    return type(base.__name__, (base, ImagesOnly), {})(
        **given | absent | {"image_processor": images, "tokenizer": tokenizer}
    )
