"""Loads transformers' own tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vlm.core.errors import SettingsError, summary
from vlm.models.fallback import florence
from vlm.models.fallback.packages import missing_package
from vlm.models.loading.files import read_json
from vlm.models.prompts.tokenizer_files import has_wrong_pattern


def load_transformers_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    try:
        if florence.is_original(read_json(folder / "config.json")):
            tokenizer = florence.load_tokenizer(folder)
        else:
            mending = {"fix_mistral_regex": True} if has_wrong_pattern(folder) else {}
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **mending)
    except Exception as error:
        raise SettingsError(
            f"Cannot load the tokenizer in {folder}. {missing_package(error) or summary(error) + '.'}"
        ) from error
    # Without its vocabulary file, transformers quietly builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 3:
        raise SettingsError(f"{folder} has no tokenizer files. Add them, or name another tokenizer with --tokenizer.")
    return tokenizer
