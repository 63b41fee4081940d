"""`make docs`: prints docs/flags.md from the declarations of the options."""

from itertools import groupby

from vlm.cli.options import default_text
from vlm.configs.foreign import FOREIGN
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.options import flag, negation, options_of
from vlm.core.sampling import SamplingParams

OPENING = """\
# Flags

`make docs` generates this page from the options' declarations. `vlm COMMAND --help` has each command's own flags.

A flag may be spelt with dashes or underscores. A switch may be followed by `true` or `false`.
"""


def table(declaration: type) -> str:
    lines = ["| Flag | Default | Meaning | Also |", "|---|---|---|---|"]
    for name, declared in options_of(declaration).items():
        value = f"`, `{flag(negation(name))}" if declared.is_switch else f" {declared.type.metavar}"
        others = ", ".join(f"`{other}`" for other in [declared.short, *map(flag, declared.aliases)] if other)
        lines.append(f"| `{flag(name)}{value}` | {default_text(declared)} | {declared.help} | {others} |")
    return "\n".join(lines)


def foreign_table() -> str:
    lines = ["| Settings | Accepted quietly | Any other value |", "|---|---|---|"]
    for setting, group in groupby((name for name in FOREIGN if not FOREIGN[name].sets), key=FOREIGN.__getitem__):
        quiet = ", ".join(f"`{value}`" for value in setting.neutral)
        outcome = f"{'Error' if setting.refused else 'Warning'}: {setting.note}"
        lines.append(f"| {', '.join(f'`{name}`' for name in group)} | {quiet} | {outcome} |")
    return "\n".join(lines)


print(f"""{OPENING}
## Engine

Each is also an `LLM(...)` keyword, a key under `engine:` in a [YAML config](configs.md), and an environment variable:
`--max-seqs-per-batch` is `VLM_MAX_SEQS_PER_BATCH`. A size takes a unit (`4GiB`, `500MB`); a bare number is bytes.

{table(Settings)}

## Sampling

Each is also a `SamplingParams` field and a key under `sampling:`. On `vlm generate`, `--seed` is this one.

{table(SamplingParams)}

## Server

For `vlm serve`. Each is also a key under `server:` and an environment variable, such as `VLM_API_KEY`.

{table(ServerSettings)}

## Other engines' settings

`limit_mm_per_prompt` sets `max_images_per_prompt`, and `max_encoder_cache_size` (MiB) sets `encoder_cache_size`.
`load_in_8bit` (`-8`) and `load_in_4bit` (`-4`) set `quantization`, and `language_model_only` allows no images.

{foreign_table()}""")
